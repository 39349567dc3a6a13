"""The numbers behind each plot. An entry that lacks what a plot needs is left out of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qbench.bench import export, grid
from qbench.bench.fields import is_number
from qbench.bench.record import Entry
from qbench.bench.roofline import LIMITS

T = TypeVar("T")
Point = tuple[float, float]
Panels = dict[str, dict[str, list[Point]]]  # by the panel's title, then by the line's label

# Below it a file is the base but for rounding, and would take most of a logarithmic axis.
LEAST_DIVERGENCE = 1e-6

# Parameters that say which implementation ran and how it went, rather than on which problem.
_NOT_THE_PROBLEM = ("benchmark", "case", "implementation", "backward", "roofline_doubt")
_NOR_IN_QMATMUL = ("kernel", "kind", "layout", "cold", "dropped", "roofline_limit", "measuring_fault")


class Roofline(NamedTuple):
    """GOPS by operations per byte, for each label, apart by whether their limits can be trusted."""

    sound: dict[str, list[Point]]
    doubtful: dict[str, list[Point]]
    limits: dict[str, float]  # in GB/s and GOPS


class Rate(NamedTuple):
    median: float
    low: float  # the quartiles
    high: float


class Divergence(NamedTuple):
    nbytes: float
    mean: float
    error: float


class Choice(NamedTuple):
    divergence: Divergence
    rate: Rate
    test: str  # the rate's unit
    is_beaten: bool


class Operator(NamedTuple):
    """Shares of a step, in percent."""

    whole: float
    needed: float  # at the roofline, if it has one


def has_own_plots(entry: Entry) -> bool:
    kinds = (export.is_qmatmul, export.is_throughput, export.is_perplexity, export.is_choice)
    return any(is_kind(entry) for is_kind in kinds)


def timed(entries: Iterable[Entry]) -> list[tuple[Entry, float]]:
    return [(entry, entry.timing.median) for entry in entries if entry.timing and entry.timing.median > 0]


def label(entry: Entry) -> str:
    return export.printable(export.case_of(entry)[1] or entry.parameters.get("benchmark") or entry.name)


def time_by_batch(entries: Sequence[Entry]) -> Panels:
    """Seconds by batch, for every problem that was timed at more than one."""
    panels: Panels = defaultdict(lambda: defaultdict(list))
    for entry, seconds in timed(entries):
        if _is_positive(batch := entry.parameters.get("batch")) and not export.is_throughput(entry):
            panels[_problem(entry, "batch")][label(entry)].append((batch, seconds))  # type: ignore[arg-type]
    return {title: lines for title, lines in panels.items() if any(len(line) > 1 for line in lines.values())}


def rooflines(entries: Sequence[Entry]) -> dict[str, Roofline]:
    """By thread count. Doubtful limits count only where there are no others."""
    panels: dict[str, Roofline] = defaultdict(lambda: Roofline(defaultdict(list), defaultdict(list), {}))
    for entry, seconds in sorted(timed(entries), key=lambda each: bool(export.roofline_doubt(each[0]))):
        operations, nbytes = entry.work.get("operations", 0), entry.work.get("bytes", 0)
        limits = {name: entry.counters.get(f"roofline_{name}", 0) / 1e9 for name in LIMITS}
        if min(operations, nbytes, *limits.values()) > 0:
            sound, doubtful, roofs = panels[thread_count(entry)]
            points = doubtful if export.roofline_doubt(entry) else sound
            points[label(entry)].append((operations / nbytes, operations / seconds / 1e9))
            if points is sound or not sound:
                roofs |= {name: max(rate, roofs.get(name, 0)) for name, rate in limits.items()}
    return dict(panels)


def token_rates(entries: Sequence[Entry]) -> dict[str, dict[str, dict[str, Rate]]]:
    """By model and test, by the conditions that differ within the run, and by engine."""
    found = [entry for entry, _ in timed(entries) if export.is_throughput(entry)]
    varied = [key for key in ("batch", "threads") if len({str(e.parameters.get(key)) for e in found}) > 1]
    panels: dict[str, dict[str, dict[str, Rate]]] = defaultdict(lambda: defaultdict(dict))
    for entry in found:
        if rate := _rate(entry):
            shown = [key for key in ("depth", *varied) if key in entry.parameters]
            group = "\n".join(export.printable(f"{key} {entry.parameters[key]}") for key in shown)
            panels[export.model_test(entry.parameters)][group][label(entry)] = rate
    return panels


def _rate(entry: Entry) -> Rate | None:
    if not entry.timing or (tokens := entry.work.get("tokens", 0)) <= 0 or min(entry.timing.samples) <= 0:
        return None
    return Rate(*(tokens / np.percentile(entry.timing.samples, [50, 75, 25])).tolist())


def speedups(entries: Sequence[Entry], rival: str) -> dict[str, dict[int, dict[str, float]]]:
    """By problem, batch and format: how many times as fast as the best of kind `rival` our best kernel is."""
    panels: dict[str, dict[int, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for group in export.by_case(entries).values():
        ours, theirs = (
            [seconds for entry, seconds in timed(group) if entry.parameters.get("kind") == kind]
            for kind in ("ours", rival)
        )
        batch, name = group[0].parameters.get("batch"), export.printable(group[0].parameters.get("format"))
        if ours and theirs and isinstance(batch, int) and not export.is_throughput(group[0]):
            panels[_problem(group[0], "batch", "format")][batch][name] = min(theirs) / min(ours)
    return panels


def rivals(entries: Sequence[Entry], kind: str) -> list[str]:
    return list(dict.fromkeys(label(e) for e, _ in timed(entries) if e.parameters.get("kind") == kind))


def errors(entries: Sequence[Entry]) -> dict[str, dict[str, Point]]:
    """By encoder and format: bits per weight, and the NMSE of the encoded weights."""
    found: dict[str, dict[str, Point]] = defaultdict(dict)
    for entry in entries:
        point = entry.counters.get("bits_per_weight", 0), entry.counters.get("weight_nmse", 0)
        if all(map(_is_positive, point)):
            encoder = "qbench" if entry.parameters.get("kind") == "ours" else label(entry)
            found[encoder][export.printable(entry.parameters.get("format", ""))] = point
    return found


def operators(entries: Sequence[Entry]) -> dict[str, dict[str, Operator]]:
    """By test, and by operator, the slowest first."""
    panels = {}
    for case in export.by_case(filter(export.is_operator, entries)).values():
        if rows := sorted(timed(case), key=lambda each: -each[1]):
            given, percent = case[0].parameters, sum(seconds for _, seconds in rows) / 100
            setting = export.printable(f"depth {given.get('depth')}, batch {given.get('batch')}")
            panels[f"{export.model_test(given)}, {setting}, {thread_count(case[0])}"] = {
                label(entry): Operator(
                    seconds / percent, min(seconds, entry.counters.get("roofline_seconds", 0)) / percent
                )
                for entry, seconds in rows
            }
    return panels


def divergences(entries: Sequence[Entry]) -> dict[str, Divergence]:
    """By file, the smallest first."""
    points = {entry.name: _divergence(entry) for entry in entries if export.is_perplexity(entry)}
    drawn = (name for name, point in points.items() if point.nbytes > 0 and point.mean >= LEAST_DIVERGENCE)
    return _by_file_name({name: points[name] for name in sorted(drawn, key=points.__getitem__)})


def choices(entries: Sequence[Entry]) -> dict[str, Choice]:
    return _by_file_name(
        {
            label(entry): Choice(
                _divergence(entry),
                rate,
                f"tokens a second, {export.choice_test(entry)}",
                bool(entry.parameters["beaten_by"]),
            )
            for entry in entries
            if export.is_choice(entry) and (rate := _rate(entry))
        }
    )


def _divergence(entry: Entry) -> Divergence:
    return Divergence(*(entry.counters.get(key, 0) for key in ("file_bytes", "kl", "kl_error")))


def _by_file_name(files: dict[str, T]) -> dict[str, T]:
    """Without their folders, unless those tell files apart."""
    short = [PurePath(name).name.removesuffix(".gguf") for name in files]
    names = short if len(set(short)) == len(files) else files
    return dict(zip(map(export.printable, names), files.values(), strict=True))


def _problem(entry: Entry, *without: str) -> str:
    parameters = entry.parameters
    is_qmatmul = export.is_qmatmul(entry)
    without += _NOT_THE_PROBLEM + _NOR_IN_QMATMUL * is_qmatmul
    words = [] if is_qmatmul else [str(parameters.get("benchmark", ""))]
    for key, value in sorted(parameters.items(), key=lambda item: (item[0] == "device", item[0])):
        if key not in without and (key, value) != ("device", "cpu"):
            words.append(("" if key in ("format", "shape", "device") else f"{key} ") + _spelt(value))
    words += ["backward"] * (parameters.get("backward") is True)
    words += [thread_count(entry)] * (is_qmatmul and parameters.get("device", "cpu") == "cpu")
    return export.printable(", ".join(filter(None, words)))


def _spelt(value: Any) -> str:
    return grid.spell(value) if isinstance(value, list | tuple | bool) else str(value)


def thread_count(entry: Entry) -> str:
    return "1 thread" if entry.threads == 1 else f"{entry.threads} threads"


def _is_positive(value: Any) -> bool:
    return is_number(value) and value > 0
