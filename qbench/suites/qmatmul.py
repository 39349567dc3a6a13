"""The qmatmul suite: our kernels, their peers and dense matmul, checked and then timed in turns."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

import qbench
from qbench import bench
from qbench._measure import machine, timing
from qbench.bench import roofline, stability
from qbench.bench.definition import OwnTiming
from qbench.bench.record import Entry
from qbench.bench.runner import Settings
from qbench.bench.suggest import unknown
from qbench.peers import ggml, ik_llama, onnx_runtime, torch_int4
from qbench.peers.interface import Call, CopyCount, Layout, Unavailable, Weights
from qbench.suites import workload
from qbench.suites.models import Shape
from qbench.suites.qmatmul_plan import CONTRACT, Case, Kind, Plan, Result
from qbench_kernels import host

Progress = Callable[[str], object]

_OTHERS_NMSE = 1e-3  # they promise no contract: this admits bfloat16's rounding, and no real fault
_STALL_SECONDS = 0.25
_HOPELESS_FACTOR = 4  # for a rough estimate
_SLOWER_DENSE_FACTOR = 1.5
_SLOWER_LAYOUT_FACTOR = 1.2
_MIN_ROUNDS = 9  # what `compare` asks for


@dataclass
class _Kernel:
    name: str
    kind: Kind
    layouts: list[Layout]
    bound: float = _OTHERS_NMSE
    absence: str = ""  # why there are no layouts


def run(plan: Plan, progress: Progress = lambda _: None) -> Iterator[list[Result]]:
    """Each case's results as soon as they are known: one for each kernel, in its better layout."""
    yield from (_run_on_cpu if plan.device == "cpu" else _run_on_gpu)(plan, progress)


@bench.benchmark(
    bench.product(shape=(4096, 11008), format="q4_0", batch=[1, 8, 128], device="cpu"),
    name="qmatmul",
    tags="long",
)
def _suite(shape: Shape, format: str, batch: int, device: str) -> OwnTiming:
    def measure(settings: Settings) -> list[Entry]:
        if settings.callers > 1 or settings.only or settings.cold or settings.memory:
            raise bench.Skip("this suite takes none of --callers, --only, --cold and --memory")
        if len(shape) != 2 or min(*shape, batch) < 1:
            raise ValueError(f"a shape is two positive sizes and a batch is one, unlike {shape} and {batch}")
        if format not in qbench.FORMATS:
            raise ValueError(unknown("format", format, qbench.FORMATS))
        threads = [settings.threads or qbench.get_num_threads()]
        plan = Plan(
            [shape],
            [format],
            [batch],
            threads,
            iterations=settings.iterations,
            seconds=settings.seconds,
            device=device,
        )
        return [result.to_entry() for results in run(plan) for result in results]

    return OwnTiming(measure)


def _run_on_gpu(plan: Plan, progress: Progress) -> Iterator[list[Result]]:
    from qbench.suites import qmatmul_cuda

    for results in qmatmul_cuda.run(plan, plan.device, progress):
        yield [replace(result, case=replace(result.case, device=plan.device)) for result in results]


def _run_on_cpu(plan: Plan, progress: Progress) -> Iterator[list[Result]]:
    for threads in plan.threads:
        with machine.thread_counts(threads, with_torch=bool(plan.dense) or "torch int4" in plan.peers):
            progress("measuring the machine's limits" if plan.roofline else "starting")
            limits = roofline.measure(seconds=0.1) if plan.roofline else None
            for shape, format_name in plan.matrices:
                progress(f"preparing {format_name} {shape[0]}x{shape[1]}")
                weights = plan.weights(format_name, shape)
                for results in _run_batches(plan, weights, threads, progress):
                    if limits and _place_on_roofline(results, limits):
                        # The machine may have been slow while its limits were taken.
                        limits = limits.raised_to(roofline.measure())
                        _place_on_roofline(results, limits)
                    yield results


def _run_batches(plan: Plan, weights: Weights, threads: int, progress: Progress) -> Iterator[list[Result]]:
    reference = workload.Reference(weights, plan.batches)
    copies = functools.partial(workload.copies, weights.shape)
    with contextlib.ExitStack() as stack:
        kernels = _load_ours(plan, weights, copies)
        kernels += [_load_peer(name, plan, weights, threads, copies, stack) for name in plan.peers]
        if plan.dense:
            from qbench.peers import dense

            floats = workload.decode(weights)
            layouts = dense.load(floats, copies, plan.dense)
            kernels += [_Kernel(name, "dense", [layout]) for name, layout in layouts.items()]
        for batch in plan.batches:
            case = Case(weights.format, weights.shape, batch, threads)
            progress(f"{'tuning and timing' if plan.tune else 'timing'} {case}")
            slow = _hopeless_dense(floats, reference.x[:batch], plan) if plan.dense else {}
            entrants = [
                _Kernel(k.name, k.kind, [], absence=slow[k.name]) if k.name in slow else k for k in kernels
            ]
            yield _run_case(plan, case, entrants, reference)


def _load_ours(plan: Plan, weights: Weights, copies: CopyCount) -> list[_Kernel]:
    count, (rows, cols) = copies(weights.raw.nbytes), weights.shape
    tensors = [qbench.QTensor.from_bytes(weights.raw, weights.format, weights.shape) for _ in range(count)]
    for tensor, precision in itertools.product(tensors, plan.precisions):
        qbench.qmatmul(np.zeros(cols, np.float32), tensor, precision=precision)  # the first call repacks
    turns, qmatmul = itertools.cycle(tensors), qbench.qmatmul

    def bind(precision: str, x: np.ndarray) -> Call:
        out = np.empty((len(x), rows), np.float32) if plan.reuse_output else None

        def multiply() -> np.ndarray:
            return qmatmul(x, next(turns), out=out, precision=precision)

        if plan.tune:
            from qbench import tune

            with tune.enabled():
                multiply()
        return Call(multiply, lambda: multiply().copy(), count)

    layouts = {
        name: Layout("", weights.raw.nbytes, functools.partial(bind, name)) for name in plan.precisions
    }
    return [_Kernel(f"qbench {name}", "ours", [layout], CONTRACT[name]) for name, layout in layouts.items()]


def _load_peer(
    name: str, plan: Plan, weights: Weights, threads: int, copies: CopyCount, stack: contextlib.ExitStack
) -> _Kernel:
    loaders: dict[str, Callable[..., list[Layout]]] = {
        "ggml": ggml.load,
        "ik_llama.cpp": functools.partial(ik_llama.load, path=plan.ik_library),
        "onnxruntime": onnx_runtime.load,
        "torch int4": torch_int4.load,
    }
    try:
        return _Kernel(name, "peer", loaders[name](weights, threads, copies, stack))
    except Unavailable as reason:
        return _Kernel(name, "peer", [], absence=str(reason))


def _hopeless_dense(floats: np.ndarray, x: np.ndarray, plan: Plan) -> dict[str, str]:
    """The dense candidates that would stall the run with no chance of being the fastest."""
    from qbench.peers import dense

    if floats.size * len(x) < 1 << 28:  # the estimate would take as long as the real thing
        return {}
    estimates = dense.estimate_seconds(floats, x, plan.dense)
    limit = max(_STALL_SECONDS, _HOPELESS_FACTOR * min(estimates.values()))
    return {name: f"not timed: about {t:.1f} s a call" for name, t in estimates.items() if t > limit}


def _run_case(plan: Plan, case: Case, kernels: list[_Kernel], reference: workload.Reference) -> list[Result]:
    attempts = [
        [_attempt(case, kernel, layout, reference) for layout in kernel.layouts] for kernel in kernels
    ]
    ready = {result.label: (result, call) for result, call in itertools.chain(*attempts) if call}
    if ready:
        noise: list[float] = []
        timings = timing.measure(
            {label: call.run for label, (_, call) in ready.items()},
            seconds=plan.seconds,
            min_rounds=_MIN_ROUNDS,
            warmup=0,  # the check has done that
            drop=_drop_rule([result for result, _ in ready.values()]),
            settle=timing.wait_for_idle_threads,
            progress=lambda *_: noise.append(stability.noise_probe(time.perf_counter)),
            **timing.fixed_counts(plan.iterations),
        )
        for label, (result, call) in ready.items():
            found = timings[label]
            samples = [seconds / call.matmuls for seconds in found.samples]
            result.timing = timing.Timing(samples, found.calls * call.matmuls, found.dropped)
            result.yardstick = noise[: len(samples)]
    return [
        min(
            (result for result, _ in layouts),
            key=lambda result: (
                bool(result.timing and result.timing.dropped) or not result.timing,
                result.seconds,
            ),
            default=Result(case, kernel.name, kernel.kind, message=kernel.absence),
        )
        for kernel, layouts in zip(kernels, attempts, strict=True)
    ]


def _attempt(
    case: Case, kernel: _Kernel, layout: Layout, reference: workload.Reference
) -> tuple[Result, Call | None]:
    """A result that lacks only its timing, and the call to time if its output is right."""
    result = Result(case, kernel.name, kernel.kind, layout.name, weight_bytes=layout.nbytes)
    try:
        call = layout.bind(reference.x[: case.batch])
        call.run()
        y = call.output()
        if (tokens := workload.checked_batch(case.shape[0], case.batch)) > case.batch:
            larger = layout.bind(reference.x[:tokens])
            larger.run()
            y = np.concatenate([y, larger.output()[case.batch :]])
    except Unavailable as reason:
        result.message = str(reason)
        return result, None
    result.nmse, result.cold = reference.nmse(y), call.copies * layout.nbytes >= machine.cold_bytes()
    if result.nmse > kernel.bound:
        result.message = f"wrong output: NMSE {result.nmse:.1e}, above {kernel.bound:.0e}"
        result.failed = True
        return result, None
    return result, call


def _drop_rule(results: list[Result]) -> timing.DropRule:
    """Only the fastest dense matmul matters, and only each peer's better layout."""
    rules = [timing.slower_than(_SLOWER_DENSE_FACTOR, among=[r.label for r in results if r.kind == "dense"])]
    for peer in {result.kernel for result in results if result.kind == "peer"}:
        layouts = [result.label for result in results if result.kernel == peer]
        rules.append(timing.slower_than(_SLOWER_LAYOUT_FACTOR, among=layouts, after=3))

    def rule(timings: Mapping[str, timing.Timing]) -> list[str]:
        return [label for each in rules for label in each(timings)]

    return rule


def _place_on_roofline(results: list[Result], limits: roofline.Roofline) -> bool:
    """Give each result its share of the limit, and say whether any is above it."""
    for result in results:
        # With a forced instruction set the probes use that one, which only our own kernels obey.
        if result.timing and (result.kind == "ours" or not os.environ.get("QBENCH_ISA")):
            result.limits = limits
            cold_bytes = result.weight_bytes if result.cold else 0
            result.share = limits.share(
                result.seconds, cold_bytes, result.case.operations, _arithmetic(result)
            )
    return any(result.share and result.share.is_fault for result in results)


def _arithmetic(result: Result) -> str | None:
    """The peak that bounds a kernel; None if it may use units that no probe measures."""
    features = host.cpu_features()
    if result.kernel in ("torch bfloat16", "torch int4"):
        return None if features & {"avx512bf16", "amx-bf16", "bf16"} else "float32"
    if "float" in result.kernel:
        return "float32"
    return None if result.kind == "peer" and features & {"amx-int8", "i8mm"} else "int8"


SUITES = {"qmatmul": (_suite,)}
