import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qbench.suites import quantized_convolution
from qbench.suites.quantized_convolution import QuantizedConvolution
from qbench_kernels.cpu.softmax import softmax


@given(st.integers(1, 40), st.sampled_from([1, 7, 33, 1500, 40_000]), st.sampled_from([1e-3, 1, 30, 1e30]))
def test_softmax_matches_float64(rows, cols, scale):
    x = np.random.default_rng(rows).standard_normal((rows, cols), np.float32) * scale
    exact = torch.softmax(torch.from_numpy(x).double(), -1).numpy()
    np.testing.assert_allclose(softmax(x), exact, rtol=1e-5, atol=1e-37)


def test_softmax_treats_special_values_as_torch_does():
    specials = [np.nan, -np.nan, np.inf, -np.inf, 3e38, -3e38, -0.0]
    x = np.tile(np.linspace(-9, -1, 37, dtype=np.float32), (len(specials) + 1, 1))
    x[:-1, 5], x[-1] = specials, -np.inf
    np.testing.assert_allclose(softmax(x), torch.softmax(torch.from_numpy(x), -1), rtol=1e-5)


def test_softmax_takes_any_strides_and_no_rows():
    x = np.random.default_rng(0).standard_normal((3, 5, 8), np.float32).T[::2]
    np.testing.assert_allclose(softmax(x), torch.softmax(torch.from_numpy(x), -1), rtol=1e-5)
    assert softmax(x[:0]).shape == (0, 5, 3)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "stride", "padding"),
    [
        ((2, 32, 50), (8, 32, 3), 1, 0),
        ((1, 5, 41), (8, 5, 4), 3, 2),
        ((3, 32, 9, 21), (8, 32, 3, 3), 1, 0),
        ((2, 3, 11, 18), (8, 3, 2, 5), 2, 1),
        ((2, 7, 6, 7), (8, 7, 1, 1), 4, 3),
        ((1, 4, 3, 3), (8, 4, 3, 3), 1, 0),
    ],
)
def test_convolution_matches_float64(monkeypatch, x_shape, weight_shape, stride, padding):
    monkeypatch.setattr(quantized_convolution, "_CHUNK_BYTES", 30_000)
    random = np.random.default_rng(0)
    weights = random.standard_normal(weight_shape, np.float32)
    x = random.choice(np.float32([-1, 0, 1]), x_shape)  # which int8 holds exactly
    ours = QuantizedConvolution(weights, "q4_0", stride=stride, padding=padding)
    assert np.abs(ours.dequantize() - weights).max() < 0.5
    convolve = torch.conv1d if x.ndim == 3 else torch.conv2d
    exact = convolve(
        *(torch.from_numpy(each).double() for each in (x, ours.dequantize())), None, stride, padding
    )
    found = ours(x)
    assert found.flags.c_contiguous
    np.testing.assert_allclose(found, exact, atol=1e-4)
