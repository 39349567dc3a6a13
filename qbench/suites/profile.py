"""A model's tests on `Engine`, with and without a clock on each operator, and the time of each operator."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from qbench._graph.operators import ATTENTION
from qbench._graph.profiling import Recording, TimedProgram, Total
from qbench._measure.timing import Timing
from qbench.bench import roofline
from qbench.bench.definition import Benchmark
from qbench.bench.lineup import Entrant, Kept, Lineup, Variant
from qbench.bench.record import Entry
from qbench.peers import serving
from qbench.suites.throughput import ThroughputSpec
from qbench.suites.throughput_case import Case

PLAIN, PROFILED = "plain", "profiled"
_INHERITED = ("benchmark", "model", "test", "tokens", "depth", "batch", "threads", "roofline_doubt")


class _Subject:
    """An engine that can run with its program, or with that program's timed twin."""

    def __init__(self, case: Case) -> None:
        self._engine = serving.Qbench(case.model.path, case.threads)
        self._plain = self._engine.runner.program
        self._timed = TimedProgram(self._plain)
        self._context_shape: tuple[int, ...] = ()
        self.result: object = None  # of the last run

    def prepare(self, case: Case) -> None:
        context, *texts = case.ids()
        if context.shape != self._context_shape:
            self._engine.fill(context, case.room)
        self._context_shape, self._work = context.shape, lambda: self._engine.run(texts[-1], case.steps)

    def seconds(self) -> float:
        self._engine.runner.program, start = self._plain, time.perf_counter()
        self.result = self._work()
        return time.perf_counter() - start

    def record(self) -> Recording:
        self._engine.runner.program = self._timed
        self.result, recording = self._timed.record(self._work)
        return recording


class Profile:
    """After the runner has timed a case of `benchmark`, `rows` and `last` tell where its time went."""

    def __init__(self, spec: ThroughputSpec) -> None:
        self._models = spec.models
        self.benchmark = Benchmark("profile", self._lineup, spec.benchmark().configs)
        self.last: Recording | None = None
        self._totals: dict[float, dict[str, Total]] = {}  # by their sample, since some runs only warm up

    def _lineup(self, model: str, test: str, tokens: int, depth: int, batch: int, threads: int) -> Lineup:
        case = Case(
            self._models[model], threads, batch, depth, tokens, is_prompt=test == "prompt", room=tokens
        )
        case.skip_if_impossible()
        self._case, self._totals, self.last = case, {}, None

        def variants(name: str, kept: Kept) -> list[Variant]:
            subject = kept("engine", lambda _: _Subject(case))
            subject.prepare(case)

            def profiled() -> float:
                self.last = subject.record()
                self._totals[self.last.seconds] = self.last.totals()
                return self.last.seconds

            timed = case.timed(profiled if name == PROFILED else subject.seconds)
            # The runner checks that both give the same, in a first run that warms them up.
            return [dataclasses.replace(timed, output=lambda _: subject.result)]

        return Lineup(
            {name: Entrant(functools.partial(variants, name)) for name in (PLAIN, PROFILED)},
            subject=(model, threads),
            case=f"profile/{model}/{test}:{tokens}/depth:{depth}/batch:{batch}/threads:{threads}",
        )

    def rows(self, plain: Entry, profiled: Entry) -> list[Entry]:
        """An entry for each operator, the slowest first. They and the two given ones get `typical_seconds`.

        That is the mean over the middle half of the rounds. Medians would not add up on a busy machine.
        """
        assert plain.timing and profiled.timing
        by_time = np.add(plain.timing.samples, profiled.timing.samples).argsort()
        middle = by_time[len(by_time) // 4 : len(by_time) - len(by_time) // 4]

        def typical(samples: Sequence[float]) -> float:
            return float(np.take(samples, middle).mean())

        for entry, timing in ((plain, plain.timing), (profiled, profiled.timing)):
            entry.counters = {**entry.counters, "typical_seconds": typical(timing.samples)}
        samples = [self._totals[seconds] for seconds in profiled.timing.samples]
        rows = [self._row(profiled, name, [each[name] for each in samples], typical) for name in samples[0]]
        return sorted(rows, key=lambda row: -row.counters["share"])

    def _row(
        self, whole: Entry, name: str, totals: Sequence[Total], typical: Callable[[Sequence[float]], float]
    ) -> Entry:
        case, first, timing = self._case, totals[0], Timing([max(0, each.seconds) for each in totals])
        nbytes, operations = first.nbytes, first.operations
        if name == ATTENTION:
            nbytes, operations, _ = case.model.attention_work(
                case.sequences, case.depth, case.length, case.steps
            )
        seconds, waited_for = typical(timing.samples), typical([each.waited_for for each in totals])
        counters = {
            "calls": first.calls,
            "share": seconds / whole.counters["typical_seconds"],
            "typical_seconds": seconds,
            "waited_for_seconds": waited_for,
        }
        full_name = f"{whole.parameters['case']}/{name}"
        parameters = {key: whole.parameters[key] for key in whole.parameters if key in _INHERITED}
        parameters |= {"case": full_name, "operator": name}
        work = {}
        # Rates count the others' wait too, since a thread on its own gets more than its share of memory.
        if operations and (held := seconds + waited_for):
            limits = roofline.Roofline(*(whole.counters[f"roofline_{limit}"] for limit in roofline.LIMITS))
            share = limits.share(held, nbytes * whole.parameters["cold"], operations, first.arithmetic)
            assert share
            counters |= {"roofline_share": share.fraction, "roofline_seconds": share.fraction * held}
            parameters["roofline_limit"] = share.limit
            # Exports divide the work by the median to get these rates.
            amounts = {"bytes": nbytes, "operations": operations}
            work = {key: amount / held * timing.median for key, amount in amounts.items() if amount}
        return Entry(full_name, whole.threads, timing, parameters, work, counters, yardstick=whole.yardstick)
