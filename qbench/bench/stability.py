"""Whether a timing can be trusted."""

from __future__ import annotations

import contextlib
import hashlib
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from qbench._measure.timing import Clock, Timing
from qbench.bench.record import Entry, write_text
from qbench_kernels import cache, host

_WIDE_SPREAD = 0.1
_LARGE_DRIFT = 0.1
_ENOUGH_FOR_HALVES = 8
_PROBE_DATA = bytes(64 << 10)
_DISTURBED = 1.1
_QUIET_ROUNDS = 20
_REMEMBERED_RUNS = 10


def annotated(entry: Entry) -> Entry:
    if entry.timing and not entry.timing.dropped:
        entry.warnings = list(dict.fromkeys(entry.warnings + warnings(entry.timing)))
    return entry


def warnings(timing: Timing) -> list[str]:
    found = []
    if timing.spread > _WIDE_SPREAD:
        found.append(f"unstable: the samples spread by {timing.spread:.0%}")
    if (half := len(timing.samples) // 2) >= _ENOUGH_FOR_HALVES // 2:
        first, second = statistics.median(timing.samples[:half]), statistics.median(timing.samples[half:])
        if first and abs(second / first - 1) > _LARGE_DRIFT:
            found.append(f"unstable: the time drifted by {second / first - 1:+.0%} during the run")
    return found


def noise_probe(clock: Clock) -> float:
    """The seconds that a fixed piece of work takes just now: a measure of the machine, not of the case.

    It is C code, since the interpreter's own speed differs up to twofold from process to process.
    """
    hashlib.sha512()  # its code comes into the cache
    start = clock()
    hashlib.sha512(_PROBE_DATA)
    return clock() - start


@dataclass
class Patience:
    """The seconds that a whole run may still spend on waiting for disturbances to pass."""

    seconds: float


class Watch:
    """Takes the noise probe after each round of a case, and asks for more rounds while the machine is slow.

    What is slow, it knows from the case's last few runs, whose noise probes are kept in the cache folder.
    """

    def __init__(self, case: str, clock: Clock, patience: Patience) -> None:
        self.marks: list[float] = []
        self._clock, self._patience, self._asked = clock, patience, math.inf
        key = repr((case, host.cpu_model(), sys.version)).encode()
        self._path = cache.cache_dir() / "yardsticks-v1" / hashlib.sha256(key).hexdigest()[:32]
        self._earlier: list[float] = []
        with contextlib.suppress(OSError, ValueError):
            self._earlier = [level for level in map(float, self._path.read_text().split()) if level > 0]

    def mark(self, *_: int) -> None:
        self.marks.append(noise_probe(self._clock))

    @property
    def was_disturbed(self) -> bool:
        limit = _DISTURBED * min([*self._earlier, _quiet_level(self.marks)])
        return len(_rounds_between(self.marks, 0, limit)) < min(_QUIET_ROUNDS, len(self.marks) // 2)

    def wants_more(self) -> bool:
        now = self._clock()
        self._patience.seconds -= max(0, now - self._asked)
        self._asked = now
        return self._patience.seconds > 0 and self.was_disturbed

    def remember(self) -> None:
        if level := _quiet_level(self.marks):
            with contextlib.suppress(OSError):  # without it, the next run merely waits less
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_text(self._path, " ".join(map(repr, [*self._earlier, level][-_REMEMBERED_RUNS:])))


def _quiet_level(marks: Sequence[float]) -> float:
    return sorted(marks)[min(len(marks) // 10, _QUIET_ROUNDS // 2)]


def _rounds_between(marks: Sequence[float], low: float, high: float) -> list[int]:
    """The rounds whose noise probes, before and after, were both in this range."""
    fits = [low <= mark <= high for mark in marks]
    return [index for index in range(len(marks)) if fits[index] and fits[max(0, index - 1)]]


def like_for_like(entries: Sequence[Entry], least: int) -> list[Entry]:
    """The entries with only their quiet samples; failing `least` of those each, the disturbed ones; or all.

    A neighbour on the same core slows everything by half for seconds on end. The noise probe picks the
    samples and their own times do not, so the choice favours neither run.
    """
    if not all(entry.timing and len(entry.yardstick) == len(entry.timing.samples) for entry in entries):
        return list(entries)
    limit = _DISTURBED * min(_quiet_level(entry.yardstick) for entry in entries)
    for low, high in ((0, limit), (_DISTURBED * limit, math.inf)):
        rounds = [_rounds_between(entry.yardstick, low, high) for entry in entries]
        if min(map(len, rounds)) >= least:
            return list(map(_with_rounds, entries, rounds))
    return list(entries)


def _with_rounds(entry: Entry, rounds: Sequence[int]) -> Entry:
    timing = entry.timing and Timing([entry.timing.samples[index] for index in rounds])
    return replace(entry, timing=timing, yardstick=[entry.yardstick[index] for index in rounds])
