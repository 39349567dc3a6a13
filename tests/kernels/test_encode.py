"""What `encode` promises for every format: GGML's bytes where it must, and no wrong number."""

import dataclasses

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

LEGACY = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
FLOAT32_MAX = np.finfo(np.float32).max
every_format = pytest.mark.parametrize("name", [name for name, fmt in BY_NAME.items() if fmt.encoder])
fp16_formats = pytest.mark.parametrize("name", [name for name in every_format.args[1] if name != "mxfp4"])
any_importance = pytest.mark.parametrize(
    "importance", [None, np.linspace(0.5, 2, 512, dtype=np.float32)], ids=["plain", "weighted"]
)


def gaussian(rows=8, cols=512):
    return np.random.default_rng(0).standard_normal((rows, cols), np.float32)


def round_trip(name, weights, importance=None):
    raw = encode(BY_NAME[name], weights, importance)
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


@every_format
@any_importance
def test_constant_and_lone_weights(name, importance):
    bound = {"mxfp4": 0.15, "iq4_nl": 0.01, "iq4_xs": 0.01}.get(name, 0.004)  # IQ4 has no code for zero
    for value in (0.37, -0.37, 900.0):
        lone = np.eye(512, dtype=np.float32)[::37] * np.float32(value)
        for weights in (np.full((1, 512), value, np.float32), lone):
            assert np.abs(round_trip(name, weights, importance) - weights).max() <= bound * abs(value)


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
    for kept in (columns >= 96, columns % 2 == 0, columns % 64 == 3):
        for low, high in ((0, 1), (1e-30, 1e30)):
            decoded = round_trip(name, weights, np.where(kept, high, low).astype(np.float32))
            assert nmse(decoded[:, kept], weights[:, kept]) <= 1.01 * nmse(plain[:, kept], weights[:, kept])
            assert nmse(decoded, weights) < 0.01 + 4 * nmse(plain, weights)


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


def test_format_without_encoder():
    with pytest.raises(ValueError, match="q4_0 has no encoder"):
        encode(dataclasses.replace(BY_NAME["q4_0"], encoder=None), gaussian(), None)
