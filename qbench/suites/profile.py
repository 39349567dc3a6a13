"""A model's tests on `Engine`, with and without a clock on each operator, and the time of each operator."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from qbench._decoding.batch import _MOST_RUNNING
from qbench._decoding.cache import Context
from qbench._decoding.runner import Feed
from qbench._embedding.reader import Text
from qbench._graph.operators import ATTENTION
from qbench._graph.profiling import Recording, TimedProgram, Total
from qbench._measure.timing import Timing
from qbench.bench import roofline
from qbench.bench.definition import Benchmark, Skip
from qbench.bench.lineup import Entrant, Kept, Lineup, Variant
from qbench.bench.record import Entry
from qbench.engine import Engine
from qbench.suites.throughput import ThroughputSpec
from qbench.suites.throughput_case import Case

PLAIN, PROFILED = "plain", "profiled"


class _Subject:
    """An engine, and what it has read of the tests' random texts."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._runner = engine._embedder._reader if engine._embedder else engine._runner
        self._plain, self._timed = self._runner.program, TimedProgram(self._runner.program)
        self.result: object = None  # of the last run
        self._contexts_of = functools.lru_cache(maxsize=1)(self._read)

    def seconds(self, work: Callable[[], object]) -> float:
        self._runner.program, start = self._plain, time.perf_counter()
        self.result = work()
        return time.perf_counter() - start

    def record(self, work: Callable[[], object]) -> Recording:
        self._runner.program = self._timed
        self.result, recording = self._timed.record(work)
        return recording

    def work_of(self, case: Case) -> Callable[[], np.ndarray]:
        """It runs the test once, and gives the tokens or the vectors."""
        engine, (length, steps) = self._engine, _shape(case)
        texts = self._ids(case.sequences, case.depth + length)
        if embedder := engine._embedder:  # past the tokenizer, as a reranker takes no ids
            embedder._reader.check(Text(0, texts[0]))
            return lambda: embedder._rows("texts", len(texts), lambda at: (texts[at], None, False), False)
        if case.sequences > _MOST_RUNNING:
            raise Skip(f"a step of the engine has at most {_MOST_RUNNING} sequences")
        if len(texts[0]) + steps > engine.context:
            raise Skip(f"the model's context length of {engine.context:,} leaves no room for the last token")
        contexts = self._contexts_of(case.sequences, case.depth)

        def generate() -> np.ndarray:
            engine._scheduler.batch.sharing.prefixes.stored = list(contexts)
            answers = engine.generate(texts, max_tokens=steps, ignore_eos=True)
            if any(each.cached_tokens != case.depth for each in answers):  # as past LongRoPE's short context
                raise Skip(f"the engine does not go on from the {case.depth:,} tokens in its cache")
            return np.array([each.tokens for each in answers])

        return generate

    def _ids(self, sequences: int, length: int) -> list[list[int]]:
        """Drawn by position, so that longer texts start with the shorter ones. No two start alike."""
        count = self._runner.graph.embeddings
        ids = np.random.default_rng(0).integers(count, size=(length, sequences))
        ids[:1] = np.arange(sequences) % count
        return ids.T.tolist()

    def _read(self, sequences: int, depth: int) -> list[Context]:
        feeds = [Feed(self._runner.cache.empty, ids, 0) for ids in self._ids(sequences, depth) if ids]
        return self._runner.run(feeds)[0]


def _shape(case: Case) -> tuple[int, int]:
    """The tokens of each sequence in a step, and the steps."""
    return (case.tokens, 1) if case.is_prompt else (1, case.tokens)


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
            subject = kept("engine", lambda _: _Subject(Engine(case.model.path, draft=None)))
            work = subject.work_of(case)

            def profiled() -> float:
                self.last = subject.record(work)
                self._totals[self.last.seconds] = self.last.totals()
                return self.last.seconds

            timed = case.timed(profiled if name == PROFILED else functools.partial(subject.seconds, work))
            # The runner checks that both give the same, in a first run that warms them up.
            return [dataclasses.replace(timed, output=lambda _: subject.result)]

        return Lineup(
            {name: Entrant(functools.partial(variants, name)) for name in (PLAIN, PROFILED)},
            subject=(model, threads),
            case=f"profile/{model}/{test}:{tokens}/depth:{depth}/batch:{batch}/threads:{threads}",
        )

    def rows(self, profiled: Entry) -> list[Entry]:
        """An entry for each operator, the slowest first, with a sample for each of `profiled`."""
        assert profiled.timing
        samples = [self._totals[seconds] for seconds in profiled.timing.samples]
        rows = [self._row(profiled, name, [each[name] for each in samples]) for name in samples[0]]
        return sorted(rows, key=lambda row: -row.counters["share"])

    def _row(self, whole: Entry, name: str, totals: Sequence[Total]) -> Entry:
        assert whole.timing
        case, first, timing = self._case, totals[0], Timing([max(0, each.seconds) for each in totals])
        nbytes, operations = first.nbytes, first.operations
        if name == ATTENTION:
            nbytes, operations, _ = case.model.attention_work(case.sequences, case.depth, *_shape(case))
        waited_for = statistics.median(each.waited_for for each in totals)
        counters = {
            "calls": first.calls,
            "share": timing.median / whole.timing.median,
            "waited_for_seconds": waited_for,
        }
        full_name = f"{whole.parameters['case']}/{name}"
        parameters = {key: whole.parameters[key] for key in whole.parameters if key in _INHERITED}
        parameters |= {"case": full_name, "operator": name}
        work = {}
        # Rates count the others' wait too, since a thread on its own gets more than its share of memory.
        if operations and (held := timing.median + waited_for):
            limits = roofline.Roofline(*(whole.counters[f"roofline_{limit}"] for limit in roofline.LIMITS))
            share = limits.share(held, nbytes * whole.parameters["cold"], operations, first.arithmetic)
            assert share
            counters |= {"roofline_share": share.fraction, "roofline_seconds": share.fraction * held}
            parameters["roofline_limit"] = share.limit
            amounts = {"bytes": nbytes, "operations": operations}
            work = {key: amount / held * timing.median for key, amount in amounts.items() if amount}
        return Entry(full_name, whole.threads, timing, parameters, work, counters, yardstick=whole.yardstick)


_INHERITED = ("benchmark", "model", "test", "tokens", "depth", "batch", "threads", "roofline_doubt")
