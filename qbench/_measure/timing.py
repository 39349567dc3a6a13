"""The one clock: every figure that qbench reports, and every choice that it tunes, is timed here."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qbench._heap import without_collections

Clock = Callable[[], float]
DropRule = Callable[[Mapping[str, "Timing"]], Iterable[str]]

_MAX_CALLS = 1 << 24  # ends the calibration of a call that the clock cannot see
_TASKS = Path("/proc/self/task")


@dataclass
class Timing:
    """One candidate's raw samples, each the mean seconds of `calls` calls in a row."""

    samples: list[float] = field(default_factory=list)
    calls: int = 1
    dropped: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        if len(self.samples) < 2 or not self.median:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2 / self.median


@dataclass(frozen=True)
class Sampler:
    """A candidate that is more than a plain call: `seconds(calls)` makes the calls, and times what counts."""

    seconds: Callable[[int], float]


def measure(
    candidates: Mapping[str, Callable[[], object] | Sampler],
    *,
    seconds: float = 0.2,
    sample_seconds: float = 0.01,
    min_rounds: int = 5,
    rounds: int | None = None,
    calls: int | None = None,
    warmup: int = 1,
    drop: DropRule | None = None,
    settle: Callable[[], object] | None = None,
    progress: Callable[[int, int], object] | None = None,
    extend: Callable[[], bool] | None = None,
    clock: Clock = time.perf_counter,
) -> dict[str, Timing]:
    """Time the candidates in interleaved rounds, so that a machine that drifts treats them alike.

    Each is called `warmup` times first. A round then takes one sample of each: `calls` calls, by default
    as many as fill `sample_seconds`. There are `rounds` rounds, by default as many as give the average
    candidate `seconds` (settling included), and at least `min_rounds`.

    After each round, `drop` names the candidates to time no further, and `progress` gets the rounds done
    and planned. `settle` runs before each sample; pass `wait_for_idle_threads` when the candidates use
    different thread pools. Further rounds follow the planned ones for as long as `extend` says so.
    Exceptions pass through.
    """
    if not candidates:
        raise ValueError("there are no candidates to time")
    for label, count in (("rounds", rounds), ("calls", calls), ("min_rounds", min_rounds)):
        if count is not None and count < 1:
            raise ValueError(f"{label} must be at least 1, not {count}")

    samplers = {name: sampler(run, clock=clock).seconds for name, run in candidates.items()}
    timings = {}
    with without_collections():
        for name, take in samplers.items():
            if settle:
                settle()
            take(warmup)
            timings[name] = Timing(calls=calls or _calibrate(take, sample_seconds, clock))

        live, done, planned = list(candidates), 0, rounds or min_rounds
        settling = [0.0]
        costs: dict[str, list[float]] = {name: [] for name in live}  # of samples, untimed steps included
        while live and (done < planned or (extend and extend())):
            first = done % len(live)  # nobody always opens the round
            for name in live[first:] + live[:first]:
                take, timing = samplers[name], timings[name]
                if settle:
                    settling.append(_time_calls(settle, 1, clock))
                    # Its threads are asleep now. Only a short call would notice the time they take to wake.
                    if timing.samples and costs[name][-1] < 2 * sample_seconds * timing.calls:
                        take(math.ceil(timing.calls / 4))
                start = clock()
                timing.samples.append(take(timing.calls) / timing.calls)
                costs[name].append(clock() - start)
            done += 1
            for name in list(drop({name: timings[name] for name in live})) if drop else ():
                timings[name].dropped = True
                live.remove(name)
            if rounds is None and live:
                sample = statistics.fmean(statistics.median(costs[name]) for name in live)
                turn = max(sample, sample_seconds) + statistics.fmean(settling)
                planned = max(min_rounds, done, round(seconds / turn))
            if progress:
                progress(done, planned)
    return timings


def sampler(
    run: Callable[..., object] | Sampler,
    *,
    prepare: Callable[[], tuple[object, ...]] | None = None,
    clock: Clock = time.perf_counter,
) -> Sampler:
    """Times `run`. `prepare` goes before each call, untimed, and returns its arguments."""
    if isinstance(run, Sampler):
        return run
    if prepare is None:
        return Sampler(lambda calls: _time_calls(run, calls, clock))

    def once() -> float:
        arguments = prepare()
        start = clock()
        run(*arguments)
        return clock() - start

    return Sampler(lambda calls: sum(once() for _ in range(calls)))


def fixed_counts(iterations: int | None, rounds: int = 10) -> dict[str, Any]:
    """`measure`'s options for exactly `iterations` timed calls, in `rounds` or as few more as divide them."""
    if iterations is None:
        return {}
    rounds = next(count for count in itertools.count(min(rounds, iterations)) if iterations % count == 0)
    return {"rounds": rounds, "calls": iterations // rounds}


def slower_than(factor: float, *, among: Collection[str] | None = None, after: int = 2) -> DropRule:
    """A rule that drops whoever, in `after` rounds or more, never came within `factor` of the best median."""

    def rule(timings: Mapping[str, Timing]) -> list[str]:
        rivals = {name: timing for name, timing in timings.items() if among is None or name in among}
        if not rivals:
            return []
        limit = factor * min(timing.median for timing in rivals.values())
        return [name for name, t in rivals.items() if len(t.samples) >= after and min(t.samples) > limit]

    return rule


def wait_for_idle_threads(timeout: float = 0.5) -> bool:
    """Wait until no other thread of this process runs, and say whether that happened in time.

    OpenMP, OpenBLAS and ONNX Runtime keep their workers spinning after a call, for up to a few hundred
    milliseconds, on cores that the next candidate needs.
    """
    deadline = time.monotonic() + timeout
    while _other_threads_run():
        if time.monotonic() > deadline:
            return False
    return True


def _other_threads_run() -> bool:
    if not _TASKS.is_dir():
        window = 0.02  # longer than a scheduler tick, at which other threads' time is counted
        before = time.process_time()
        time.sleep(window)
        return time.process_time() - before > window / 4
    own = str(threading.get_native_id())
    for task in _TASKS.iterdir():
        with contextlib.suppress(OSError):  # the thread may have ended
            if task.name != own and (task / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R"):
                os.sched_yield()
                return True
    return False


def _time_calls(run: Callable[[], object], calls: int, clock: Clock) -> float:
    repeats = itertools.repeat(None, calls)
    start = clock()
    for _ in repeats:
        run()
    return clock() - start


def _calibrate(take: Callable[[int], float], sample_seconds: float, clock: Clock) -> int:
    calls = 1
    while True:
        start = clock()
        elapsed = max(take(calls), clock() - start)
        if elapsed >= sample_seconds / 4 or calls >= _MAX_CALLS:
            break
        calls *= 4
    return min(_MAX_CALLS, max(1, round(calls * sample_seconds / elapsed))) if elapsed > 0 else calls
