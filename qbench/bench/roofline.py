"""What this machine can do at best, and how near a result comes to that."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from qbench._measure import machine, timing


class Share(NamedTuple):
    limit: str  # the one that binds: "memory", "int8" or "float32"
    fraction: float

    @property
    def is_fault(self) -> bool:
        """Nothing beats the hardware, so either the result or the limit was measured wrongly."""
        return self.fraction > 1


@dataclass(frozen=True)
class Roofline:
    """Bytes read, and operations done, per second. A multiplication and an addition count as two."""

    memory: float
    int8: float
    float32: float

    def share(self, seconds: float, cold_bytes: int, operations: int, arithmetic: str | None) -> Share | None:
        """`cold_bytes` come from memory rather than cache; `arithmetic` is None if its peak is unknown."""
        least_seconds = {"memory": cold_bytes / self.memory} if cold_bytes else {}
        if arithmetic:
            least_seconds[arithmetic] = operations / getattr(self, arithmetic)
        if not least_seconds:
            return None
        limit = max(least_seconds, key=least_seconds.__getitem__)
        return Share(limit, least_seconds[limit] / seconds)

    def raised_to(self, other: Roofline) -> Roofline:
        return Roofline(*map(max, dataclasses.astuple(self), dataclasses.astuple(other)))


def measure(seconds: float = 0.2) -> Roofline:
    """The limits at qbench's current thread count, with about `seconds` for each."""
    from qbench_kernels.cpu import peaks

    probes = {
        "memory": peaks.read_probe(machine.cold_bytes()),
        "int8": peaks.int8_probe(),
        "float32": peaks.float_probe(),
    }
    timing.wait_for_idle_threads()
    timings = timing.measure({name: probe.run for name, probe in probes.items()}, seconds=seconds)
    # The best sample, since noise only ever slows a probe down.
    return Roofline(**{name: probe.work / min(timings[name].samples) for name, probe in probes.items()})
