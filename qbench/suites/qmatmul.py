"""The qmatmul suite: our kernels, a user's, their peers and dense matmul, checked against float64."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import qbench
from qbench import bench
from qbench._measure import timing
from qbench._measure.comparison import Mismatch
from qbench.bench import runner
from qbench.bench.lineup import Entrant, Kept, Lineup, Variant
from qbench.bench.record import Entry
from qbench.bench.settings import Settings
from qbench.bench.suggest import unknown
from qbench.peers.interface import Call, Layout, Unavailable
from qbench.suites import qmatmul_cpu, user_kernels, workload
from qbench.suites.models import Shape
from qbench.suites.qmatmul_spec import Contender, MatmulSpec

SECONDS = 0.4  # for the average kernel on each case
_EAGER_ROUNDS, _EAGER_CALLS = 5, 20


def run(
    spec: MatmulSpec, settings: Settings, progress: Callable[[str], object] = lambda _: None
) -> Iterator[list[Entry]]:
    """Each case's entries as soon as they are known: one for each kernel, in its better layout."""
    rows = [
        {"format": name, "shape": shape, "batch": batch, "threads": threads, "device": spec.device}
        for threads, (shape, name), batch in itertools.product(spec.threads, spec.matrices, spec.batches)
    ]

    @bench.benchmark(rows)
    def qmatmul(format: str, shape: Shape, batch: int, **_: object) -> Lineup:
        return _lineup(spec, format, shape, batch)

    return runner.results(qmatmul.instances(), settings, progress)


@bench.benchmark(
    bench.product(shape=(4096, 11008), format="q4_0", batch=[1, 8, 128], device="cpu"),
    name="qmatmul",
    tags="long",
)
def _suite(shape: Shape, format: str, batch: int, device: str) -> Lineup:
    if len(shape) != 2 or min(*shape, batch) < 1:
        raise ValueError(f"a shape is two positive sizes and a batch is one, unlike {shape} and {batch}")
    if format not in qbench.FORMATS:
        raise ValueError(unknown("format", format, qbench.FORMATS))
    return _lineup(
        MatmulSpec([shape], [format], [batch], [qbench.get_num_threads()], device=device),
        format,
        shape,
        batch,
    )


def _lineup(spec: MatmulSpec, format: str, shape: Shape, batch: int) -> Lineup:
    threads = qbench.get_num_threads()
    if spec.device == "cpu":
        contenders, where = qmatmul_cpu.contenders(spec, threads), f"threads:{threads}"
    else:
        from qbench.suites import qmatmul_cuda

        contenders, where = qmatmul_cuda.contenders(spec), spec.device
    # After ours, so that the table starts as it always does.
    at = sum(each.kind == "ours" for each in contenders)
    contenders[at:at] = user_kernels.contenders(spec)
    problem = f"qmatmul/{format}/{shape[0]}x{shape[1]}/batch:{batch}"
    facts = {"format": format, "shape": shape, "batch": batch, "device": spec.device}
    entrants = {
        each.name: Entrant(
            functools.partial(_variants, spec, each, format, shape, batch),
            {"kernel": each.name, "kind": each.kind, **facts},
            f"{problem}/{re.sub('[ /]', '_', each.name)}/{where}",
        )
        for each in contenders
    }
    dense = [each.name for each in contenders if each.kind == "dense"]
    return Lineup(
        entrants, (format, shape, where), f"{problem}/{where}", dense, has_users_code=bool(spec.kernels)
    )


def _variants(
    spec: MatmulSpec, contender: Contender, format: str, shape: Shape, batch: int, kept: Kept
) -> list[Variant]:
    weights = kept("weights", lambda _: spec.weights(format, shape))
    reference = kept(("reference", *spec.batches), lambda _: workload.Reference(weights, spec.batches))
    counters = {}
    if contender.kind == "ours":
        counters["bits_per_weight"] = qbench.FORMATS[format].bits_per_weight
        counters["weight_nmse"] = workload.encoding_error(format)
    # Too few outputs would make the error noisy, so a check may need a larger batch too.
    sizes = sorted({batch, workload.checked_batch(shape[0], batch)})

    def variant(layout: Layout) -> Variant:
        calls = [layout.bind(reference.x[:size]) for size in sizes]
        call, is_on_cpu = calls[0], spec.device == "cpu"
        eager = {} if is_on_cpu else {"eager_seconds": _eager_seconds(call, spec.device)}
        own_counters = {"weight_bytes": layout.nbytes, **counters, **eager}

        def check() -> float:
            if (error := reference.nmse(_output(calls))) > contender.bound:
                raise Mismatch(f"wrong output: NMSE {error:.1e}, above {contender.bound:.0e}")
            loud_calls = [layout.bind(reference.loud_x[:size]) for size in sizes]
            own_counters["loud_nmse"] = reference.loud_nmse(_output(loud_calls))
            return error

        return Variant(
            call.run,
            operations=2 * batch * math.prod(shape),
            nbytes=layout.nbytes,
            counters=own_counters,
            layout=layout.name,
            check=check,
            repeats=call.matmuls,
            turns=0 if is_on_cpu else call.copies,
            is_cold=call.copies * layout.nbytes >= spec.cold_bytes,
            arithmetic=contender.arithmetic,
        )

    found, absences = [], []
    try:
        for layout in contender.load(weights, reference.x[:batch], kept):
            try:
                found.append(variant(layout))
            except Unavailable as reason:
                absences.append(reason)
    except Unavailable as reason:
        absences.append(reason)
    if not found:
        raise bench.Skip(str(absences[0]))
    return found


def _eager_seconds(call: Call, device: str) -> float:
    """Of calls from Python, one after another, where the trial times replays of a graph."""
    from qbench._measure import cuda_clock

    sampler = cuda_clock.sampler(call.run, device, graph=False)
    return timing.measure({"eager": sampler}, rounds=_EAGER_ROUNDS, calls=_EAGER_CALLS)["eager"].median


def _output(calls: Sequence[Call]) -> np.ndarray:
    """Of calls on ever longer prefixes of one input: each token's, from the first call that has it."""
    parts: list[np.ndarray] = []
    for call in calls:
        call.run()
        parts.append(call.output()[sum(map(len, parts)) :])
    return np.concatenate(parts)


def seconds(entry: Entry) -> float:
    return entry.timing.median if entry.timing else math.inf


def fastest(entries: Sequence[Entry], kind: str) -> Entry | None:
    timed = [entry for entry in entries if entry.timing and entry.parameters.get("kind") == kind]
    return min(timed, key=seconds, default=None)


def broken(entries: Sequence[Entry]) -> list[Entry]:
    """A peer's wrong result does not fail the run. Ours or a user's does."""
    return [each for each in entries if each.failed and each.parameters.get("kind") not in ("peer", "dense")]


SUITES = {"qmatmul": (_suite,)}
