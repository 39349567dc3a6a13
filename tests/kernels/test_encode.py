"""What `encode` promises for every format: GGML's bytes where it must, and no wrong number."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from qbench_kernels.codegen import threads
from qbench_kernels.encode import encode
from qbench_kernels.formats import BY_NAME
from qbench_kernels.formats.sample import random_blocks

LEGACY = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
CODEBOOKS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
TERNARY = ["tq1_0", "tq2_0", "q2_0"]
FLOAT32_MAX = np.finfo(np.float32).max
every_format = pytest.mark.parametrize("name", BY_NAME)
fp16_formats = pytest.mark.parametrize("name", [name for name in BY_NAME if not name.endswith("fp4")])
any_importance = pytest.mark.parametrize(
    "importance", [None, np.linspace(0.5, 2, 512, dtype=np.float32)], ids=["plain", "weighted"]
)


def gaussian(rows=8, cols=512):
    return np.random.default_rng(0).standard_normal((rows, cols), np.float32)


def round_trip(name, weights, importance=None):
    raw = encode(BY_NAME[name], weights, importance)
    if name in ("q1_0", "q2_0"):  # which the gguf package lacks
        return sum(BY_NAME[name].to_planes(raw).terms())
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[name.upper()]).astype(np.float64)


def nmse(decoded, weights):
    return ((decoded - weights) ** 2).sum() / (weights.astype(np.float64) ** 2).sum()


def assert_gguf_bytes(name, weights):
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(encode(BY_NAME[name], weights, None), expected)


@pytest.mark.parametrize("name", LEGACY)
def test_legacy_bytes_equal_gguf(name):
    rng = np.random.default_rng(1)
    assert_gguf_bytes(name, gaussian(301, 544) * np.logspace(-30, 4, 301, dtype=np.float32)[:, None])
    # Half-integers under a peak that makes the scale one: every weight is a code or a tie.
    for peak in (8, 15, 16, 31, 127):
        for low in (0, -2 * peak):
            ties = rng.integers(low, 2 * peak + 1, (64, 32)).astype(np.float32) / 2
            ties[:, 5], ties[:, 20] = peak, low / 2
            assert_gguf_bytes(name, np.concatenate([ties, 0 - ties]))
    assert_gguf_bytes(name, np.float32([0, 1, -1, 0.3, -7e-6]).repeat(32).reshape(-1, 32))
    assert_gguf_bytes(name, np.float32([[127, 0.49999997, -0.49999997, 0.5] * 8]))


@pytest.mark.parametrize("name", LEGACY)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(arrays(np.float32, (3, 64), elements=st.floats(-6e4, 6e4, width=16)))
def test_legacy_bytes_equal_gguf_on_any_block(name, weights):
    assert_gguf_bytes(name, weights + np.float32(0))  # NumPy's min of 0.0 and -0.0 is unspecified


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, ">f4"])
def test_any_float_type_and_strides(dtype):
    fmt, weights = BY_NAME["q4_k"], gaussian(512, 512).astype(dtype)
    weights.flags.writeable = False
    for view in (weights[:5], weights.T[:5], weights[9::-2, ::2], np.broadcast_to(weights[0], (3, 512))):
        expected = encode(fmt, np.ascontiguousarray(view, np.float32), None)
        np.testing.assert_array_equal(encode(fmt, view, None), expected)


@every_format
def test_no_rows(name):
    raw = encode(BY_NAME[name], gaussian(0), None)
    assert (raw.shape, raw.dtype) == ((0, BY_NAME[name].row_bytes(512)), np.uint8)


@every_format
def test_bytes_depend_on_the_row_alone(name, monkeypatch):
    fmt, weights, importance = BY_NAME[name], gaussian(23, 768), gaussian(1, 768)[0] ** 2
    whole = encode(fmt, weights, importance)
    np.testing.assert_array_equal(weights, gaussian(23, 768))
    np.testing.assert_array_equal(encode(fmt, weights[7:8], importance), whole[7:8])
    monkeypatch.setattr(threads, "_CHUNK_WEIGHTS", 3 * 768)
    monkeypatch.setattr(threads, "_count", 3)
    np.testing.assert_array_equal(encode(fmt, weights, importance), whole)


@every_format
@any_importance
def test_zero_and_tiny_blocks(name, importance):
    assert not round_trip(name, np.zeros((2, 512), np.float32), importance).any()
    for size in (1e-44, 1e-38, 1e-30, 1e-20, 1e-12, 1e-9, 1e-8, 1e-7, 1e-6):
        weights = gaussian() * np.float32(size)
        decoded = round_trip(name, weights, importance)
        # GGML's bytes keep a min whose scale has underflowed, and rounding to the least fp16 can double it.
        searches = name not in LEGACY or importance is not None
        assert np.abs(decoded - weights).max() <= (2 if searches else 3) * np.abs(weights).max(), size
        if searches:  # as good as zeros, or nearly
            assert nmse(decoded, weights) < 1.1, size


@pytest.mark.parametrize("name", [name for name in BY_NAME if name not in (*CODEBOOKS, "q1_0")])
@any_importance
def test_constant_and_lone_weights(name, importance):
    # IQ4 has no code for zero.
    bound = {"mxfp4": 0.15, "nvfp4": 0.04, "iq4_nl": 0.01, "iq4_xs": 0.01}.get(name, 0.004)
    for value in (0.37, -0.37, 900.0):
        lone = np.eye(512, dtype=np.float32)[::37] * np.float32(value)
        for weights in (np.full((1, 512), value, np.float32), lone):
            assert np.abs(round_trip(name, weights, importance) - weights).max() <= bound * abs(value)


@pytest.mark.parametrize("name", [*CODEBOOKS, "q1_0"])
@any_importance
def test_constant_and_lone_weights_where_no_code_is_near_zero(name, importance):
    for value in (0.37, -0.37, 900.0):
        constant = np.full((1, 512), value, np.float32)
        assert np.abs(round_trip(name, constant, importance) - constant).max() <= 0.001 * abs(value)
        lone = np.eye(512, dtype=np.float32)[::37] * np.float32(value)
        decoded = round_trip(name, lone, importance)
        assert nmse(decoded, lone) < 1.05  # as good as zeros, or nearly
        assert (decoded[lone != 0] / value > 0).all()


@pytest.mark.parametrize("name", [*CODEBOOKS, *TERNARY, "q1_0", "nvfp4"])
@any_importance
def test_weights_on_the_grid_come_back_exactly(name, importance):
    fmt = BY_NAME[name]
    drawn = random_blocks(fmt, 8 * 512 // fmt.block_size, np.random.default_rng(0)).reshape(8, -1)
    if name == "tq2_0":
        drawn = gguf.quantize(gaussian(), gguf.GGMLQuantizationType.TQ2_0)  # without the fourth code
    for raw in (drawn, encode(fmt, gaussian() * np.float32(0.05), None)):
        weights = sum(fmt.to_planes(raw).terms()).astype(np.float32)
        np.testing.assert_array_equal(round_trip(name, weights, importance), weights)


@pytest.mark.parametrize("name", TERNARY[:2])
@any_importance
def test_a_ternary_model_gets_ggufs_bytes(name, importance):
    weights = np.sign(gaussian()) * (np.abs(gaussian()) > np.linspace(0, 4, 8)[:, None]) * np.float32(0.0371)
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(encode(BY_NAME[name], weights, importance), expected)


def test_tq2_0_leaves_out_the_fourth_code():
    fmt = BY_NAME["tq2_0"]
    assert fmt.to_planes(encode(fmt, gaussian(), None))["codes"].max() == 2


@every_format
def test_importance_has_no_scale(name):
    fmt, weights = BY_NAME[name], gaussian()
    even = encode(fmt, weights, np.ones(512, np.float32))
    for level in (0, 1e-44, 1e-20, FLOAT32_MAX):
        np.testing.assert_array_equal(encode(fmt, weights, np.full(512, level, np.float32)), even)


@every_format
def test_unimportant_columns_stay_sensible(name):
    weights, columns = gaussian(64), np.arange(512)
    plain = round_trip(name, weights)
    loss = 6 if name in CODEBOOKS else 4  # in a codebook, one weight's fit costs its neighbours theirs
    for kept in (columns >= 96, columns % 2 == 0, columns % 64 == 3):
        for low, high in ((0, 1), (1e-30, 1e30)):
            decoded = round_trip(name, weights, np.where(kept, high, low).astype(np.float32))
            assert nmse(decoded[:, kept], weights[:, kept]) <= 1.01 * nmse(plain[:, kept], weights[:, kept])
            assert nmse(decoded, weights) < 0.01 + loss * nmse(plain, weights)


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity"), (1e300, "float32")]
)
def test_non_finite_weight_is_named(value, cause, monkeypatch):
    monkeypatch.setattr(threads, "_CHUNK_WEIGHTS", 1024)
    weights = gaussian().astype(np.float64)
    weights[5, 300] = value
    with pytest.raises(ValueError, match=f"row 5, column 300 .*{cause}"):
        encode(BY_NAME["q4_0"], weights, None)


@fp16_formats
@any_importance
def test_large_weights_are_right_or_refused(name, importance, monkeypatch):
    monkeypatch.setattr(threads, "_CHUNK_WEIGHTS", 1024)
    for value in (1e10, -1e10, 1e25, FLOAT32_MAX, -FLOAT32_MAX):
        weights = gaussian()
        weights[5, 300] = value
        with pytest.raises(ValueError, match=f"row 5, column 300 is too large for {name}'s fp16 scales"):
            encode(BY_NAME[name], weights, importance)
    weights = gaussian(2)
    usual = nmse(round_trip(name, weights, importance), weights)
    with pytest.raises(ValueError, match="too large"):
        for power in range(40):
            assert nmse(round_trip(name, weights * 2**power, importance) / 2**power, weights) < 1.05 * usual
    assert power > 14


@any_importance
def test_mxfp4_covers_all_of_float32(importance):
    for size in (1e-38, 1e-20, 1e20, FLOAT32_MAX):
        weights = np.tanh(gaussian()) * np.float32(size)
        assert nmse(round_trip("mxfp4", weights, importance), weights) < 0.04


@any_importance
def test_nvfp4_refuses_what_its_greatest_scale_does_not_reach(importance):
    weights = gaussian()
    weights[5, 300] = -6 * 448
    assert round_trip("nvfp4", weights, importance)[5, 300] == -6 * 448
    for value in (2700, -1e10, FLOAT32_MAX):
        weights[5, 300] = value
        with pytest.raises(ValueError, match="row 5, column 300 is too large for nvfp4's ue4m3 scales"):
            encode(BY_NAME["nvfp4"], weights, importance)
