"""Whether a timing can be trusted."""

from __future__ import annotations

import statistics

from qbench.bench.record import Entry
from qbench.timing import Clock, Timing

_WIDE_SPREAD = 0.1
_LARGE_DRIFT = 0.1
_ENOUGH_FOR_HALVES = 8
_YARDSTICK_STEPS = 4000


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


def yardstick(clock: Clock) -> float:
    """The seconds that a fixed piece of work takes just now: a measure of the machine, not of the case."""
    start, total = clock(), 0
    for step in range(_YARDSTICK_STEPS):
        total += step * step
    return clock() - start
