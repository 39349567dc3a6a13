"""Did it get faster or slower? Two records, case by case."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qbench.bench import stability
from qbench.bench.export import duration
from qbench.bench.record import Entry, Record

ALPHA = 0.05
_FEW_SAMPLES = 9  # Google Benchmark's advice for the same test
_MOST_SAMPLES = 1500  # the estimate takes every pair of them
_MACHINE_FIELDS = ("cpu", "instruction_set", "num_cpus", "usable_cpus", "gpus", "host_name")
_NOTABLE_SHARE = 0.1
_FEW_CASES = 5  # below this, they say nothing about the scatter between runs
_DEVIATIONS, _MOST_SCATTER = 2.5, 0.07  # so that a limit of 5% still catches 20%


@dataclass
class Change:
    """One case in both records. Ratios are of times, the second's over the first's."""

    name: str
    before: float
    after: float
    interval: tuple[float, float] | None  # None with too few samples
    p: float  # corrected for the number of cases
    drift: float = 1.0  # the ratio of the noise probe's times: how much slower the machine itself was
    samples: int = 0  # on the side that has fewer

    @property
    def ratio(self) -> float:
        return self.after / self.before

    @property
    def verdict(self) -> str:
        return "" if self.p >= ALPHA else "slower" if self.ratio > 1 else "faster"

    def regressed(self, threshold: float) -> bool:
        """Slower by more than `threshold`, beyond doubt, and beyond what the machine's drift explains."""
        least = self.interval[0] if self.interval else self.ratio
        return self.verdict == "slower" and least / max(1, self.drift) > 1 + threshold

    def cleared(self, threshold: float) -> bool:
        """Within `threshold` beyond doubt, once the machine's drift is allowed for."""
        return self.interval is not None and self.interval[1] / max(1, self.drift) <= 1 + threshold


@dataclass
class Comparison:
    changes: list[Change]
    only_before: list[str]
    only_after: list[str]
    broken: list[Entry]  # timed before, and failed after
    warnings: list[str]
    needed: int  # samples on each side, for a change to show among this many cases

    def scatter(self, threshold: float) -> float:
        """By how much a case's time may differ between two processes for no reason.

        No run's own samples show that, but the spread of the ratios among the cases does. Chance does not
        slow most cases at once, so if the median is above `threshold`, nothing is put down to it.
        """
        from scipy import stats

        logs = [math.log(each.ratio / max(1, each.drift)) for each in self.changes if each.interval]
        if len(logs) < _FEW_CASES or statistics.median(logs) > math.log1p(threshold):
            return 0.0
        return min(_DEVIATIONS * float(stats.median_abs_deviation(logs, scale="normal")), _MOST_SCATTER)


def compare(before: Record, after: Record) -> Comparison:
    old, new = ({e.name: e for e in record.entries if _samples(e)} for record in (before, after))
    pairs = [(entry, new[name]) for name, entry in old.items() if name in new]
    # Many cases need more samples, or even the smallest p possible would not survive the correction.
    needed = next(n for n in itertools.count(_FEW_SAMPLES) if _least_p(n) * len(pairs) < ALPHA)
    if _differing_machine(before, after):  # there, a slower machine is the finding and no disturbance
        pairs = [(replace(a, yardstick=[]), b) for a, b in pairs]
    quiet = [stability.like_for_like(pair, needed) for pair in pairs]
    changes = [_change(*pair) for pair in quiet]
    for change, p in zip(changes, holm([change.p for change in changes]), strict=True):
        change.p = p
    failed = {entry.name: entry for entry in after.entries if entry.failed}
    # A case that cannot even be made has one entry, under the case's name, for all its implementations.
    whole = {
        str(e.parameters.get("case", e.name)): e
        for e in failed.values()
        if e.parameters.get("implementation") == ""
    }
    broken = {
        name: replace(failure, name=name)
        for name, entry in old.items()
        if name not in new and (failure := failed.get(name) or whole.get(str(entry.parameters.get("case"))))
    }
    return Comparison(
        changes,
        [name for name in old if name not in new and name not in broken],
        [name for name in new if name not in old],
        list(broken.values()),
        [
            *_context_warnings(before, after),
            *_sample_warnings(pairs, needed),
            *_noise_warnings(pairs, quiet, changes),
        ],
        needed,
    )


def table(found: Comparison, marks: Mapping[str, str] | None = None) -> tuple[list[str], list[list[str]]]:
    """`marks` take the place of some cases' verdicts."""
    rows = [
        [
            change.name,
            duration(change.before),
            duration(change.after),
            f"{change.ratio:.3f}",
            "{:.3f} to {:.3f}".format(*change.interval) if change.interval else "-",
            f"{change.p:.3f}" if change.p >= 0.001 else "<0.001",
            (marks or {}).get(change.name, change.verdict),
        ]
        for change in found.changes
    ]
    return ["benchmark", "A", "B", "B/A", f"{1 - ALPHA:.0%} interval", "p", "verdict"], rows


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction, which bounds the chance of even one false alarm among all the tests."""
    corrected, floor = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[index] = floor = min(1.0, max(floor, p_values[index] * (len(p_values) - rank)))
    return corrected


def is_same_run(before: Record, after: Record) -> bool:
    return "run_id" in before.context and (before.context, before.entries) == (after.context, after.entries)


def _samples(entry: Entry) -> list[float]:
    """Empty for an entry whose time was too short for its clock: it has no ratio."""
    return [each for each in entry.timing.samples if each > 0] if entry.timing and entry.timing.median else []


def _change(old: Entry, new: Entry) -> Change:
    from scipy import stats

    a, b = _samples(old), _samples(new)
    p = float(stats.mannwhitneyu(a, b).pvalue)
    drift = 1.0
    if min(old.yardstick, default=0) > 0 and min(new.yardstick, default=0) > 0:
        drift = _shift(old.yardstick, new.yardstick)[0]
    before, after = statistics.median(a), statistics.median(b)
    if interval := _shift(a, b)[1]:
        interval = min(interval[0], after / before), max(interval[1], after / before)
    return Change(old.name, before, after, interval, 1.0 if math.isnan(p) else p, drift, min(len(a), len(b)))


def _shift(a: Sequence[float], b: Sequence[float]) -> tuple[float, tuple[float, float] | None]:
    """Hodges and Lehmann's estimate of b / a, and the interval that goes with Mann and Whitney's test."""
    a, b = (each[:: math.ceil(len(each) / _MOST_SAMPLES)] for each in (a, b))
    logs = np.sort(np.subtract.outer(np.log(b), np.log(a)), axis=None)
    deviation = math.sqrt(logs.size * (len(a) + len(b) + 1) / 12)
    outside = math.floor(logs.size / 2 - statistics.NormalDist().inv_cdf(1 - ALPHA / 2) * deviation - 0.5)
    interval = (float(np.exp(logs[outside])), float(np.exp(logs[-1 - outside]))) if outside >= 0 else None
    return float(np.exp(np.median(logs))), interval


def _differing_machine(before: Record, after: Record) -> list[str]:
    a, b = before.context, after.context
    return [
        f"{key} {a[key]} and {b[key]}"
        for key in _MACHINE_FIELDS
        if a.get(key) and b.get(key) and a[key] != b[key]
    ]


def _context_warnings(before: Record, after: Record) -> Iterator[str]:
    a, b = before.context, after.context
    if differing := _differing_machine(before, after):
        yield f"the runs are from different machines: {'; '.join(differing)}"
    old, new = a.get("versions"), b.get("versions")
    if isinstance(old, dict) and isinstance(new, dict):
        changed = [
            f"{name} {old[name]} and {new[name]}" for name in old if new.get(name, old[name]) != old[name]
        ]
        if changed:
            yield f"the runs used different versions: {'; '.join(changed)}"
    if is_same_run(before, after):
        yield "A and B are the same run"
    for record in (before, after):
        if record.context.get("complete") is False:
            yield f"{record.source} was interrupted"


def _sample_warnings(pairs: Sequence[Sequence[Entry]], needed: int) -> Iterator[str]:
    def some(names: Sequence[str]) -> str:
        return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)

    if few := [a.name for a, b in pairs if min(len(_samples(a)), len(_samples(b))) < needed]:
        yield f"too few samples, so a change may go unnoticed, in {some(few)}: take at least {needed}"
    if threads := [a.name for a, b in pairs if a.threads != b.threads]:
        yield f"the thread counts differ in {some(threads)}"


def _noise_warnings(
    pairs: Sequence[Sequence[Entry]], quiet: Sequence[Sequence[Entry]], changes: Sequence[Change]
) -> Iterator[str]:
    total, kept = (sum(len(_samples(entry)) for pair in each for entry in pair) for each in (pairs, quiet))
    if kept < (1 - _NOTABLE_SHARE) * total:
        yield f"{total - kept} of {total} samples were left out, since the load on the machine changed"
    drift = max((change.drift for change in changes), key=lambda ratio: abs(ratio - 1), default=1)
    if drift > 1 + _NOTABLE_SHARE:
        yield f"the machine itself was up to {drift - 1:.0%} slower in B, which --fail-above allows for"
    elif drift < 1 - _NOTABLE_SHARE:
        yield f"the machine itself was up to {1 / drift - 1:.0%} slower in A"
    # The noise probe runs on one core and in its cache, and so misses a virtual CPU that the host has moved.
    rates = ([entry.counters.get("roofline_memory", 0) for entry in pair] for pair in pairs)
    if (
        gap := max((max(each) / min(each) - 1 for each in rates if min(each) > 0), default=0)
    ) > _NOTABLE_SHARE:
        yield f"the machine's read bandwidth differed by up to {gap:.0%} between the runs"


def _least_p(samples: int) -> float:
    from scipy import stats

    return float(stats.mannwhitneyu(range(samples), range(samples, 2 * samples)).pvalue)
