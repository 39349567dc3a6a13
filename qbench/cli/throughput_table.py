"""The table that `qbench throughput` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qbench.bench import export, stability
from qbench.bench.record import Entry
from qbench.cli.output import Row, figure, table
from qbench.suites.throughput import OURS

_LIMITS = {"memory": "mem", "int8": "i8", "float32": "f32"}
# Each line is shown if the table has that column.
_LEGEND = {
    "tokens/s": "tokens/s: median, of all sequences together. +-: half the interquartile range.",
    "first token": "first token, 99%: the median and the 99th percentile of the wait for it.",
    "query": "query: the time for one short text. Like the rates, it includes tokenizing.",
    "cosine": "cosine: the mean, to the float model's vectors.",
    "max diff": "max diff: the largest, from the float model's scores.",
    "GB/s": "GB/s, GOPS: of the least that the test must read and compute.",
    "limit": "limit: share of the roofline that binds (memory, int8 or float32).",
    "MB": "MB: the engine's peak memory.",
    "NMSE": "NMSE: of a peer's logits against qbench's.",
}


def render(entries: Sequence[Entry]) -> str:
    figures = [_figures(entry) for entry in entries if entry.timing]
    headings = [key for each in figures[:1] for key in each if any(row[key] for row in figures)]
    rows = [row for group in export.by_case(entries).values() for row in _case_rows(group, headings)]
    notes = [line for heading, line in _LEGEND.items() if heading in headings]
    if any(map(_is_unstable, entries)):
        notes.append("?: unstable, as the samples spread or drift by more than 10%.")
    if any(entry.parameters.get("measuring_fault") for entry in entries):
        notes.append("!: above the machine's limit, so a measuring fault. Do not trust it.")
    if doubt := next(filter(None, map(export.roofline_doubt, entries)), None):
        notes.append(f"~: a doubtful share, as {doubt}.")
    return "\n\n".join([table(["engine", *headings], rows), "\n".join(notes)]).rstrip()


def title(case: Mapping[str, Any]) -> str:
    threads = "1 thread" if case["threads"] == 1 else f"{case['threads']} threads"
    conditions = [f"{key} {case[key]}" for key in ("depth", "batch") if key in case]
    return ", ".join([export.model_test(case), *conditions, threads])


def limit(entry: Entry) -> str:
    binding = entry.parameters.get("roofline_limit")
    return f"{export.roofline_share(entry)} {_LIMITS[binding]:3}" if binding else ""


def _figures(entry: Entry) -> dict[str, str]:
    timing, work = entry.timing, entry.work
    assert timing
    has_logits = "texts" not in work
    rates = {key: export.digits(amount / timing.median / 1e9) for key, amount in work.items()}
    return {
        "tokens/s": figure(work["tokens"] / timing.median),
        "+-": f"{'?' * _is_unstable(entry)}{timing.spread:.0%}" if len(timing.samples) > 1 else "-",
        **export.model_figures(entry),
        "GB/s": rates.get("bytes", ""),
        "GOPS": rates.get("operations", ""),
        "limit": limit(entry),
        "MB": f"{entry.counters['peak_bytes'] / 1e6:.0f}",
        "NMSE": f"{entry.counters['nmse']:.0e}" if has_logits and entry.parameters["kind"] == "peer" else "",
    }


def _case_rows(entries: Sequence[Entry], headings: Sequence[str]) -> Iterator[Row]:
    yield ""
    yield title(entries[0].parameters)
    costs: dict[str, dict[str, float]] = {"ours": {}, "peer": {}}
    for entry in entries:
        name, layout = entry.parameters["implementation"], entry.parameters.get("layout")
        if not entry.timing:
            yield name, export.printable(entry.message)
            continue
        costs[entry.parameters["kind"]][name] = export.cost(entry)
        is_peer, figures = entry.parameters["kind"] == "peer", _figures(entry)
        yield f"{name} {layout}" if is_peer else name, *(figures[key] or "-" for key in headings)
        yield from (export.printable(each) for each in entry.warnings if not each.startswith("unstable"))
    if ours := costs["ours"].pop(OURS, None):
        for name, other in costs["ours"].items():
            yield f"{OURS} runs at {other / ours:.2f}x the speed of {name}"
        if peers := costs["peer"]:
            best = min(peers, key=peers.__getitem__)
            yield f"{OURS} runs at {peers[best] / ours:.2f}x the speed of the best peer, {best}"


def _is_unstable(entry: Entry) -> bool:
    return bool(entry.timing and stability.warnings(entry.timing))
