"""The table that `qbench qmatmul` prints. It fits in 80 columns."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from qbench.bench import export, stability
from qbench.bench.plot_data import thread_count
from qbench.bench.record import Entry
from qbench.cli.output import Row, figure, table
from qbench.suites.qmatmul import fastest, seconds
from qbench.suites.qmatmul_spec import Matrix

Layers = Mapping[str, Mapping[Matrix, Sequence[str]]]  # by their format: the tensors of each kind in them

_HEADER = ("kernel", "ms", "+-", "GB/s", "GOPS", "speed-up", "limit", "MB", "NMSE", "loud")
_WIDTH = 80
_LIMITS = {"memory": "mem", "int8": "i8", "float32": "f32"}
_LEGEND = """\
ms: median. +-: half the interquartile range. MB, GB/s: of weights.
speed-up: over the fastest dense matmul. NMSE: error against float64.
loud: error with a few loud input channels, over what the quiet ones contribute."""
_LIMIT_LEGEND = "limit: share of the roofline that binds (memory, int8 or float32)."
_EAGER_LEGEND = "eager: ms for a call from Python, where the others are from a CUDA graph."


def render(cases: Sequence[Sequence[Entry]], sources: Mapping[str, Layers], noun: str) -> str:
    """`sources` are the models or files whose matrices were timed."""
    tensors = {m: names for each in sources.values() for layer in each.values() for m, names in layer.items()}
    rows = [row for entries in cases for row in _case_rows(entries, tensors)]
    entries = [entry for each in cases for entry in each]
    is_on_gpu = any("eager_seconds" in entry.counters for entry in entries)  # which has no roofline
    header = ["eager" if is_on_gpu and name == "limit" else name for name in _HEADER]
    notes = [_LEGEND, _EAGER_LEGEND if is_on_gpu else _LIMIT_LEGEND]
    if any(_is_hot_among_cold(entry, each) for each in cases for entry in each):
        notes.append("(hot): one copy of the weights, which may stay in cache.")
    if any(entry.timing and entry.timing.dropped for entry in entries):
        notes.append("*: clearly slower than another dense matmul, so timed only briefly.")
    if any(map(_is_unstable, entries)):
        notes.append("?: unstable, as the samples spread or drift by more than 10%.")
    if any(entry.parameters.get("measuring_fault") for entry in entries):
        notes.append("!: above the machine's limit, so a measuring fault. Do not trust it.")
    if doubts := [doubt for entry in entries if (doubt := _doubt(entry))]:
        notes.append(f"~: a doubtful share, as {doubts[0]}.")
    totals = [
        f"{export.printable(name)}\n" * (len(sources) > 1) + text
        for name, layers in sources.items()
        if (text := _layer_totals(cases, layers, noun))
    ]
    return "\n\n".join([table(header, rows, _WIDTH), *totals, *_format_means(cases), "\n".join(notes)])


def title(entry: Entry) -> str:
    (rows, cols), name = _matrix(entry)
    return f"{name} {rows}x{cols}, batch {entry.parameters['batch']}, {_place(entry)}"


def _place(entry: Entry) -> str:
    device = entry.parameters["device"]
    return thread_count(entry) if device == "cpu" else device


def _matrix(entry: Entry) -> Matrix:
    rows, cols = entry.parameters["shape"]
    return (rows, cols), entry.parameters["format"]


def _label(entry: Entry) -> str:
    return export.printable(
        f"{entry.parameters.get('kernel', '')} {entry.parameters.get('layout', '')}".strip()
    )


def _case_rows(entries: Sequence[Entry], tensors: Mapping[Matrix, Sequence[str]]) -> Iterator[Row]:
    found = [export.printable(name) for name in dict.fromkeys(tensors.get(_matrix(entries[0]), ()))]
    if len(found) > 1 and len(", ".join(found)) > 20:
        found = [f"{found[0]} and {len(found) - 1} more"]
    names = f" ({', '.join(found)})" if found else ""
    weights = {True: ", cold weights", False: ", hot weights", None: ""}[_are_cold(entries)]
    yield ""
    yield title(entries[0]) + weights + names
    dense = fastest(entries, "dense")
    for entry in entries:
        if not (timing := entry.timing):
            yield _label(entry), export.printable(entry.message)
            continue
        yield (
            _label(entry) + " (hot)" * _is_hot_among_cold(entry, entries) + " *" * timing.dropped,
            figure(timing.median * 1e3),
            f"{'?' * _is_unstable(entry)}{timing.spread:.0%}" if len(timing.samples) > 1 else "-",
            *(_short(entry.work[name] / timing.median / 1e9) for name in ("bytes", "operations")),
            f"{seconds(dense) / timing.median:.2f}x" if dense else "-",
            figure(eager * 1e3) if (eager := entry.counters.get("eager_seconds")) else _share(entry),
            _short(entry.counters["weight_bytes"] / 1e6),
            f"{entry.counters['nmse']:.0e}",
            "-" if (loud := entry.counters.get("loud_nmse")) is None else f"{loud:.0e}",
        )
    for entry in entries:
        if (peak := entry.counters.get("peak_bytes")) is not None:
            yield f"{_label(entry)} needs {_short(peak / 1e6)} MB more during a call"
    ours, peer = fastest(entries, "ours"), fastest(entries, "peer")
    if ours and peer:
        ratio = seconds(peer) / seconds(ours)
        yield f"{_label(ours)} runs at {ratio:.2f}x the speed of the best peer, {peer.parameters['kernel']}"
    for entry in entries:
        if ours and entry.timing and entry.parameters["kind"] == "user":
            yield f"{_label(entry)} runs at {seconds(ours) / seconds(entry):.2f}x the speed of {_label(ours)}"


def _share(entry: Entry) -> str:
    if (limit := entry.parameters.get("roofline_limit")) is None:
        return "-"
    return f"{export.roofline_share(entry)} {_LIMITS[limit]:3}"


def _doubt(entry: Entry) -> str:
    return export.roofline_doubt(entry) if "roofline_limit" in entry.parameters else ""


def _short(value: float) -> str:
    return f"{value:.2f}" if value < 1 else figure(value)


def _is_unstable(entry: Entry) -> bool:
    return bool(entry.timing and not entry.timing.dropped and stability.warnings(entry.timing))


def _are_cold(entries: Sequence[Entry]) -> bool | None:
    return next((entry.parameters["cold"] for entry in entries if entry.timing), None)


def _is_hot_among_cold(entry: Entry, entries: Sequence[Entry]) -> bool:
    return bool(entry.timing and _are_cold(entries) and not entry.parameters["cold"])


def _layer_totals(cases: Sequence[Sequence[Entry]], layers: Layers, noun: str) -> str:
    """Each kernel's time for all of a layer's tensors, if it has timed them all."""
    times: dict[tuple[str, int, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for entries, (label, layer) in itertools.product(cases, layers.items()):
        first, dense = entries[0], fastest(entries, "dense")
        found = {
            e.parameters["kernel"]: seconds(e)
            for e in entries
            if e.timing and e.parameters["kind"] != "dense"
        }
        found["fastest dense"] = seconds(dense) if dense else math.inf
        for kernel, each in found.items():
            uses = len(layer.get(_matrix(first), ()))
            times[label, first.threads, first.parameters["batch"]][kernel] += [each] * uses
    count = max((sum(map(len, layer.values())) for layer in layers.values()), default=0)
    rows = [
        (export.printable(kernel), label, str(threads), str(batch), figure(sum(parts) * 1e3))
        for (label, threads, batch), kernels in times.items()
        for kernel, parts in kernels.items()
        if len(parts) == count and math.isfinite(sum(parts))
    ]
    return table((f"all {count} {noun}", "format", "threads", "batch", "ms"), rows) if rows else ""


def _format_means(cases: Sequence[Sequence[Entry]]) -> Iterator[str]:
    """A table for each shape that has several formats. A rival that lacks one of them gets no mean."""
    shapes: dict[str, dict[int, dict[str, dict[str, float]]]] = defaultdict(lambda: defaultdict(dict))
    for entries in cases:
        if ours := fastest(entries, "ours"):
            (rows, cols), name = _matrix(ours)
            rivals: dict[str, Entry | None] = {
                each.parameters["kernel"]: each for each in entries if each.parameters["kind"] == "peer"
            }
            rivals |= {"best peer": fastest(entries, "peer"), "fastest dense": fastest(entries, "dense")}
            shapes[f"{rows}x{cols}, {_place(ours)}"][ours.parameters["batch"]][name] = {
                rival: seconds(each) / seconds(ours) for rival, each in rivals.items() if each and each.timing
            }
    for shape, batches in shapes.items():
        formats = {name for batch in batches.values() for name in batch}
        lines: dict[str, dict[int, str]] = defaultdict(dict)
        for batch, ratios in batches.items():
            for rival in next(iter(ratios.values())):
                own = {name: each[rival] for name, each in ratios.items() if rival in each}
                if len(own) == len(formats) > 1:
                    worst = min(own, key=own.__getitem__)
                    lines[rival][batch] = f"{statistics.geometric_mean(own.values()):.2f}x"
                    if rival == "best peer":
                        lines["  worst format"][batch] = f"{worst} {own[worst]:.2f}x"
        if lines:
            header = ["our speed over", *(f"batch {batch}" for batch in batches)]
            cells = [[label, *(line.get(batch, "-") for batch in batches)] for label, line in lines.items()]
            yield f"{shape}: geometric means over {len(formats)} formats\n{table(header, cells, _WIDTH)}"
