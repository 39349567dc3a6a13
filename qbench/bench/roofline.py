"""What this machine can do at best, and how near a result comes to that.

A shared machine's limits change by the second, so they are probed among the samples that they judge.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qbench._measure import machine, timing
from qbench.bench.record import Entry
from qbench_kernels.cpu import peaks
from qbench_kernels.cpu.trust import trusted_isa

LIMITS = ("memory", "int8", "float32")
_PROBING_SHARE = 0.25  # of the time, at most
_READ_ROUNDS = 5  # to find the best number of streams
_WIDE_SPREAD = 0.05
_WIDE_SHARE = 0.1  # between its quartiles
_FALLEN = 0.85  # of the best in this run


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

    def share(
        self, seconds: float, cold_bytes: float, operations: float, arithmetic: str | None, floats: float = 0
    ) -> Share | None:
        """`cold_bytes` come from memory rather than cache; `arithmetic` is None if its peak is unknown.

        `floats` of the operations are in float32, whatever the arithmetic of the others.
        """
        least_seconds = {"memory": cold_bytes / self.memory} if cold_bytes else {}
        if arithmetic:
            least_seconds[arithmetic] = (operations - floats) / getattr(
                self, arithmetic
            ) + floats / self.float32
        if not least_seconds:
            return None
        limit = max(least_seconds, key=least_seconds.__getitem__)
        return Share(limit, least_seconds[limit] / seconds)


def probed_bytes(working_set: float = math.inf) -> int:
    """What the bandwidth probe goes through. It has the same size, so the caches hold as much of it."""
    return math.ceil(min(working_set, machine.cold_bytes()))


class PeakMeter:
    """Measures the machine's limits at one thread count, and remembers the best of a whole run."""

    def __init__(self) -> None:
        self.best: dict[tuple[str, int], float] = {}  # of the cases so far, by limit and probed bytes
        self._probes: dict[int, list[peaks.Probe]] = {}

    @functools.cached_property
    def _data(self) -> np.ndarray:
        return peaks.readable(machine.cold_bytes())

    def _fastest_reader(self, nbytes: int) -> peaks.Probe:
        readers = peaks.read_probes(self._data, nbytes)
        runs = {str(number): reader.run for number, reader in enumerate(readers)}
        found = timing.measure(runs, rounds=_READ_ROUNDS, calls=1)
        return max(zip(readers, found.values(), strict=True), key=lambda each: each[0].work / each[1].median)[
            0
        ]

    def take(self, nbytes: int) -> Roofline:
        if nbytes not in self._probes:
            self._probes[nbytes] = [self._fastest_reader(nbytes), peaks.int8_probe(), peaks.float_probe()]
        probes = self._probes[nbytes]
        timing.wait_for_idle_threads()
        runs = {name: probe.run for name, probe in zip(LIMITS, probes, strict=True)}
        # The better of two, of which the first wakes the threads and fills the caches.
        found = timing.measure(runs, rounds=2, calls=1, warmup=0).values()
        return Roofline(*(probe.work / min(t.samples) for probe, t in zip(probes, found, strict=True)))


class Survey:
    """The limits while one case is timed."""

    def __init__(self, meter: PeakMeter, nbytes: int = 0) -> None:
        """`nbytes` are from `probed_bytes`, and by default more than the caches hold."""
        self._meter, self._nbytes = meter, nbytes or probed_bytes()
        self._keys = {name: (name, self._nbytes * (name == "memory")) for name in LIMITS}
        self._rates = {name: timing.Timing() for name in LIMITS}
        self.probe()

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def probe(self) -> None:
        start = time.perf_counter()
        for name, rate in dataclasses.asdict(self._meter.take(self._nbytes)).items():
            self._rates[name].samples.append(rate)
        # The first probe also compiles and allocates.
        is_first = len(self._rates["memory"].samples) == 1
        self._due = start + (time.perf_counter() - start) / _PROBING_SHARE * (not is_first)

    def finish(self) -> None:
        self.probe()
        for name, key in self._keys.items():
            self._meter.best[key] = max(self._meter.best.get(key, 0), self._rates[name].median)

    @property
    def limits(self) -> Roofline:
        """Medians, as the times that they judge are."""
        return Roofline(*(rates.median for rates in self._rates.values()))

    def judge(self, entry: Entry, is_cold: bool, arithmetic: str | None, floats: float = 0) -> None:
        """Give a timed entry the limits, its share of the one that binds, and any doubt about them."""
        assert entry.timing
        counters = {f"roofline_{name}": rate for name, rate in dataclasses.asdict(self.limits).items()}
        facts: dict[str, Any] = {}
        cold_bytes, operations = entry.work["bytes"] * is_cold, entry.work["operations"]
        if share := self.limits.share(entry.timing.median, cold_bytes, operations, arithmetic, floats):
            counters["roofline_share"] = share.fraction
            facts = {"roofline_limit": share.limit, "measuring_fault": share.is_fault}
        doubt = self.doubt([share.limit] if share else LIMITS)
        # A neighbour on the core slows a kernel more than it does a probe.
        if share and (points := 2 * entry.timing.spread * share.fraction) > _WIDE_SHARE:
            doubt = doubt or f"the kernel's own times spread it over {100 * points:.0f} points"
        if doubt:
            facts["roofline_doubt"] = doubt
        entry.counters, entry.parameters = {**entry.counters, **counters}, {**entry.parameters, **facts}

    def doubt(self, names: Collection[str] = LIMITS) -> str:
        """Why these limits cannot be trusted; empty if they can."""
        for name in names:
            rates = self._rates[name]
            if rates.spread > _WIDE_SPREAD:
                return f"the {name} probe spread by {rates.spread:.0%}"
            if (share := rates.median / self._meter.best[self._keys[name]]) < _FALLEN:
                return f"the {name} probe fell to {share:.0%} of its best in this run"
        if self.limits.int8 < _FALLEN * self.limits.float32 and trusted_isa().name != "portable":
            return "the int8 probe was slower than the float32 one"
        return ""
