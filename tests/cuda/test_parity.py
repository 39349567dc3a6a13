"""Every format on every kernel, against the gguf package's decoders and float64."""

import dataclasses

import devices
import numpy as np
import oracle
import pytest
import torch
from devices import DEVICE, assert_product, each_path, inputs, needs_kernels, place, random_weights
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import qbench
from qbench import testing
from qbench_kernels.cuda import configs, packed, plain
from qbench_kernels.cuda.configs import Decode, Matmul, Matvec, Problem
from qbench_kernels.cuda.layout import layout_of
from qbench_kernels.formats import BY_NAME
from qbench_kernels.formats.sample import random_planes
from qbench_kernels.planes import Levels, ScaleType, Scheme

each_format = pytest.mark.parametrize("name", BY_NAME)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
seeds = st.integers(0, 2**16)
# The interpreter needs a tenth of a second for a program, and a GPU a compilation for each example.
few = settings(max_examples=2, phases=[Phase.explicit, Phase.generate])


def columns(name, least):
    return least + -least % BY_NAME[name].block_size


def multiply(x, w, config, bias=None, skip=0, capability=None):
    """By the rows of `w` from `skip` on, with one kernel. Returns its result, and the splits that it had."""
    from qbench_kernels.cuda import fused

    matrix, gpu = place(w, "fused")._storage.matrix.view(slice(skip, len(w))), devices.gpu()
    gpu = dataclasses.replace(gpu, capability=capability or gpu.capability)
    problem = Problem(gpu, matrix.rows, w.shape[1], len(x), x.dtype is torch.float32)
    y = x.new_full((len(x), matrix.rows), torch.nan)
    fused.multiply(x, matrix, bias, y, problem, config)
    assert_product(y, x, w[skip:], bias)
    testing.assert_matmul_close(y, x, w[skip:], bias=bias)
    return config.split(problem)[0] if isinstance(config, Matmul) else 1


@each_format
@settings(max_examples=4)
@given(rows=st.integers(1, 23), cols=st.integers(1, 700), tokens=st.integers(1, 9), seed=seeds)
def test_plain_torch(name, rows, cols, tokens, seed):
    w = random_weights(name, rows, columns(name, cols), seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "_CHUNK_WEIGHTS", 4096)
        moved = place(w, "plain")
        assert moved.to_bytes() == w.to_bytes()
        assert np.array_equal(moved.dequantize().cpu(), oracle.weights_of(w))
        for dtype in DTYPES:
            x, bias = (
                inputs(tokens, w.shape[1], dtype=dtype, seed=seed),
                inputs(rows, dtype=dtype) if seed % 2 else None,
            )
            assert_product(qbench.qmatmul(x, moved, bias), x, w, bias)


@each_format
def test_plain_torch_passes_the_check_that_users_kernels_get(name):
    def kernel(w):
        oracle.assert_decodes_as_gguf(w)
        moved = place(w, "plain")
        return lambda x: qbench.qmatmul(torch.from_numpy(x.copy()).to(DEVICE), moved)

    testing.check_kernel(kernel, name, examples=6)


@needs_kernels
@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
@settings(max_examples=6, phases=[Phase.generate])
@given(data=st.data())
def test_fused_kernels_on_unusual_scales_and_activations(name, data):
    w = data.draw(testing.qtensors(name).filter(lambda w: w.shape[1] <= 512))[:3]
    x = torch.from_numpy(data.draw(testing.activations(w))[:2].copy()).to(DEVICE)
    testing.assert_matmul_close(qbench.qmatmul(x, place(w, "fused")), x, w)


@needs_kernels
@each_format
@few
@given(rows=st.integers(1, 3), cols=st.integers(1, 1024), seed=seeds)
def test_matvec(name, rows, cols, seed):
    """A panel whose first row is someone else's, and spare threads."""
    w = random_weights(name, 1 + rows, columns(name, cols), seed)
    for dtype in DTYPES if devices.ON_GPU else [DTYPES[cols > 1]]:  # its arithmetic is the same for all
        multiply(inputs(1, w.shape[1], dtype=dtype, seed=seed), w, Matvec(1), skip=1)


@needs_kernels
@each_format
@few
@given(rows=st.integers(21, 30), tokens=st.integers(5, 8), seed=seeds)
def test_matmul(name, rows, tokens, seed):
    """A partial tile. In the interpreter, the simplest example is left to bfloat16."""
    for dtype in (
        DTYPES if devices.ON_GPU else DTYPES[2:] if (rows, tokens, seed) == (21, 5, 0) else DTYPES[:2]
    ):
        is_split = dtype is torch.float16
        w = random_weights(name, 2 + rows, columns(name, 130 if is_split else 70), seed)
        x = inputs(tokens, w.shape[1], dtype=dtype, seed=seed)
        config = Matmul(1, 8, 2, 1) if dtype is torch.float32 else Matmul(4, 16, 3, 1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(configs, "_FEWEST_STEPS", 1 if is_split else 4)
            assert multiply(x, w, config, inputs(rows), skip=2) == 1 + is_split


@needs_kernels
@pytest.mark.parametrize(
    ("name", "rows", "cols", "tokens", "config", "dtype", "splits"),
    [
        ("q4_0", 6, 32 * 67, 2, Matvec(1), torch.bfloat16, 1),  # several rounds, the last one partial
        ("q4_k", 13, 32 * 128, 1, Matvec(2, 2), torch.float32, 1),  # whole rounds, and a spare panel
        ("q4_0", 131, 96, 17, Matmul(4, 16, 3, 1), torch.float16, 1),  # four tiles, three of them partial
        ("q4_1", 259, 160, 33, Matmul(8, 64, 3, 1), torch.bfloat16, 1),
        ("q5_0", 9, 32 * 35, 3, Matmul(4, 16, 3, 1), torch.float16, 2),  # the last split runs past the end
        ("q4_k", 34, 1024, 3, Matmul(1, 8, 2, 1), torch.float32, 2),
        ("q6_k", 11, 256, 5, Decode(), torch.float16, 1),
    ],
)
def test_tiles(name, rows, cols, tokens, config, dtype, splits, monkeypatch):
    monkeypatch.setattr("qbench_kernels.cuda.fused.SCRATCH_BYTES", 2048)
    x, bias = inputs(tokens, cols, dtype=dtype), inputs(rows - 1, dtype=dtype)
    assert multiply(x, random_weights(name, rows, cols), config, bias, skip=1) == splits


@needs_kernels
def test_both_orders_of_columns():
    for capability in (80, 90):
        x = inputs(3, 160, dtype=torch.float16)
        multiply(x, random_weights("q4_0", 70, 160), Matmul(4, 16, 3, 1), capability=capability)


@each_path
@each_format
def test_dequantize_is_exact_for_any_payload(name, path):
    fmt = BY_NAME[name]
    cols = 256 if fmt.scheme.scale_type is ScaleType.FP16 else 64 * fmt.scheme.block_size
    planes = fmt.to_planes(
        np.random.default_rng(0).integers(256, size=(4, fmt.row_bytes(cols)), dtype=np.uint8)
    )
    if fmt.scheme.scale_type is not ScaleType.FP16:
        planes["block_scales"].reshape(-1)[:] = np.arange(256)
    w = qbench.QTensor.from_bytes(fmt.from_planes(planes), name, (4, cols))
    with np.errstate(all="ignore"):
        expected = oracle.weights_of(w).astype(np.float32)
    finite = np.isfinite(expected)
    found = place(w, path).dequantize().cpu().numpy()
    assert np.array_equal(found[finite], expected[finite]) and not np.isfinite(found[~finite]).any()


@each_path
@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(64, Levels(7, offset=3), 16, Levels(2, table=(1, 2, 5, -9)), Levels(5, offset=7), min_sign=1),
        Scheme(16, Levels(1, table=(3, 5)), 16, min_sign=-1),
        Scheme(32, Levels(2, table=(-3, -1, 1, 3)), min_sign=1, exponent=-2),
    ],
    ids=["odd widths", "two blocks in a unit", "a step and a min"],
)
def test_schemes_that_no_format_has_yet(scheme, path):
    planes = random_planes(scheme, 4, 128, np.random.default_rng(0))
    matrix, exact = packed.Packed.build(scheme, 4, 128, lambda _: planes, DEVICE), sum(planes.terms())
    assert all(
        np.array_equal(matrix.planes(slice(0, 4))[name], array) for name, array in planes.arrays.items()
    )
    x = inputs(16, 128, dtype=torch.float16)
    y = x.new_empty((16, 4))
    if path == "plain":
        weights = plain.decode(matrix, torch.float32)
        plain.multiply(x, matrix, None, y)
    else:
        from qbench_kernels.cuda import fused

        weights = fused.decode(matrix, torch.float32)
        fused.multiply(x, matrix, None, y, Problem(devices.gpu(), 4, 128, 16, False), Matmul(4, 16, 3, 1))
    np.testing.assert_allclose(weights.cpu(), exact, atol=1e-6)
    assert oracle.nmse(devices.doubles(y), devices.doubles(x) @ exact.T) <= 1e-5


@each_format
def test_size_in_memory(name):
    fmt = BY_NAME[name]
    widened = name.startswith(("iq1", "iq2", "iq3", "tq1"))
    for cols in (256, 576, 4096, 11008):
        if cols % fmt.block_size == 0:
            ratio = layout_of(fmt.scheme, cols).panel_bytes / (4 * fmt.row_bytes(cols))
            assert 1 <= ratio <= (2 if widened else 1.1), cols
