"""check_kernel passes kernels that are right, however they sum and quantize."""

import contextlib

import numpy as np
import pytest
import torch

from qbench import FORMATS, quantize, testing
from qbench._parity import exact_activations
from qbench._parity.loud import rounded
from qbench.peers import ggml
from qbench.peers.interface import Weights

NAMES = ["q4_0", "q4_1", "q8_0", "q4_k", "mxfp4"]
ORDERS = {
    "forwards": lambda terms: terms,
    "sorted": np.sort,
    "largest first": lambda terms: np.take_along_axis(terms, np.argsort(-np.abs(terms)), axis=-1),
}


def check(kernel, precision, names=NAMES, examples=15):
    testing.check_kernel(kernel, names, precision, examples=examples)


@pytest.mark.parametrize("order", ORDERS)
def test_one_float32_accumulator_in_any_order(order):
    def kernel(w):
        weights = w.dequantize()
        return lambda x: np.float32(
            [ORDERS[order](token * weights).cumsum(axis=1)[:, -1] for token in x]
        ).reshape(len(x), len(w))

    check(kernel, "float", ["q4_1", "q6_k"])


@pytest.mark.parametrize("block", [16, 32, 96, 256, None])
@pytest.mark.parametrize("sums_before_rounding", [False, True], ids=["as ggml's CPU", "as ggml's CUDA"])
def test_any_block_with_float16_scales_and_sums(block, sums_before_rounding):
    def kernel(w):
        (rows, cols), scheme = w.shape, w._storage.format.scheme
        planes = w._storage.planes(slice(0, rows))
        weights = sum(planes.terms())
        # What the stored code zero stands for is multiplied by the sum of its group's activations.
        planes = type(planes)(scheme, planes.arrays | {"codes": np.zeros_like(planes["codes"])})
        lowest = sum(planes.terms()) * (scheme.codes.bits < 8)
        size = block or cols

        def multiply(x):
            peaks = np.maximum.reduceat(np.abs(x), np.arange(0, cols, size), axis=1)
            steps = (peaks / np.float32(127)).repeat(size, axis=1)[:, :cols]
            codes = np.rint(x / np.where(steps, steps, 1))
            y = (codes * steps.astype(np.float16)) @ (weights - lowest).T
            if lowest.any():
                summed = x if sums_before_rounding else codes * steps
                sums = summed.reshape(len(x), cols // scheme.group_size, scheme.group_size).sum(axis=2)
                y += sums.astype(np.float16) @ lowest[:, :: scheme.group_size].T
            return y.astype(np.float32)

        return multiply

    check(kernel, "int8", examples=8)


def test_loud_values_set_apart():
    check(lambda w: lambda x: np.float32(rounded(x) @ w.dequantize().T), "int8", examples=40)


@pytest.mark.parametrize("quiet", [[3, 1], [50, *[40] * 254]], ids=["beside the peak", "all moved one way"])
def test_a_loud_peak_does_not_set_the_step(quiet):
    """Plain blocks hold these exactly, and blocks without their peak do not."""
    w, x = quantize(np.ones((1, 256), np.float32), "q8_0"), np.zeros(256, np.float32)
    x[: 1 + len(quiet)] = 127, *quiet
    assert not np.array_equal(rounded(x), x)
    y = np.float32(rounded(x) @ w.dequantize().T)
    testing.assert_matmul_close(y, x, w, "int8")
    with pytest.raises(AssertionError):
        testing.assert_matmul_close(y * 1.05, x, w, "int8")


@pytest.mark.parametrize("cols", [16, 32, 272])
def test_exact_activations_are_exact_with_loud_values_set_apart(cols):
    x = exact_activations(2000, cols)
    assert np.array_equal(rounded(x), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_torch_in_any_type(dtype):
    def kernel(w):
        weights = torch.from_numpy(w.dequantize()).to(dtype).float()
        return lambda x: torch.nn.functional.linear(x.to(dtype).float(), weights).to(dtype)

    check(kernel, "float")


@pytest.mark.skipif(not ggml.available(), reason="needs llama-cpp-python")
@pytest.mark.parametrize("name", FORMATS)
def test_ggml_in_each_of_its_layouts(name):
    def kernel(w, layout):
        weights = Weights(np.frombuffer(w.to_bytes(), np.uint8).reshape(len(w), -1), w.format, w.shape)

        def multiply(x):
            if not len(x):  # our adapter makes no empty graph
                return np.zeros((0, len(w)), np.float32)
            with contextlib.ExitStack() as stack:
                call = ggml.load(weights, 1, lambda _: 1, stack)[layout].bind(np.ascontiguousarray(x))
                call.run()
                return call.output()

        return multiply

    for layout in (0, -1):
        check(lambda w, layout=layout: kernel(w, layout), "int8", name)
