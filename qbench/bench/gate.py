"""Whether a comparison lets a change through. A case passes on evidence, and never for the lack of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qbench.bench.compare import Comparison, is_same_run
from qbench.bench.record import Record

_MOST_NAMES = 3


class Verdict(NamedTuple):
    reasons: list[str]  # why the gate fails; none if it passes
    marks: dict[str, str]  # by case: REGRESSION or UNDECIDED
    scatter: float  # which was allowed for, beyond the threshold


def judge(
    before: Record, after: Record, found: Comparison, *, threshold: float | None, strict: bool
) -> Verdict:
    verdict = Verdict([], {}, 0 if threshold is None else found.scatter(threshold))
    if threshold is None and not strict:
        return verdict
    if threshold is not None and not is_same_run(before, after):
        for mark, names, reason in _timing_faults(before, after, found, threshold, verdict.scatter):
            verdict.marks.update(dict.fromkeys(names, mark))
            verdict.reasons.extend(_said(names, reason))
    verdict.reasons.extend(_said([entry.name for entry in found.broken], "regression: B fails"))
    if strict:
        verdict.reasons.extend(_said(found.only_before, "missing: B has no time"))
    elif after.context.get("complete") is False:
        verdict.reasons.extend(_said(found.only_before, "cannot decide: B was interrupted, and has no time"))
    return verdict


def _timing_faults(
    before: Record, after: Record, found: Comparison, threshold: float, scatter: float
) -> Iterator[tuple[str, list[str], str]]:
    limit, allowed = f"{100 * threshold:g}%", (1 + threshold) * (1 + scatter) - 1
    slower = [change.name for change in found.changes if change.regressed(allowed)]
    yield "REGRESSION", slower, f"regression: slower by more than {limit}"
    # A suite stops timing a rival that is far behind, so no rerun would give it more samples.
    settled = {*slower, *(entry.name for entry in before.entries if entry.timing and entry.timing.dropped)}
    open_cases = [each for each in found.changes if each.name not in settled and not each.cleared(allowed)]
    yield (
        "UNDECIDED",
        [change.name for change in open_cases if change.samples < found.needed],
        f"cannot decide: too few samples (take {found.needed}, with --iters or --benchmark_repetitions)",
    )
    yield (
        "UNDECIDED",
        [change.name for change in open_cases if change.samples >= found.needed],
        f"cannot decide: noise could hide a slowdown above {limit} (take more samples, or raise the limit)",
    )
    timed = {entry.name for entry in after.entries if entry.timing}
    unseen = [e.name for e in before.entries if e.timing and not e.timing.median and e.name in timed]
    yield "UNDECIDED", unseen, "cannot decide: A's time is zero"


def _said(names: Sequence[str], reason: str) -> list[str]:
    more = len(names) - _MOST_NAMES
    listed = ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
    return [f"{reason}, in {len(names)} case(s): {listed}"] if names else []
