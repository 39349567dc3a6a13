"""Which file should I use? Files of one model, timed in turns, and judged by size, speed and divergence."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import stats

from qbench._memory import available_memory
from qbench.bench import grid, runner
from qbench.bench.definition import Benchmark, Case
from qbench.bench.lineup import Entrant, Kept, Lineup
from qbench.bench.plot_data import LEAST_DIVERGENCE
from qbench.bench.record import Entry
from qbench.bench.settings import Settings
from qbench.suites.model_work import Model
from qbench.suites.throughput import OURS, ThroughputSpec

if TYPE_CHECKING:
    from qbench._evaluate.comparison import ScoredModel

_SAME_SIZE = 0.001  # two files with the same tensors may differ in their metadata
_SAME_SPEED = 0.05  # one file's speed differs by a few percent from process to process
_CONFIDENCE = 0.95
_MEMORY_SHARE = 0.8
_PROCESS_BYTES = 300e6  # that each file's process holds besides the model


class Measured(NamedTuple):
    nbytes: float
    seconds: np.ndarray  # in each round
    divergences: np.ndarray  # at each token


@dataclass(frozen=True)
class SpeedTest:
    """One test of `qbench throughput`, with the files in the place of its engines."""

    models: Mapping[str, Model]
    test: str  # prompt or generate
    tokens: int
    depth: int
    threads: int

    def __post_init__(self) -> None:
        for name, model in self.models.items():
            if (end := self.depth + self.tokens) > model.context:
                raise ValueError(f"{end:,} tokens are past {name}'s context length of {model.context:,}")

    def run(self, rounds: int, progress: Callable[[str], object]) -> list[Entry]:
        """A round times each file once. If they do not all fit in memory, each is loaded for its turn."""
        needed = sum(
            _PROCESS_BYTES + each.file_bytes + each.cache_bytes(1, self.depth + self.tokens)
            for each in self.models.values()
        )
        fits = needed <= _MEMORY_SHARE * available_memory()
        configs = grid.configs({}) if fits else grid.product(file=range(1, len(self.models) + 1))
        samples, passes = (rounds, 1) if fits else (1, rounds)
        cases = Benchmark("choose", self._lineup, tuple(configs), samples=samples).instances()
        settings = Settings(samples, warmup=0, repetitions=passes, threads=self.threads)
        return list({e.name: e for each in runner.results(cases, settings, progress) for e in each}.values())

    def _lineup(self, file: int | None = None) -> Lineup:
        """Of the file with that number, or of all."""
        files = tuple(self.models) if file is None else (list(self.models)[file - 1],)
        facts = {"test": self.test, "tokens": self.tokens, "depth": self.depth}
        return Lineup(
            {name: Entrant(functools.partial(self._variants, name), facts) for name in files},
            subject=files,
            case=f"choose/{self.test}:{self.tokens}/depth:{self.depth}/threads:{self.threads}",
        )

    def _variants(self, name: str, kept: Kept) -> Sequence[Case]:
        prompts, generations = ([self.tokens] * (self.test == each) for each in ("prompt", "generate"))
        spec = ThroughputSpec(
            {name: self.models[name]}, prompts, generations, [self.depth], [1], [self.threads]
        )
        (case,) = spec.benchmark().instances()
        own = kept(name, lambda stack: stack.enter_context(contextlib.closing(Kept())))
        return case.benchmark(**case.config.parameters).entrants[OURS].variants(own)


def judged(
    timed: Sequence[Entry], scored: Mapping[str, ScoredModel], setting: Mapping[str, object]
) -> list[Entry]:
    """The timed entries with their scores and verdicts, the smallest file first."""
    entries = {entry.parameters["implementation"]: entry for entry in timed}
    measured = {}
    for name, entry in entries.items():
        if entry.timing and (divergences := scored[name].scores.divergences) is not None:
            nbytes = scored[name].file_bytes or 0
            measured[name] = Measured(nbytes, np.array(entry.timing.samples), divergences.numpy())
    winners, found = beaten_by(measured), []
    for name in sorted(entries, key=lambda name: scored[name].file_bytes or 0):
        entry = entries[name]
        parameters = {key: value for key, value in entry.parameters.items() if key != "file"}
        found.append(
            replace(
                entry,
                parameters={**parameters, **setting, "beaten_by": winners.get(name, "")},
                counters={**entry.counters, **scored[name].counters(), "unbeaten": int(name not in winners)},
            )
        )
    return found


def beaten_by(files: Mapping[str, Measured]) -> dict[str, str]:
    """For each file that is beaten, a file that beats it: one that is unbeaten itself, if there is such."""
    winners = {name: [each for each in files if _beats(files[each], file)] for name, file in files.items()}
    return {
        name: min(found, key=lambda each: bool(winners[each])) for name, found in winners.items() if found
    }


def _beats(one: Measured, other: Measured) -> bool:
    """No worse in any respect, and better in one. Both must hold for all values that the noise allows."""
    # At most how much worse `one` is, in units of the largest difference that counts as none.
    excesses = (
        (one.nbytes / other.nbytes - 1) / _SAME_SIZE,
        _upper_bound(np.log(one.seconds / other.seconds)) / math.log1p(_SAME_SPEED),
        _upper_bound(one.divergences - other.divergences) / LEAST_DIVERGENCE,
    )
    return all(each <= 1 for each in excesses) and any(each < -1 for each in excesses)


def _upper_bound(differences: np.ndarray) -> float:
    """Of their mean. They are of pairs, so a slow round or a hard token affects both files alike."""
    if len(differences) < 2:
        return math.inf
    quantile = stats.t.ppf((1 + _CONFIDENCE) / 2, len(differences) - 1)
    return float(differences.mean() + quantile * stats.sem(differences))
