"""The table that `qbench qmatmul` prints. It fits in 80 columns."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from qbench.bench import export, stability
from qbench.cli.output import Row, figure, table
from qbench.suites.qmatmul_plan import Matrix, Result, fastest

Layers = Mapping[str, Mapping[Matrix, Sequence[str]]]  # by their format: the tensors of each kind in them

_HEADER = ("kernel", "ms", "+-", "GB/s", "GOPS", "speed-up", "limit", "MB", "NMSE")
_LIMITS = {"memory": "mem", "int8": "i8", "float32": "f32"}
_LEGEND = """\
ms: median. +-: half the interquartile range. MB, GB/s: of weights.
speed-up: over the fastest dense matmul. NMSE: error against float64.
limit: share of the roofline that binds (memory, int8 or float32)."""


def render(cases: Sequence[Sequence[Result]], layers: Layers, noun: str) -> str:
    tensors = {matrix: names for layer in layers.values() for matrix, names in layer.items()}
    rows = [row for results in cases for row in _case_rows(results, tensors)]
    results = [result for each in cases for result in each]
    notes = [_LEGEND]
    if any(_is_hot_among_cold(result, each) for each in cases for result in each):
        notes.append("(hot): one copy of the weights, which may stay in cache.")
    if any(result.timing and result.timing.dropped for result in results):
        notes.append("*: clearly slower than another dense matmul, so timed only briefly.")
    if any(map(_is_unstable, results)):
        notes.append("?: unstable, as the samples spread or drift by more than 10%.")
    if any(result.share and result.share.is_fault for result in results):
        notes.append("!: above the machine's limit, so a measuring fault. Do not trust it.")
    totals = [_layer_totals(cases, layers, noun)] if layers else []
    return "\n\n".join(filter(None, [table(_HEADER, rows), *totals, "\n".join(notes)]))


def _case_rows(results: Sequence[Result], tensors: Mapping[Matrix, Sequence[str]]) -> Iterator[Row]:
    case = results[0].case
    found = [export.printable(name) for name in tensors.get((case.shape, case.format), ())]
    if len(found) > 1 and len(", ".join(found)) > 20:
        found = [f"{found[0]} and {len(found) - 1} more"]
    names = f" ({', '.join(found)})" if found else ""
    yield ""
    yield f"{case}, {'cold' if results[0].cold else 'hot'} weights{names}"
    dense = fastest(results, "dense")
    for result in results:
        if not result.timing:
            yield result.kernel, " ".join(result.message.split())
            continue
        marks = " (hot)" * _is_hot_among_cold(result, results) + " *" * result.timing.dropped
        share = result.share
        yield (
            result.label + marks,
            figure(result.seconds * 1e3),
            f"{'?' * _is_unstable(result)}{result.timing.spread:.0%}"
            if len(result.timing.samples) > 1
            else "-",
            _short(result.weight_bytes / result.seconds / 1e9),
            _short(case.operations / result.seconds / 1e9),
            f"{dense.seconds / result.seconds:.2f}x" if dense else "-",
            f"{'!' * share.is_fault}{share.fraction:.0%} {_LIMITS[share.limit]:3}" if share else "-",
            _short(result.weight_bytes / 1e6),
            f"{result.nmse:.0e}",
        )
    ours, peer = fastest(results, "ours"), fastest(results, "peer")
    if ours and peer:
        ratio = peer.seconds / ours.seconds
        yield f"{ours.label} runs at {ratio:.2f}x the speed of the best peer, {peer.kernel}"


def _short(value: float) -> str:
    return f"{value:.2f}" if value < 1 else figure(value)


def _is_unstable(result: Result) -> bool:
    return bool(result.timing and not result.timing.dropped and stability.warnings(result.timing))


def _is_hot_among_cold(result: Result, results: Sequence[Result]) -> bool:
    return bool(result.timing) and results[0].cold and not result.cold


def _layer_totals(cases: Sequence[Sequence[Result]], layers: Layers, noun: str) -> str:
    """Each kernel's time for all of a layer's tensors, if it has timed them all."""
    times: dict[tuple[str, int, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for results, (label, layer) in itertools.product(cases, layers.items()):
        case, dense = results[0].case, fastest(results, "dense")
        seconds = {result.kernel: result.seconds for result in results if result.kind != "dense"}
        seconds["fastest dense"] = dense.seconds if dense else math.inf
        for kernel, each in seconds.items():
            times[label, case.threads, case.batch][kernel] += [each] * len(
                layer.get((case.shape, case.format), ())
            )
    count = max(sum(map(len, layer.values())) for layer in layers.values())
    rows = [
        (kernel, label, str(threads), str(batch), figure(sum(parts) * 1e3))
        for (label, threads, batch), kernels in times.items()
        for kernel, parts in kernels.items()
        if len(parts) == count and math.isfinite(sum(parts))
    ]
    return table((f"all {count} {noun}", "format", "threads", "batch", "ms"), rows) if rows else ""
