import contextlib
import functools
import importlib.util
import os
import sys

import gguf
import numpy as np
import pytest
import torch

from qbench._torch import private
from qbench.peers import dense, ggml, ggml_api, ik_llama, onednn, onnx_runtime, torch_int4
from qbench.peers.interface import Unavailable, Weights

needs_ggml = pytest.mark.skipif(not ggml.available(), reason="needs llama-cpp-python")
needs_ik = pytest.mark.skipif(not os.environ.get("IK_GGML_LIB"), reason="needs IK_GGML_LIB")
needs_onnx = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])), reason="needs onnx and onnxruntime"
)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")


def gaussian(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def encode(name, shape=(64, 256)):
    kind = gguf.GGMLQuantizationType[name.upper()]
    raw = gguf.quantize(gaussian(*shape), kind)
    return Weights(raw, name, shape), gguf.dequantize(raw, kind)


def assert_every_copy_multiplies(layout, floats, batch):
    x = gaussian(batch, floats.shape[1])
    exact, call = x.astype(np.float64) @ floats.T, layout.bind(x)
    for _ in range(call.copies):
        call.run()
        assert np.square(call.output() - exact).sum() < 3e-4 * np.square(exact).sum()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.mark.parametrize(
    ("peer", "name"),
    [
        *(pytest.param(ggml, name, marks=needs_ggml) for name in ("q4_0", "q5_1", "q8_0")),
        *(pytest.param(ik_llama, name, marks=needs_ik) for name in ("q4_0", "q5_1")),
        *(pytest.param(onnx_runtime, name, marks=needs_onnx) for name in ("q4_0", "q8_0")),
        *((torch_int4, name) for name in ("q4_0", "q4_1")),
    ],
)
def test_a_peer_multiplies_by_the_same_bytes(peer, name, stack):
    weights, floats = encode(name)
    layouts = peer.load(weights, 2, lambda _: 3, stack)
    assert layouts
    for layout in layouts:
        for batch in (1, 33):
            assert_every_copy_multiplies(layout, floats, batch)


def q8_0(floats):
    raw = gguf.quantize(floats.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    return Weights(raw, "q8_0", floats.shape), gguf.dequantize(raw, gguf.GGMLQuantizationType.Q8_0)


def error_of(call, x, floats):
    call.run()
    exact = x.astype(np.float64) @ floats.T
    assert (call.output().shape, call.output().dtype) == (exact.shape, np.float32)
    return np.square(call.output() - exact).sum() / np.square(exact).sum()


@needs_onednn
@pytest.mark.parametrize("shape", [(64, 256), (33, 544), (1, 32)])
@pytest.mark.parametrize("batch", [1, 33])
def test_every_copy_of_onednn_multiplies_by_rows_of_any_size(shape, batch, stack):
    sizes = np.arange(1, shape[0] + 1)[:, None] % 5  # some rows are all zeros
    (weights, floats), x = q8_0(gaussian(*shape) * sizes), gaussian(batch, shape[1])
    layouts = onednn.load(weights, 2, lambda _: 3, stack)
    assert [(each.name, each.nbytes) for each in layouts] == [
        (name, floats.size + 4 * len(floats)) for name in ("matmul", "conv")
    ]
    for call in (layout.bind(x) for layout in layouts):
        assert call.copies == 3
        assert max(error_of(call, x, floats) for _ in range(3)) < 1e-3


@needs_onednn
@pytest.mark.parametrize("batch", [1, 8, 130])
def test_onednn_never_saturates_and_quantizes_in_every_call(batch, stack):
    weights, floats = q8_0(np.sign(gaussian(64, 1)) * np.ones(256))
    for layout in onednn.load(weights, 2, lambda _: 1, stack):
        x = np.zeros((batch, 256), np.float32)
        call = layout.bind(x)
        call.run()
        assert not call.output().any()
        for value in (3, -500):
            x[:] = value
            assert error_of(call, x, floats) < 1e-10


@needs_onednn
def test_onednn_uses_the_eighth_bit_where_it_may(stack, monkeypatch):
    # No two weights that are added as a pair are both nonzero, so no CPU saturates.
    (weights, floats), x = q8_0(np.sign(gaussian(64, 256)) * (np.arange(256) % 2)), gaussian(33, 256)
    for layout in onednn.load(weights, 2, lambda _: 1, stack):
        for top in (127, 255):
            monkeypatch.setattr(onednn, "_top_code", lambda _, top=top: top)
            assert error_of(layout.bind(x), x, floats) == pytest.approx((np.ptp(x) / top) ** 2 / 12, rel=0.2)


@pytest.mark.parametrize(("pair_limit", "top"), [(2**15 - 1, 127), (2**31 - 1, 255)])
def test_onednn_finds_out_whether_sums_saturate(pair_limit, top):
    class Simulated(private.OnednnMatmul):
        def __init__(self, codes, *_):
            self.codes = codes.long()

        def __call__(self, x, scale, zero_point):
            pairs = (x.long()[:, None] * self.codes).unflatten(-1, (-1, 2)).sum(-1).clamp_max(pair_limit)
            return scale * (pairs.sum(-1) - zero_point * self.codes.sum(-1))

    assert onednn._top_code(Simulated) == top


def test_a_torch_without_onednn_is_named(stack, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    with pytest.raises(Unavailable, match="torch has no oneDNN"):
        onednn.load(encode("q8_0")[0], 1, lambda _: 1, stack)


def test_dense_baselines_multiply():
    floats, names = gaussian(48, 96), ["numpy float32", "torch float32", "torch bfloat16"]
    layouts = dense.load(floats, lambda _: 2, names)
    assert [layouts[name].nbytes for name in names] == [floats.nbytes, floats.nbytes, floats.nbytes // 2]
    for layout in layouts.values():
        assert_every_copy_multiplies(layout, floats, 5)


@needs_ggml
def test_ggml_keeps_to_its_plain_layout_for_odd_rows(stack):
    weights, floats = encode("q4_0", (33, 544))
    (layout,) = ggml.load(weights, 2, lambda _: 1, stack)
    assert layout.name == "plain"
    assert_every_copy_multiplies(layout, floats, 9)


@needs_ggml
def test_ggml_encodes_and_decodes_as_the_gguf_package_does():
    weights, floats = encode("q5_0")
    np.testing.assert_array_equal(ggml.quantize(gaussian(*weights.shape), "Q5_0"), weights.raw)
    np.testing.assert_array_equal(ggml.dequantize(weights.raw, "q5_0"), floats)


@needs_ggml
@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ggml.quantize(gaussian(2, 48), "q4_0"),
        lambda: ggml.quantize(gaussian(2, 64), "q4_0", np.ones(3)),
        lambda: ggml.quantize(gaussian(2, 64), "q9"),
        lambda: ggml.dequantize(np.zeros((2, 19), np.uint8), "q4_0"),
    ],
)
def test_mistakes_never_reach_ggml(mistake):
    with pytest.raises(ValueError, match=r"must|unknown"):
        mistake()


@pytest.mark.parametrize("peer", [torch_int4, onednn, pytest.param(onnx_runtime, marks=needs_onnx)])
def test_a_missing_format_is_named(peer, stack):
    with pytest.raises(Unavailable, match="has no q5_0"):
        peer.load(encode("q5_0")[0], 1, lambda _: 1, stack)


def test_a_missing_package_is_named(stack, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(Unavailable, match="not installed"):
        onnx_runtime.load(encode("q4_0")[0], 1, lambda _: 1, stack)


def test_ik_llama_survives_a_bad_library(stack, tmp_path, monkeypatch):
    monkeypatch.delenv("IK_GGML_LIB", raising=False)
    load = functools.partial(ik_llama.load, encode("q4_0")[0], 1, lambda _: 1, stack)
    with pytest.raises(Unavailable, match="no library named"):
        load()
    with pytest.raises(Unavailable, match="no file"):
        load(tmp_path / "libggml.so")
    (tmp_path / "libggml.so").write_text("not a library")
    with pytest.raises(Unavailable, match="cannot be used"):
        load(tmp_path / "libggml.so")


def test_ik_llama_survives_a_trial_that_dies(stack, tmp_path, monkeypatch):
    script = tmp_path / "trial.py"
    script.write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    monkeypatch.setattr(ggml_api, "__file__", str(script))
    with pytest.raises(Unavailable, match="crashes on this case"):
        ik_llama.load(encode("q4_0")[0], 1, lambda _: 1, stack, script)
