"""The conv1d, conv2d, matmul and softmax suites. Every call allocates its result."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from qbench import bench
from qbench._measure import machine
from qbench.suites.qmatmul_spec import CONTRACT
from qbench.suites.workload import MIN_CHECKED_OUTPUTS, check_format

Sizes = tuple[int, ...]
Cases = dict[str, bench.Case]

# Over a handful of outputs, the error of quantized activations may be anything.
_FEW_OUTPUTS_NMSE = 1e-2


def _convolution(input: Sizes, weight: Sizes, stride: int, padding: int, format: str, device: str) -> Cases:
    import torch

    from qbench.suites.quantized_convolution import QuantizedConvolution, output_size

    check_convolution(input, weight, stride, padding, format)
    x = bench.random(input, np.float32)
    ours = QuantizedConvolution(bench.random(weight, np.float32), format, stride=stride, padding=padding)
    # torch gets the same rounded weights, so that the check sees our kernel's error alone.
    images, filters = (torch.from_numpy(each).to(device) for each in (x, ours.dequantize()))
    convolve = torch.conv1d if len(input) == 3 else torch.conv2d
    positions = input[0] * math.prod(
        output_size(size, taps, stride, padding) for size, taps in zip(input[2:], weight[2:], strict=True)
    )
    outputs = positions * weight[0]
    case = functools.partial(bench.Case, operations=2 * positions * math.prod(weight))
    moved = x.nbytes + 4 * outputs
    cases = {
        "torch float32": case(
            lambda: convolve(images, filters, None, stride, padding), nbytes=moved + 4 * math.prod(weight)
        ),
        f"qbench {format}": case(
            lambda: ours(x),
            nbytes=moved + ours.matrix.nbytes,
            tolerance=CONTRACT["int8"] if outputs >= MIN_CHECKED_OUTPUTS else _FEW_OUTPUTS_NMSE,
        ),
    }
    return _on(device, cases)


def check_convolution(input: Sizes, weight: Sizes, stride: int, padding: int, format: str) -> None:
    from qbench.suites.quantized_convolution import check_shapes

    check_shapes(input, weight, stride, padding)
    check_format(format)
    positions = input[0] * math.prod((size + 2 * padding) // stride + 1 for size in input[2:])
    gathered = (input[-1] + 2 * padding + stride) * math.prod(weight[1:-1])
    machine.check_memory(
        4 * (3 * math.prod(input) + 5 * math.prod(weight) + 4 * positions * weight[0] + gathered)
    )


def _convolution_suite(name: str, tags: str, input: Sizes, weight: Sizes) -> Any:
    default = bench.product(input=input, weight=weight, stride=1, padding=0, format="q4_0", device="cpu")
    return bench.benchmark(default, name=name, tags=tags)(_convolution)


conv1d = _convolution_suite("conv1d", "short", (1, 384, 3000), (384, 384, 3))
conv2d = _convolution_suite("conv2d", "long", (2, 320, 96, 96), (320, 320, 3, 3))


def check_matmul(M: int, K: int, N: int) -> None:
    machine.check_memory(6 * (M * K + K * N) + 16 * M * N)


@bench.benchmark(bench.product(M=1024, K=1024, N=1024, device="cpu"), tags="short")
def matmul(M: int, K: int, N: int, device: str) -> Cases:
    import torch

    check_matmul(M, K, N)
    arrays = bench.random((M, K), np.float32), bench.random((K, N), np.float32)
    singles = [torch.from_numpy(each).to(device) for each in arrays]
    halves = [each.bfloat16() for each in singles]
    elements = M * K + K * N + M * N
    case = functools.partial(bench.Case, operations=2 * M * K * N, nbytes=4 * elements)
    tolerance = None if M * N >= MIN_CHECKED_OUTPUTS else _FEW_OUTPUTS_NMSE
    cases = {
        "numpy float32": case(lambda: np.matmul(*arrays)),
        "torch float32": case(lambda: torch.mm(*singles)),
        "torch bfloat16": case(lambda: torch.mm(*halves), nbytes=2 * elements, tolerance=tolerance),
    }
    return _on(device, cases)


def check_softmax(shape: Sizes) -> None:
    machine.check_memory(4 * 5 * math.prod(shape))


@bench.benchmark(bench.product(shape=(1, 6, 200, 1500), device="cpu"), tags="short")
def softmax(shape: Sizes, device: str) -> Cases:
    import scipy.special
    import torch

    from qbench_kernels.cpu.softmax import softmax as fused

    check_softmax(shape)
    array = bench.random(shape, np.float32)
    x = torch.from_numpy(array).to(device)

    def composed() -> torch.Tensor:
        powers = (x - x.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)

    case = functools.partial(bench.Case, nbytes=2 * array.nbytes)
    cases = {
        "torch": case(lambda: torch.softmax(x, -1)),
        "torch composed": case(composed),
        "scipy": case(lambda: scipy.special.softmax(array, -1)),
        "qbench fused": case(lambda: fused(array)),
    }
    return _on(device, cases)


def _on(device: str, cases: Cases) -> dict[str, Any]:
    cpu_only = bench.Skip("runs on the CPU only")
    return {
        name: case if device == "cpu" or name.startswith("torch") else cpu_only
        for name, case in cases.items()
    }


SUITES = {each.name: (each,) for each in (conv1d, conv2d, matmul, softmax)}
