"""The table that `qbench throughput` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qbench.bench import export, stability
from qbench.bench.record import Entry
from qbench.cli.output import Row, figure, table

_HEADER = ("engine", "tokens/s", "+-", "GB/s", "GOPS", "limit", "MB", "NMSE")
_LIMITS = {"memory": "mem", "int8": "i8", "float32": "f32"}
_LEGEND = """\
tokens/s: median, of all sequences together. +-: half the interquartile range.
GB/s, GOPS: of the least that the test must read and compute.
limit: share of the roofline that binds (memory, int8 or float32).
MB: the engine's peak memory. NMSE: of a peer's logits against qbench's."""


def render(entries: Sequence[Entry]) -> str:
    rows = [row for group in export.by_case(entries).values() for row in _case_rows(group)]
    notes = [_LEGEND]
    if any(map(_is_unstable, entries)):
        notes.append("?: unstable, as the samples spread or drift by more than 10%.")
    if any(entry.parameters.get("measuring_fault") for entry in entries):
        notes.append("!: above the machine's limit, so a measuring fault. Do not trust it.")
    if doubt := next(filter(None, map(export.roofline_doubt, entries)), None):
        notes.append(f"~: a doubtful share, as {doubt}.")
    return "\n\n".join([table(_HEADER, rows), "\n".join(notes)])


def title(case: Mapping[str, Any]) -> str:
    threads = "1 thread" if case["threads"] == 1 else f"{case['threads']} threads"
    return f"{export.model_test(case)}, depth {case['depth']}, batch {case['batch']}, {threads}"


def _case_rows(entries: Sequence[Entry]) -> Iterator[Row]:
    yield ""
    yield title(entries[0].parameters)
    seconds: dict[str, dict[str, float]] = {"ours": {}, "peer": {}}
    for entry in entries:
        name, layout = entry.parameters["implementation"], entry.parameters.get("layout")
        if not (timing := entry.timing):
            yield name, export.printable(entry.message)
            continue
        seconds[entry.parameters["kind"]][name] = timing.median
        is_peer = entry.parameters["kind"] == "peer"
        yield (
            f"{name} {layout}" if is_peer else name,
            figure(entry.work["tokens"] / timing.median),
            f"{'?' * _is_unstable(entry)}{timing.spread:.0%}" if len(timing.samples) > 1 else "-",
            *(export.digits(entry.work[key] / timing.median / 1e9) for key in ("bytes", "operations")),
            f"{export.roofline_share(entry)} {_LIMITS[entry.parameters['roofline_limit']]:3}",
            f"{entry.counters['peak_bytes'] / 1e6:.0f}",
            f"{entry.counters['nmse']:.0e}" if is_peer else "-",
        )
        if layout and not is_peer:
            yield export.printable(f"{name} is {layout}")
        yield from (export.printable(each) for each in entry.warnings if not each.startswith("unstable"))
    if peers := seconds["peer"]:
        best = min(peers, key=peers.__getitem__)
        for name, ours in seconds["ours"].items():
            yield f"{name} runs at {peers[best] / ours:.2f}x the speed of the best peer, {best}"


def _is_unstable(entry: Entry) -> bool:
    return bool(entry.timing and stability.warnings(entry.timing))
