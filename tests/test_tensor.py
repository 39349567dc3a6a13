import copy
import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from oracle import assert_qmatmul, decode, gaussian, random_payload, random_tensor

import qbench
from qbench import QTensor


@pytest.mark.parametrize("name", qbench.FORMATS)
def test_bytes_and_values_survive_the_first_matmul(name):
    raw = random_payload(name, 37, 512)
    w = QTensor.from_bytes(raw, name.upper(), (37, 512))
    for _ in range(2):
        assert (w.shape, w.format, w.device, w.nbytes) == ((37, 512), name, "cpu", raw.size)
        assert w.to_bytes() == raw.tobytes()
        assert np.array_equal(w.dequantize(), decode(raw, name).astype(np.float32))
        w._storage.panels()


def test_only_the_panels_remain_after_the_first_matmul():
    w = random_tensor("q4_k", 64, 512)
    raw = weakref.ref(w._storage._held.base)
    assert_qmatmul(gaussian(512), w)
    gc.collect()
    assert raw() is None
    assert w._storage.panels().data.nbytes == w.nbytes


def test_from_bytes_copies():
    raw = random_payload("q8_0", 2, 32)
    w, before = QTensor.from_bytes(raw, "q8_0", (2, 32)), raw.tobytes()
    raw[...] = 0
    assert w.to_bytes() == before


INDICES = [
    1,
    -1,
    (1, 2),
    np.s_[:],
    np.s_[...],
    np.s_[1:],
    np.s_[::-1],
    np.s_[2:2],
    np.s_[1, 4:],
    np.s_[0, 16:],
    np.s_[0, 3:11],
    np.s_[:, ::3],
    np.s_[:, :, :],
    np.s_[..., 3, :],
    np.s_[None, 0],
    [2, 0, 2],
    [],
    np.array([[0, 1], [2, 2]]),
    np.array([True, False, True]),
    (np.array([0, 2]), np.array([19, 3])),
    torch.tensor([2, 1]),
]


@pytest.mark.parametrize("repacked", [False, True])
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_leading_dimensions_index_as_in_numpy(index, repacked):
    raw = random_payload("q4_0", 60, 64)
    w = QTensor.from_bytes(raw, "q4_0", (3, 20, 64))
    if repacked:
        w._storage.panels()
    expected = decode(raw, "q4_0").reshape(w.shape)[np.asarray(index) if torch.is_tensor(index) else index]
    assert w[index].shape == expected.shape
    assert np.array_equal(w[index].dequantize(), expected)
    if expected.ndim == 2 and expected.size:
        assert_qmatmul(gaussian(64), w[index])


@pytest.mark.parametrize(
    "index", [3, [0, 9], np.s_[0, 0, 0], np.s_[..., :32], 0.5, "a", [[0], [0, 1]]], ids=str
)
def test_a_bad_index_is_refused(index):
    with pytest.raises(ValueError, match="index"):
        qbench.quantize(gaussian(3, 2, 64), "q4_0")[index]


def test_iteration_gives_the_rows():
    w = random_tensor("q4_0", 3, 32)
    assert np.array_equal([row.dequantize() for row in w], w.dequantize())


def test_pickles_hold_gguf_bytes():
    w = random_tensor("q4_k", 9, 256)
    w._storage.panels()
    stored = pickle.dumps(w)
    assert w.to_bytes() in stored
    for twin in (pickle.loads(stored), copy.deepcopy(w), w.to("cpu"), w.to(torch.device("cpu"))):
        assert (twin.shape, twin.format, twin.to_bytes()) == (w.shape, w.format, w.to_bytes())


def test_a_pickle_from_a_newer_version_is_refused():
    state = random_tensor("q4_0", 1, 32).__getstate__() | {"version": 99}
    with pytest.raises(ValueError, match="newer qbench"):
        object.__new__(QTensor).__setstate__(state)


def test_quantize_takes_any_float_array():
    weights = gaussian(2, 3, 64).astype(ml_dtypes.bfloat16).astype(np.float32)
    expected = qbench.quantize(weights, "q4_0")
    tensor = torch.from_numpy(weights)
    twins = (weights.astype("f8"), np.asfortranarray(weights), tensor.bfloat16(), torch.nn.Parameter(tensor))
    assert expected.shape == (2, 3, 64)
    assert {qbench.quantize(twin, "q4_0").to_bytes() for twin in twins} == {expected.to_bytes()}


def test_formats_describe_themselves():
    info = qbench.FORMATS["Q4_K"]
    assert (info.name, info.block_size, info.block_bytes, info.bits_per_weight) == ("q4_k", 256, 144, 4.5)
    assert "q9_9" not in qbench.FORMATS


def spoiled(value):
    weights = gaussian(4, 32)
    weights[2, 5] = value
    return weights


MISTAKES = {
    "544 columns.*256.*fits": lambda: qbench.quantize(gaussian(2, 544), "q4_k"),
    "no format fits": lambda: qbench.quantize(gaussian(2, 40), "q4_0"),
    "unknown format 'q4k'.*q4_k": lambda: qbench.quantize(gaussian(2, 256), "q4k"),
    "row 2, column 5 is NaN": lambda: qbench.quantize(spoiled(np.nan), "q4_0"),
    "row 2, column 5 is infinity": lambda: qbench.quantize(spoiled(np.inf), "q4_0"),
    "row 2, column 5 is too large.*fp16": lambda: qbench.quantize(spoiled(1e9), "q4_0"),
    "rows, cols": lambda: qbench.quantize(gaussian(32), "q4_0"),
    "not int64": lambda: qbench.quantize(np.ones((1, 32), np.int64), "q4_0"),
    "one value for each column": lambda: qbench.quantize(gaussian(2, 32), "q4_0", importance=np.ones(2)),
    "not negative": lambda: qbench.quantize(gaussian(2, 32), "q4_0", importance=-np.ones(32)),
    "take 36 bytes, not 35": lambda: QTensor.from_bytes(bytes(35), "q4_0", (2, 32)),
    "not an array of float32": lambda: QTensor.from_bytes(gaussian(9), "q4_0", (2, 32)),
    "negative": lambda: QTensor.from_bytes(b"", "q4_0", (-1, 32)),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_names_its_cause(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        MISTAKES[cause]()
