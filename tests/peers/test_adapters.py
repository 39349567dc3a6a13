import contextlib
import functools
import importlib.util
import os
import sys

import gguf
import numpy as np
import pytest

from qbench.peers import dense, ggml, ggml_api, ik_llama, onnx_runtime, torch_int4
from qbench.peers.interface import Unavailable, Weights

needs_ggml = pytest.mark.skipif(not ggml.available(), reason="needs llama-cpp-python")
needs_ik = pytest.mark.skipif(not os.environ.get("IK_GGML_LIB"), reason="needs IK_GGML_LIB")
needs_onnx = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])), reason="needs onnx and onnxruntime"
)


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


@pytest.mark.parametrize("peer", [torch_int4, pytest.param(onnx_runtime, marks=needs_onnx)])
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
