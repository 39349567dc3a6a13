"""Where a program's time goes: in which operator each thread was, and for which the others waited."""

from __future__ import annotations

import bisect
import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qbench._graph import operators
from qbench._graph.operators import Operator
from qbench._graph.program import Binding, Program
from qbench_kernels.codegen import memory, parallel, threads, timeline

PYTHON, WAITING, HANDING_OVER = "Python", "waiting for other threads", "handing over between threads"


@dataclass
class Total:
    """Seconds are the mean of all threads', so the totals add up to the time on the clock."""

    seconds: float = 0
    waited_for: float = 0  # its part of the seconds of WAITING
    calls: int = 0
    nbytes: float = 0
    operations: float = 0
    arithmetic: str = "float32"


class Span(NamedTuple):
    name: str
    thread: int
    start: float  # in seconds
    stop: float


class _Run(NamedTuple):
    """One native call."""

    caller: int  # a thread
    width: int  # the threads that it could have used
    start: float
    stop: float
    events: np.ndarray  # with the fields thread, call, start and stop
    operators: list[Operator]  # by an event's `call`


@dataclass
class Recording:
    seconds: float
    threads: int
    runs: list[_Run]

    def totals(self) -> dict[str, Total]:
        found = {name: Total() for name in (WAITING, HANDING_OVER, PYTHON)}
        found[PYTHON].seconds = self.seconds
        for run in self.runs:
            events, share = run.events, run.width / self.threads
            waits, covered = _waits(events["start"], events["stop"], run.width)
            busy, waited_for = (
                np.bincount(events["call"], each / self.threads).tolist()
                for each in (events["stop"] - events["start"], waits)
            )
            for operator, own, others in zip(run.operators, busy, waited_for, strict=True):
                total = found.setdefault(operator.name, Total(arithmetic=operator.arithmetic))
                total.seconds, total.waited_for = total.seconds + own, total.waited_for + others
                total.calls, total.nbytes = total.calls + 1, total.nbytes + operator.nbytes
                total.operations += operator.operations
            found[WAITING].seconds += sum(waited_for)
            found[HANDING_OVER].seconds += (run.stop - run.start - covered) * share
            found[PYTHON].seconds -= (run.stop - run.start) * share
        return found

    def spans(self) -> list[Span]:
        """Each item of each call, and each thread's time in Python before and after its native calls."""
        spans, left_at = [], {0: 0.0}
        for run in self.runs:
            spans.append(Span(PYTHON, run.caller, left_at.get(run.caller, 0.0), run.start))
            spans += [Span(run.operators[call].name, *rest) for call, *rest in run.events.tolist()]
            left_at[run.caller] = run.stop
        return [*spans, Span(PYTHON, 0, left_at[0], self.seconds)]


def _within(events: np.ndarray, start: float, stop: float) -> np.ndarray:
    return events[bisect.bisect_left(events["start"], start) : bisect.bisect_right(events["start"], stop)]


def _waits(starts: np.ndarray, stops: np.ndarray, width: int) -> tuple[np.ndarray, float]:
    """For each event, its share of the other threads' idle time. Then the time in which any event ran."""
    moments, places = np.unique(np.concatenate([starts, stops]), return_inverse=True)
    begun, ended = places[: len(starts)], places[len(starts) :]
    running = (
        np.bincount(begun, minlength=len(moments)) - np.bincount(ended, minlength=len(moments))
    ).cumsum()
    lengths, running = np.diff(moments) * (running[:-1] > 0), running[:-1].clip(1)
    owed = np.concatenate([[0], (lengths * (width - running) / running).cumsum()])
    return owed[ended] - owed[begun], float(lengths.sum())


class TimedProgram(Program):
    """Takes the place of a program, whose tables it shares, and notes when each of their calls runs."""

    def __init__(self, program: Program) -> None:
        vars(self).update(vars(program))
        self.driver, self._timed_driver = self._run, parallel.timed_driver(self.isa)
        self._threads, self._loop_names = threads.get_num_threads(), operators.names(self.operations)
        self._timeline = timeline.Timeline(self._threads, 1 << 12)
        self._bound: set[Binding] = set()
        self._callers: dict[int, int] = {}  # each one's thread in the timeline, by its identity
        self._widths: list[list[int]] = []  # of each caller's runs
        self._lock = threading.Lock()

    def bind(self, *sizes: int) -> Binding:
        self._bound.add(binding := super().bind(*sizes))
        return binding

    def record(self, work: Callable[[], object]) -> tuple[object, Recording]:
        """`work` runs this program. It is called again if the timeline was too short for it."""
        while True:
            self._timeline.clear()
            self._callers, self._widths = {threading.get_ident(): 0}, [[] for _ in range(self._threads)]
            first, start = timeline.now(self.isa), time.perf_counter()
            result = work()
            last, seconds = timeline.now(self.isa), time.perf_counter() - start
            if (tracks := self._timeline.events()) is not None:
                runs = self._runs(tracks, first, seconds / (last - first))
                return result, Recording(seconds, self._threads, runs)
            self._timeline = timeline.Timeline(self._threads, self._timeline.count)

    def _run(self, slots: bytes) -> None:
        """An embedder's threads each run tables of their own."""
        with self._lock:
            caller = self._callers.setdefault(threading.get_ident(), len(self._callers))
        self._widths[caller].append(threads.get_num_threads())
        self._timed_driver(slots, self._timeline.address(caller))

    def _runs(self, tracks: list[np.ndarray], first: int, tick: float) -> list[_Run]:
        fields = [("call", int), ("thread", int), ("start", float), ("stop", float)]
        timed = []
        for thread, track in enumerate(tracks):
            timed.append(events := np.empty(len(track), fields))
            events["call"], events["thread"] = track["call"], thread
            events["start"], events["stop"] = ((track[name] - first) * tick for name in ("start", "stop"))
        calls = [events[events["call"] != 0] for events in timed]
        bindings = sorted(self._bound, key=lambda each: memory.address(each.body))
        bodies = [memory.address(each.body) for each in bindings]
        described = {each: self._operators(each) for each in bindings}
        runs = []
        for caller, (events, widths) in enumerate(zip(timed, self._widths, strict=True)):
            for (*_, start, stop), width in zip(events[events["call"] == 0].tolist(), widths, strict=True):
                own = np.concatenate([_within(each, start, stop) for each in calls[caller : caller + width]])
                addresses, own["call"] = np.unique(own["call"], return_inverse=True)
                number = bisect.bisect(bodies, addresses[0]) - 1
                pieces = bindings[number].template.pieces_at((addresses - bodies[number]) // 8)
                runs.append(
                    _Run(caller, width, start, stop, own, [described[bindings[number]][n] for n in pieces])
                )
        return runs

    def _operators(self, binding: Binding) -> list[Operator]:
        """Of each piece of its lowering."""
        lowered, found = binding.lowered, []
        examples = {each.kind: each.operation for each in self._placed}
        for kind, (start, stop) in enumerate(itertools.pairwise(lowered.starts)):
            if start < stop:
                name = self._loop_names.get(operation := examples[kind])
                main = Operator(name) if name else operators.describe(operation.node, binding.extent)
                found += [
                    Operator(piece.role) if piece.role else main for piece in lowered.pieces[start:stop]
                ]
        return found
