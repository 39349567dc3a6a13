"""The numbers behind each plot. An entry that lacks what a plot needs is left out of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from qbench.bench import export, grid
from qbench.bench.fields import is_number
from qbench.bench.record import Entry

Point = tuple[float, float]
Panels = dict[str, dict[str, list[Point]]]  # by the panel's title, then by the line's label

ROOFS = ("memory", "int8", "float32")
# Parameters that say which implementation ran and how it went, rather than on which problem.
_NOT_THE_PROBLEM = ("benchmark", "case", "implementation", "backward")
_NOR_IN_QMATMUL = ("kernel", "kind", "layout", "cold", "dropped", "roofline_limit", "measuring_fault")


def timed(entries: Iterable[Entry]) -> list[tuple[Entry, float]]:
    return [(entry, entry.timing.median) for entry in entries if entry.timing and entry.timing.median > 0]


def label(entry: Entry) -> str:
    return export.printable(export.case_of(entry)[1] or entry.parameters.get("benchmark") or entry.name)


def time_by_batch(entries: Sequence[Entry]) -> Panels:
    """Milliseconds by batch, for every problem that was timed at more than one."""
    panels: Panels = defaultdict(lambda: defaultdict(list))
    for entry, seconds in timed(entries):
        if _is_positive(batch := entry.parameters.get("batch")):
            panels[_problem(entry, "batch")][label(entry)].append((batch, seconds * 1e3))  # type: ignore[arg-type]
    return {title: lines for title, lines in panels.items() if any(len(line) > 1 for line in lines.values())}


def roofline(entries: Sequence[Entry]) -> tuple[Panels, dict[str, dict[str, float]]]:
    """GOPS by operations per byte, and each panel's limits in GB/s and GOPS."""
    panels: Panels = defaultdict(lambda: defaultdict(list))
    roofs: dict[str, dict[str, float]] = defaultdict(dict)
    for entry, seconds in timed(entries):
        operations, nbytes = entry.work.get("operations", 0), entry.work.get("bytes", 0)
        limits = {name: entry.counters.get(f"roofline_{name}", 0) / 1e9 for name in ROOFS}
        if min(operations, nbytes, *limits.values()) > 0:
            title = _threads(entry)
            panels[title][label(entry)].append((operations / nbytes, operations / seconds / 1e9))
            roofs[title] = {name: max(rate, roofs[title].get(name, 0)) for name, rate in limits.items()}
    return panels, roofs


def speedups(entries: Sequence[Entry], rival: str) -> dict[str, dict[int, dict[str, float]]]:
    """By problem, batch and format: how many times as fast as the best of kind `rival` our best kernel is."""
    panels: dict[str, dict[int, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for group in export.by_case(entries).values():
        ours, theirs = (
            [seconds for entry, seconds in timed(group) if entry.parameters.get("kind") == kind]
            for kind in ("ours", rival)
        )
        batch, name = group[0].parameters.get("batch"), export.printable(group[0].parameters.get("format"))
        if ours and theirs and isinstance(batch, int):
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


def _problem(entry: Entry, *without: str) -> str:
    parameters = entry.parameters
    is_qmatmul = export.is_qmatmul(entry)
    without += _NOT_THE_PROBLEM + _NOR_IN_QMATMUL * is_qmatmul
    words = [] if is_qmatmul else [str(parameters.get("benchmark", ""))]
    for key, value in sorted(parameters.items(), key=lambda item: (item[0] == "device", item[0])):
        if key not in without and (key, value) != ("device", "cpu"):
            words.append(("" if key in ("format", "shape", "device") else f"{key} ") + _spelt(value))
    words += ["backward"] * (parameters.get("backward") is True)
    words += [_threads(entry)] * (is_qmatmul and parameters.get("device", "cpu") == "cpu")
    return export.printable(", ".join(filter(None, words)))


def _spelt(value: Any) -> str:
    return grid.spell(value) if isinstance(value, list | tuple | bool) else str(value)


def _threads(entry: Entry) -> str:
    return "1 thread" if entry.threads == 1 else f"{entry.threads} threads"


def _is_positive(value: Any) -> bool:
    return is_number(value) and value > 0
