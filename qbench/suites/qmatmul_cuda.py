"""The qmatmul suite on a GPU: our kernels, torch's int4 kernel and dense float16, checked and then timed."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

import qbench
from qbench import tune
from qbench._backends.cuda import CudaStorage
from qbench._measure import cuda_clock, timing
from qbench._torch.private import int4_functions
from qbench.peers import blocks
from qbench.peers.interface import Unavailable, Weights
from qbench.suites import workload
from qbench.suites.qmatmul_plan import Case, Kind, Plan, Result

OURS, INT4, DENSE = "qbench cuda", "torch int4 cuda", "torch float16 cuda"

_OUR_NMSE = 1e-5
_OTHERS_NMSE = 1e-3  # they promise no contract: this admits bfloat16's rounding, and no real fault
_MOST_COPIES = 256
_MIN_ROUNDS = 7

Multiply = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class _Kernel:
    name: str
    kind: Kind
    copies: list[Multiply]  # one for each copy of the weights
    nbytes: int = 0
    dtype: torch.dtype = torch.float16
    absence: str = ""  # why there are no copies


def run(
    plan: Plan, device: str, progress: Callable[[str], object] = lambda _: None
) -> Iterator[list[Result]]:
    """Each case's results as soon as they are known."""
    for shape, format_name in plan.matrices:
        progress(f"preparing {format_name} {shape[0]}x{shape[1]}")
        try:
            yield from _run_batches(plan, plan.weights(format_name, shape), device, progress)
        except torch.OutOfMemoryError:
            raise ValueError(
                f"{shape[0]}x{shape[1]} at batch {max(plan.batches)} won't fit in the memory of {device} "
                f"with its baselines"
            ) from None


def _run_batches(
    plan: Plan, weights: Weights, device: str, progress: Callable[[str], object]
) -> Iterator[list[Result]]:
    reference = workload.Reference(weights, plan.batches)
    w = qbench.QTensor.from_bytes(weights.raw, weights.format, weights.shape).to(device)
    storage = cast(CudaStorage, w._storage)  # this suite measures that backend, and copies its matrices
    where = storage.matrix.data.device
    kernels = [_ours(storage, where), _int4(weights, where), _dense(storage, where)]
    for batch in plan.batches:
        case = Case(weights.format, weights.shape, batch, 1)
        progress(f"{'tuning and timing' if plan.tune else 'timing'} {case}")
        if plan.tune:
            with tune.enabled():
                qbench.qmatmul(torch.zeros((batch, w.shape[1]), dtype=torch.float16, device=where), w)
        yield _run_case(plan, case, kernels, reference, where)


def _copy_count(nbytes: int, device: torch.device) -> int:
    return min(_MOST_COPIES, math.ceil(cuda_clock.cold_bytes(device) / nbytes))


def _ours(storage: CudaStorage, device: torch.device) -> _Kernel:
    def copy() -> Multiply:
        matrix = dataclasses.replace(storage.matrix, data=storage.matrix.data.clone())
        twin = CudaStorage(storage.format, matrix, storage.gpu)
        return functools.partial(qbench.qmatmul, w=qbench.QTensor._wrap(twin, (twin.rows, twin.cols)))

    nbytes = storage.matrix.data.nbytes
    return _Kernel(OURS, "ours", [copy() for _ in range(_copy_count(nbytes, device))], nbytes)


def _dense(storage: CudaStorage, device: torch.device) -> _Kernel:
    floats = storage.dequantize(slice(0, storage.rows), torch.float16)
    copies = [floats, *(floats.clone() for _ in range(_copy_count(floats.nbytes, device) - 1))]
    linear = torch.nn.functional.linear
    return _Kernel(DENSE, "dense", [functools.partial(linear, weight=copy) for copy in copies], floats.nbytes)


def _int4(weights: Weights, device: torch.device) -> _Kernel:
    try:
        packed, factors = _pack_int4(weights, device)
    except Unavailable as reason:
        return _Kernel(INT4, "peer", [], absence=str(reason))

    multiply = int4_functions("cuda")[1]

    def copy() -> Multiply:
        own = packed.clone(), blocks.BLOCK, factors.clone()
        return lambda x: multiply(x, *own)

    nbytes = packed.nbytes + factors.nbytes
    return _Kernel(INT4, "peer", [copy() for _ in range(_copy_count(nbytes, device))], nbytes, torch.bfloat16)


def _pack_int4(weights: Weights, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Its weight is scale * (code - 8) + zero, and of two codes in a byte it wants the first on top."""
    rows, cols = weights.shape
    if weights.format not in ("q4_0", "q4_1"):
        raise Unavailable(f"has no {weights.format}")
    if rows % 8:
        raise Unavailable("needs a multiple of 8 rows")
    codes, scales, minimums = blocks.split(weights)
    zeros = np.zeros_like(scales) if minimums is None else minimums + 8 * scales
    factors = torch.from_numpy(np.stack([scales.T, zeros.T], -1)).to(device, torch.bfloat16).contiguous()
    pairs = torch.from_numpy((codes[..., ::2] << 4 | codes[..., 1::2]).reshape(rows, cols // 2))
    inner_tiles = math.gcd(cols // 16, 8)
    try:
        pack, multiply = int4_functions("cuda")
        packed = pack(pairs.to(device), inner_tiles)
        multiply(factors.new_zeros((1, cols)), packed, blocks.BLOCK, factors)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError) as error:
        raise Unavailable(f"refuses this case: {str(error).splitlines()[0]}") from error
    return packed, factors


def _run_case(
    plan: Plan, case: Case, kernels: list[_Kernel], reference: workload.Reference, device: torch.device
) -> list[Result]:
    results = [Result(case, k.name, k.kind, weight_bytes=k.nbytes, message=k.absence) for k in kernels]
    samplers = {}
    for kernel, result in zip(kernels, results, strict=True):
        if kernel.copies and _passes(kernel, result, reference, device):
            x = torch.from_numpy(reference.x[: case.batch]).to(device, kernel.dtype)
            call = functools.partial(_take_turn, itertools.cycle(kernel.copies), x)
            samplers[kernel.name] = cuda_clock.sampler(call, device, turns=len(kernel.copies))
            result.cold = len(kernel.copies) * kernel.nbytes >= cuda_clock.cold_bytes(device)
    if samplers:
        counts = timing.fixed_counts(plan.iterations)
        timings = timing.measure(samplers, seconds=plan.seconds, min_rounds=_MIN_ROUNDS, **counts)
        for result in results:
            result.timing = timings.get(result.kernel)
    return results


def _take_turn(turns: Iterator[Multiply], x: torch.Tensor) -> torch.Tensor:
    return next(turns)(x)


def _passes(kernel: _Kernel, result: Result, reference: workload.Reference, device: torch.device) -> bool:
    """Check the output at the batch that is timed, and at a larger one if that gives too few numbers."""

    def product(tokens: int) -> np.ndarray:
        x = torch.from_numpy(reference.x[:tokens]).to(device, kernel.dtype)
        return kernel.copies[0](x).float().cpu().numpy()

    batch = result.case.batch
    y = product(batch)
    if (tokens := workload.checked_batch(result.case.shape[0], batch)) > batch:
        y = np.concatenate([y, product(tokens)[batch:]])
    result.nmse, bound = reference.nmse(y), _OUR_NMSE if kernel.kind == "ours" else _OTHERS_NMSE
    if result.nmse > bound:
        result.message, result.failed = f"wrong output: NMSE {result.nmse:.1e}, above {bound:.0e}", True
    return not result.failed
