import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_product, assert_qmatmul, gaussian, nmse, random_tensor, weights_of

import qbench
from qbench import testing
from qbench.suites.workload import COMMON_FORMATS

PRECISIONS = ("int8", "float")


@pytest.fixture(scope="module")
def w():
    return random_tensor("q4_0", 33, 544)


@pytest.mark.parametrize("name", COMMON_FORMATS)
def test_encoded_weights_meet_the_contract(name):
    w, x = qbench.quantize(gaussian(256, 1024, seed=0), name), gaussian(24, 1024)
    exact = x.astype(np.float64) @ weights_of(w).T
    assert nmse(assert_qmatmul(x, w), exact) <= 1e-4
    assert nmse(assert_qmatmul(x, w, "float"), exact) <= 1e-10


def read_only(x):
    x.flags.writeable = False
    return x


def unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    moved[...] = x
    return moved


ARRANGEMENTS = {
    "one-dimensional": lambda: gaussian(544),
    "three-dimensional": lambda: gaussian(2, 1, 544),
    "transposed": lambda: gaussian(544, 3).T,
    "strided columns": lambda: gaussian(3, 1088)[:, ::2],
    "strided rows": lambda: gaussian(6, 600)[::2, :544],
    "strided batches": lambda: gaussian(3, 2, 544).transpose(1, 0, 2),
    "reversed": lambda: gaussian(3, 544)[::-1, ::-1],
    "reversed rows": lambda: gaussian(3, 544)[::-1],
    "broadcast": lambda: np.broadcast_to(gaussian(544), (3, 544)),
    "read-only": lambda: read_only(gaussian(3, 544)),
    "unaligned": lambda: unaligned(gaussian(3, 544)),
    "big-endian": lambda: gaussian(3, 544).astype(">f4"),
    "no rows": lambda: gaussian(0, 544),
    "no inner rows": lambda: gaussian(2, 0, 544),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_any_arrangement_of_x(w, arrangement, precision):
    assert_qmatmul(ARRANGEMENTS[arrangement](), w, precision)


@given(testing.qtensors(["q4_0", "q4_k"]), st.data(), st.booleans(), st.sampled_from(PRECISIONS))
def test_torch_equals_numpy_at_any_shape_stride_and_magnitude(w, data, is_nested, precision):
    x = data.draw(testing.activations(w))
    x = x[:, None] if is_nested else x
    expected = assert_qmatmul(x, w, precision)
    tensor = torch.from_numpy(x if min(x.strides) >= 0 else x.copy())
    assert np.array_equal(qbench.qmatmul(tensor, w, precision=precision).numpy(), expected)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_it_passes_the_check_that_users_kernels_get(precision):
    def kernel(w):
        return lambda x: qbench.qmatmul(x, w, precision=precision)

    testing.check_kernel(kernel, ["q4_0", "q8_0", "q4_k"], precision, examples=30)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_result_has_the_dtype_of_x(w, dtype):
    x = gaussian(3, 544).astype(dtype)
    expected = assert_qmatmul(x.astype(np.float32), w).astype(dtype)
    y = qbench.qmatmul(x, w)
    assert y.dtype == dtype and np.array_equal(y, expected)
    tensor = torch.from_numpy(x.astype(np.float64)).to(getattr(torch, np.dtype(dtype).name))
    y = qbench.qmatmul(tensor, w)
    assert y.dtype == tensor.dtype and np.array_equal(y.double().numpy(), expected.astype(np.float64))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("strided", [False, True])
def test_bias_and_out(w, kind, strided):
    x, bias, memory = gaussian(3, 544), gaussian(66)[::2], np.full((5, 33 * (1 + strided)), 7, "f4")
    out = kind(memory[1:4, :: 1 + strided])
    assert qbench.qmatmul(kind(x), w, kind(bias), out=out) is out
    assert_product(np.asarray(out), x, w, bias=bias)
    assert (memory == 7).sum() == memory.size - 3 * 33


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_a_row_that_is_not_finite_spoils_only_itself(name, value, precision):
    w, x = random_tensor(name, 20, 512), gaussian(3, 512)
    clean = qbench.qmatmul(x, w, precision=precision)
    x[1, 300] = value
    y = qbench.qmatmul(x, w, precision=precision)
    assert not np.isfinite(y[1]).any()
    assert np.array_equal(y[[0, 2]], clean[[0, 2]])


def test_a_weight_without_rows():
    w = qbench.quantize(np.zeros((0, 32), np.float32), "q4_0")
    assert qbench.qmatmul(gaussian(2, 32), w).shape == (2, 0)
    assert w.to_bytes() == b"" and w.dequantize().shape == (0, 32)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_call_copies_neither_x_nor_the_weights(kind):
    w, x = random_tensor("q4_0", 8, 8192), kind(gaussian(64, 8192))
    qbench.qmatmul(x, w)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        qbench.qmatmul(x, w)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak + sum(max(0, event.cpu_memory_usage) for event in profile.events()) < w.nbytes


@pytest.mark.parametrize("precision", PRECISIONS)
def test_gradients_reach_x_and_the_bias(w, precision):
    x, bias = (torch.from_numpy(a).requires_grad_() for a in (gaussian(2, 3, 544), gaussian(33)))
    upstream = torch.from_numpy(gaussian(2, 3, 33, seed=2))
    found = torch.autograd.grad(qbench.qmatmul(x, w, bias, precision=precision), (x, bias), upstream)
    dense = torch.nn.functional.linear(x, torch.from_numpy(weights_of(w)).float(), bias)
    for ours, exact in zip(found, torch.autograd.grad(dense, (x, bias), upstream), strict=True):
        assert nmse(ours, exact.double().numpy()) < 1e-10


def test_second_and_forward_derivatives(w):
    dense, x, direction = torch.from_numpy(weights_of(w)).float(), *map(torch.from_numpy, gaussian(2, 544))

    def ours(x):
        return qbench.qmatmul(x, w, precision="float")

    _, curvature = torch.autograd.functional.hvp(lambda x: ours(x).square().sum(), x, direction)
    assert nmse(curvature, (2 * dense.T @ dense @ direction).double().numpy()) < 1e-10
    with torch.autograd.forward_ad.dual_level():
        dual = ours(torch.autograd.forward_ad.make_dual(x, direction))
        tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
    assert nmse(tangent, (dense @ direction).double().numpy()) < 1e-10


def test_a_gradient_is_never_dropped_in_silence(w):
    x = torch.zeros(544, requires_grad=True)
    with pytest.raises(ValueError, match="gradient"):
        qbench.qmatmul(x, w, out=torch.zeros(33))
    with pytest.raises(TypeError, match="gradient"):
        qbench.qmatmul(gaussian(544), w, torch.zeros(33, requires_grad=True))


X = gaussian(2, 544)
MISTAKES = {
    r"\(\.\.\., 544\).*\(2, 512\)": lambda w: qbench.qmatmul(gaussian(2, 512), w),
    r"\(\.\.\., 544\).*not \(\)": lambda w: qbench.qmatmul(np.zeros((), "f4"), w),
    "x must be a NumPy array": lambda w: qbench.qmatmul([0.0] * 544, w),
    "not int32": lambda w: qbench.qmatmul(np.zeros(544, np.int32), w),
    "not torch.int64": lambda w: qbench.qmatmul(torch.zeros(544, dtype=torch.int64), w),
    "meta": lambda w: qbench.qmatmul(torch.zeros(544, device="meta"), w),
    "sparse": lambda w: qbench.qmatmul(torch.zeros(2, 544).to_sparse(), w),
    "masked": lambda w: qbench.qmatmul(np.ma.array(X), w),
    "w must be a QTensor": lambda w: qbench.qmatmul(X, w.dequantize()),
    "w must be a matrix": lambda w: qbench.qmatmul(X, w[0]),
    "precision": lambda w: qbench.qmatmul(X, w, precision="fp16"),
    r"bias must have the shape \(33,\)": lambda w: qbench.qmatmul(X, w, gaussian(32)),
    r"out must have the shape \(2, 33\)": lambda w: qbench.qmatmul(X, w, out=gaussian(2, 32)),
    "out must have x's dtype": lambda w: qbench.qmatmul(X, w, out=np.zeros((2, 33))),
    "same kind": lambda w: qbench.qmatmul(X, w, out=torch.zeros(2, 33)),
    "read-only": lambda w: qbench.qmatmul(X, w, out=read_only(gaussian(2, 33))),
    "out overlaps x": lambda w: qbench.qmatmul(X, w, out=X[:, :33]),
    "overlap each other": lambda w: qbench.qmatmul(torch.zeros(2, 544), w, out=torch.zeros(33).expand(2, 33)),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_names_its_cause(w, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        MISTAKES[cause](w)


@pytest.mark.parametrize("precision", ["int8", "float"])
def test_a_batch_that_takes_several_token_blocks(precision, monkeypatch):
    monkeypatch.setattr("qbench._backends.cpu.multiply._TOKEN_BLOCK_ELEMENTS", 3000)
    assert_qmatmul(gaussian(23, 544), random_tensor("q4_0", 33, 544), precision)


@pytest.mark.parametrize("precision", ["int8", "float"])
@pytest.mark.parametrize("tokens", [3, 11, 40])
def test_long_rows_whose_columns_the_threads_share(precision, tokens, monkeypatch):
    monkeypatch.setattr("qbench_kernels.codegen.threads._count", 3)
    assert_qmatmul(gaussian(tokens, 67 * 256), random_tensor("q4_k", 12, 67 * 256), precision)
