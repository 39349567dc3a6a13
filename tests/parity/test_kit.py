"""The kit's own interface: what it draws, what it says, and what it refuses."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from oracle import assert_decodes_as_gguf, gaussian, random_tensor, weights_of

import qbench
from qbench import testing
from qbench._parity import exact_activations, input_converter

W, X = random_tensor("q4_0", 5, 64), gaussian(2, 3, 64)
Y = (X @ weights_of(W).T).astype(np.float32)


def dense(w):
    weights = w.dequantize()
    return lambda x: x @ weights.T


@pytest.mark.parametrize("name", qbench.FORMATS)
@settings(max_examples=6)
@given(data=st.data())
def test_drawn_weights_mean_the_same_to_the_gguf_package(name, data):
    w = data.draw(testing.qtensors([name.upper()]))
    assert w.format == name and np.isfinite(w.dequantize()).all()
    assert_decodes_as_gguf(w)


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x: not len(x),
        lambda x: len(x) > 1 and x.strides[0] % 8,
        lambda x: x.strides[0] < 0,
        lambda x: np.abs(x).max(initial=0) > 1e25,
        lambda x: 0 < np.abs(x).max(initial=0) < 1e-15,
    ],
    ids=["empty", "odd stride", "reversed", "large", "small"],
)
def test_activations_reach(wanted):
    x = find(testing.activations(W), wanted, settings=settings(max_examples=500, phases=[Phase.generate]))
    assert x.dtype == np.float32 and x.shape[1] == 64 and np.isfinite(x).all()


@pytest.mark.parametrize("count", [range(1, 5), range(8, 33), range(33, 64)], ids=str)
def test_activations_have_channels_that_are_loud_in_every_token(count):
    def wanted(x):
        sizes = np.abs(x[:, :256])
        return len(x) > 3 and (sizes > 50 * np.median(sizes, axis=1)[:, None]).all(axis=0).sum() in count

    drawn = testing.activations(random_tensor("q4_0", 1, 256)).filter(np.all)
    find(drawn, wanted, settings=settings(max_examples=500, phases=[Phase.generate]))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, Y[1, 2, 4] * 1.001])
def test_a_failure_names_the_format_the_shape_and_the_element(kind, value, monkeypatch):
    monkeypatch.setattr("qbench._parity.closeness._CHUNK_WEIGHTS", 128)
    y = Y.copy()
    testing.assert_matmul_close(kind(y), kind(X), W)
    y[1, 2, 4] = value
    with pytest.raises(AssertionError, match=r"q4_0 weights of shape \(5, 64\).* 1 of 30 .* y\[1, 2, 4\] is"):
        testing.assert_matmul_close(kind(y), kind(X), W)


def test_a_result_may_overflow_its_type_only_where_the_product_does():
    x = (X * 1e4).astype(np.float16)
    y = qbench.qmatmul(x, W, precision="float")
    assert np.isinf(y).any()
    testing.assert_matmul_close(y, x, W)
    with pytest.raises(AssertionError, match="inf"):
        testing.assert_matmul_close(np.where(np.isinf(y), -y, y), x, W)


@pytest.mark.parametrize(
    ("x", "precision", "factor"),
    [
        (gaussian(8, 4096), "int8", 1.1),
        (exact_activations(8, 4096), "int8", 1.002),
        (gaussian(8, 4096), "float", 1.002),
    ],
)
def test_the_bound_stays_useful_on_long_rows(x, precision, factor):
    w = random_tensor("q8_0", 64, 4096)
    y = qbench.qmatmul(x, w, precision=precision)
    testing.assert_matmul_close(y, x, w, precision)
    with pytest.raises(AssertionError):
        testing.assert_matmul_close(y * factor, x, w, precision)


def test_an_outlier_may_round_the_rest_of_a_token_to_zero():
    w, x = qbench.quantize(np.ones((1, 4096), np.float32), "q8_0"), np.full(4096, 0.4, np.float32)
    x[0] = 127
    testing.assert_matmul_close(np.float32([127]), x, w, "int8")


def test_the_counterexample_fails_again_and_keeps_the_kernels_exception():
    def kernel(w):
        return lambda x: dense(w)(x) if len(x) != 3 else 1 / 0

    with pytest.raises(AssertionError, match=r"\(3, 32\).*ZeroDivisionError") as caught:
        testing.check_kernel(kernel, "q4_0")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    failure = pickle.loads(pickle.dumps(caught.value))
    with pytest.raises(ZeroDivisionError):
        kernel(failure.w)(failure.x)


def test_a_kernel_that_is_wrong_only_once_fails():
    calls = iter(range(10**6))
    with pytest.raises(AssertionError, match="does not fail every time"):
        testing.check_kernel(lambda w: lambda x: dense(w)(x) + (next(calls) == 3), "q4_0")


def test_every_format_is_tried_by_default():
    seen = set()
    testing.check_kernel(lambda w: seen.add(w.format) or dense(w), examples=1)
    assert seen == set(qbench.FORMATS)


def test_the_users_own_exception_is_raised_for_either_kind_of_kernel():
    weights = torch.zeros(3, 32)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        input_converter(lambda x: torch.nn.functional.linear(x, weights), W)
    with pytest.raises(ValueError, match="reshape"):
        input_converter(lambda x: x.astype("f4").reshape(7), W)
    assert torch.is_tensor(input_converter(lambda x: x.float(), W)(X[::-1]))


@pytest.mark.parametrize(
    ("result", "cause"), [(None, "NoneType"), (Y.astype(int), "int64"), (Y[0], r"shape \(3, 5\), not")]
)
def test_a_result_of_the_wrong_kind(result, cause):
    with pytest.raises(AssertionError, match=cause):
        testing.assert_matmul_close(result, X, W)


MISTAKES = {
    "did you mean q4_k": lambda: testing.qtensors("q4k"),
    "formats is empty": lambda: testing.check_kernel(dense, []),
    "precision": lambda: testing.check_kernel(dense, precision="half"),
    "examples": lambda: testing.check_kernel(dense, examples=0),
    "a kernel is a function": lambda: testing.check_kernel("mine.py:kernel"),
    "draw one": lambda: testing.activations(testing.qtensors()),
    "must be a matrix": lambda: testing.activations(W[0]),
    "x has an infinity": lambda: testing.assert_matmul_close(Y, X * np.inf, W),
    "scale that is not finite": lambda: testing.assert_matmul_close(
        Y, X, qbench.QTensor.from_bytes(b"\x7c" * W.nbytes, "q4_0", W.shape)
    ),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_names_its_cause(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        MISTAKES[cause]()


def test_without_hypothesis_the_error_names_the_extra_and_numpy_kernels_need_no_torch():
    script = """
import sys, pytest, qbench
sys.modules["hypothesis"] = None
import qbench._parity
pytest.raises(ImportError, lambda: qbench.testing).match("'testing' extra")
del sys.modules["hypothesis"]
qbench.testing.check_kernel(lambda w: lambda x: x @ w.dequantize().T, "q8_0", examples=3)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def wrong_in_large_tiles(w):
    def multiply(x):
        y = x @ w.dequantize().T
        if min(y.shape) > 128:
            y[-1, -1] += 1e3 * np.abs(y).max()
        return y

    return multiply


def stale(w):
    results = {}
    return lambda x: results.setdefault(x.shape, x @ w.dequantize().T) if len(x) > 1 else x @ w.dequantize().T


@pytest.mark.parametrize("kernel", [wrong_in_large_tiles, stale])
def test_large_shapes_and_second_calls_are_always_tried(kernel):
    with pytest.raises(AssertionError, match="an earlier call"):
        testing.check_kernel(kernel, "q8_0", examples=60)
