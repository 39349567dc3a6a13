"""Whether a timing can be trusted."""

from __future__ import annotations

import statistics
import zlib
from collections.abc import Sequence
from dataclasses import replace

from qbench.bench.record import Entry
from qbench.timing import Clock, Timing

_WIDE_SPREAD = 0.1
_LARGE_DRIFT = 0.1
_ENOUGH_FOR_HALVES = 8
_YARDSTICK_DATA = bytes(range(256)) * 20  # any longer, and zlib would let go of the GIL
_YARDSTICK_PASSES = 64
_DISTURBED = 1.25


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
    """The seconds that a fixed piece of work takes just now: a measure of the machine, not of the case.

    It is C code, since the interpreter's own speed differs up to twofold from process to process.
    """
    zlib.adler32(_YARDSTICK_DATA)  # into the cache
    start = clock()
    for _ in range(_YARDSTICK_PASSES):
        zlib.adler32(_YARDSTICK_DATA)
    return clock() - start


def undisturbed(entries: Sequence[Entry], least: int) -> list[Entry]:
    """The entries without the samples around which the machine itself was slow, if all keep `least`.

    A neighbour on the same core slows everything by half for seconds on end. The yardstick picks the
    samples and their own times do not, so the choice favours neither run.
    """
    if not all(entry.timing and len(entry.yardstick) == len(entry.timing.samples) for entry in entries):
        return list(entries)
    limit = _DISTURBED * min(sorted(e.yardstick)[len(e.yardstick) // 10] for e in entries)
    kept = []
    for entry in entries:
        marks, samples = entry.yardstick, entry.timing.samples  # type: ignore[union-attr]
        quiet = [index for index in range(len(marks)) if max(marks[max(0, index - 1) : index + 1]) <= limit]
        if len(quiet) < least:
            return list(entries)
        timing = Timing([samples[index] for index in quiet])
        kept.append(replace(entry, timing=timing, yardstick=[marks[index] for index in quiet]))
    return kept
