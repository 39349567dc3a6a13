"""Bytes to Planes and back, and their values, against the gguf package and ggml."""

import importlib.util
import json
from pathlib import Path

import gguf
import numpy as np
import pytest

import qbench
from qbench.peers import ggml
from qbench_kernels.bitfields import spread, squeeze
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.repacking import Repacker
from qbench_kernels.formats import BY_NAME
from qbench_kernels.formats.sample import random_blocks

# Blocks and their values from llama-cpp-python 0.3.38's ggml. Running this file writes them.
VECTORS = Path(__file__).with_name("ggml_vectors.json")
STORED = ("q1_0", "q2_0")
WIDENED = {
    "iq1_s": 2.1875,
    "iq1_m": 3.3125,
    "iq2_xxs": 3.1875,
    "iq2_xs": 3.3125,
    "iq2_s": 3.3125,
    "iq3_xxs": 4.1875,
    "iq3_s": 4.1875,
    "tq1_0": 2.0625,
}
every_format = pytest.mark.parametrize("name", BY_NAME)


def payload(name, rows=37, cols=8192):
    """Any bytes at all, and enough of them to reach every entry of a grid."""
    return np.random.default_rng(0).integers(256, size=(rows, BY_NAME[name].row_bytes(cols)), dtype=np.uint8)


def tensor(raw, name):
    fmt = BY_NAME[name]
    return qbench.QTensor.from_bytes(raw, name, (len(raw), raw.shape[1] // fmt.block_bytes * fmt.block_size))


def assert_values(raw, name, expected):
    """Equal wherever the scales are finite, by the decoder and by the meaning of Planes."""
    finite = np.isfinite(expected)
    assert finite.mean() > 0.8
    with np.errstate(all="ignore"):
        reference = sum(BY_NAME[name].to_planes(raw).terms()).astype(np.float32)
    for found in (tensor(raw, name).dequantize(), reference):
        assert np.array_equal(found[finite], expected[finite])
        assert not np.isfinite(found[~finite]).any()


def test_geometry_is_ggufs():
    assert len(BY_NAME) == 25
    for name, fmt in BY_NAME.items():
        if name != "q2_0":
            kind = gguf.GGMLQuantizationType[name.upper()]
            assert (fmt.type_id, fmt.block_size, fmt.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("name", [name for name in BY_NAME if name not in STORED])
def test_values_equal_ggufs(name):
    raw = payload(name)
    with np.errstate(all="ignore"):
        assert_values(raw, name, gguf.dequantize(raw, gguf.GGMLQuantizationType[name.upper()]))


@pytest.mark.parametrize("name", STORED)
def test_values_equal_ggmls_stored(name):
    rows = json.loads(VECTORS.read_text())[name]
    raw, values = (
        np.array([list(bytes.fromhex(row[key])) for row in rows], np.uint8) for key in ("blocks", "float32")
    )
    assert_values(raw, name, values.view("<f4"))


@pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="ggml is not installed")
@every_format
def test_values_equal_ggmls(name):
    raw = payload(name)
    assert_values(raw, name, ggml.dequantize(raw, name))


@pytest.mark.parametrize("name", [name for name in BY_NAME if name != "tq1_0"])
def test_any_bytes_come_back(name):
    raw = payload(name)
    w = tensor(raw, name)
    w._storage.panels()
    assert w.to_bytes() == raw.tobytes()
    assert w[[30, 2]].to_bytes() == raw[[30, 2]].tobytes()
    assert tensor(raw, name)[::-3].to_bytes() == raw[::-3].tobytes()


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("name", [name for name, fmt in BY_NAME.items() if not fmt.codec])
def test_repacking_gives_the_panels_of_the_planes(name, lanes):
    fmt, raw = BY_NAME[name], payload(name, rows=42, cols=512)[::-2]
    layout = Layout(fmt.scheme, lanes)
    shape = (-(-len(raw) // lanes) + 1, 512 // fmt.scheme.block_size, layout.record_bytes)
    found, wanted = np.zeros((2, *shape), np.uint8)  # with a spare panel, which must stay zero
    Repacker(layout, fmt.fields, fmt.block_size, fmt.block_bytes).fill(raw, found[:-1])
    layout.pack(fmt.to_planes(raw), wanted[:-1])
    assert np.array_equal(found, wanted)


def test_tq1_0_comes_back_in_its_canonical_form():
    raw, kind = payload("tq1_0").reshape(-1, 54), gguf.GGMLQuantizationType.TQ1_0
    raw[:, 52:].view(np.float16)[...] = 0.5
    canonical = gguf.quantize(gguf.dequantize(raw, kind), kind)
    assert not np.array_equal(canonical, raw)
    for w in (tensor(raw, "tq1_0"), tensor(canonical, "tq1_0")):
        assert w.to_bytes() == canonical.tobytes()
        w._storage.panels()
        assert w.to_bytes() == canonical.tobytes()


@every_format
def test_no_rows(name):
    fmt, raw = BY_NAME[name], payload(name, rows=0)
    assert fmt.from_planes(fmt.to_planes(raw)).shape == raw.shape


@every_format
def test_size_in_memory(name):
    scheme = BY_NAME[name].scheme
    bits = Layout(scheme, 8).record_bytes / scheme.block_size
    padded = {"iq4_xs": 4.3125}  # its six bytes of group scales are padded to eight
    assert bits == (WIDENED | padded).get(name, qbench.FORMATS[name].bits_per_weight)


@every_format
def test_random_blocks_are_of_about_unit_size(name):
    raw = random_blocks(BY_NAME[name], 64, np.random.default_rng(0))
    assert 0.3 < tensor(raw, name).dequantize().std() < 3


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_squeeze_undoes_spread(bits):
    every_byte = np.arange(256, dtype=np.uint8)
    fields = spread(every_byte, bits).view(np.uint8).reshape(256, -1)
    assert fields[0b10110100].tolist() == {1: [0, 0, 1, 0, 1, 1, 0, 1], 2: [0, 1, 3, 2], 4: [4, 11]}[bits]
    assert np.array_equal(squeeze(spread(every_byte, bits), bits), every_byte)


if __name__ == "__main__":
    vectors = {}
    for name in STORED:
        weights = np.random.default_rng(0).standard_normal((1, 2 * BY_NAME[name].block_size), np.float32)
        raw = np.vstack([ggml.quantize(weights, name, None), payload(name, 1, weights.shape[1])])
        rows = zip(raw, ggml.dequantize(raw, name), strict=True)
        vectors[name] = [{"blocks": row.tobytes().hex(), "float32": y.tobytes().hex()} for row, y in rows]
    VECTORS.write_text(json.dumps(vectors, indent=1) + "\n")
