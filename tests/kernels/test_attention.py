"""The generated attention, on every instruction set, against float64."""

import ctypes
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import every_target, running
from oracle import gaussian

from qbench_kernels.attention import prefill
from qbench_kernels.attention.cache import SLACK, Attention, State
from qbench_kernels.attention.tasks import AttentionTasks
from qbench_kernels.codegen import isa, memory, parallel, tables

SHAPES = {
    "grouped": Attention(6, 2, 32, 32**-0.5),
    "window and cap": Attention(2, 2, 20, 0.3, "float32", window=70, softcap=5.0),
}
FURTHER_SHAPES = {
    "one head for seven": Attention(7, 1, 64, 0.125),
    "wide, with a short window": Attention(4, 2, 256, 0.0625, window=3),
    "a size of two floats": Attention(2, 1, 6, 1.0),
}


def attend(target, shape, q, keys, values, is_seen=None, sinks=None, threads=2):
    """q is (sequences, length, heads, size). The others have the cached positions, and then the new ones."""
    (sequences, length, *_), total = q.shape, keys.shape[1]
    past, capacity = total - length, total + SLACK
    # The layer before this one, and what lies past the last position, must not reach the result.
    cache = np.full((2, 2, sequences, shape.kv_heads, capacity, shape.size), np.nan, shape.dtype)
    cache[1, :, :, :, :past] = np.stack([keys, values])[:, :, :past].swapaxes(2, 3)
    state = State(cache.ctypes.data, sequences, capacity, past)
    if is_seen is not None:
        mask = np.zeros((sequences, capacity), np.float32)
        mask[:, :total][~is_seen] = -np.inf
        state.mask = mask.ctypes.data
    guarded = np.full(q.size + 128, -7, np.float32)
    new = [np.ascontiguousarray(each[:, past:]) for each in (keys, values)]
    with running(target, threads) as count:
        tasks = AttentionTasks(target, shape, shape.position_bytes, sequences * length, length, count)
        spare = memory.zeros(tasks.partials_bytes + 1)
        given = (q, *new, sinks, spare, guarded[64:])
        queries, k, v, sink, partials, y = tables.absolute(
            *(0 if a is None else a.ctypes.data for a in given)
        )
        (at,) = tables.absolute(ctypes.addressof(state))
        phases = [[tasks.append(at, k, v)], [tasks.attend(at, queries, sink, partials, y)]]
        phases += [[tasks.combine(sink, partials, y)]] if tasks.partials_bytes else []
        table = tables.Table(phases, count)
        arena = memory.zeros(count * table.scratch_bytes)
        parallel.driver(target)(struct.pack("Q8xQ", table.address, arena.ctypes.data))
    assert (guarded[:64] == -7).all() and (guarded[-64:] == -7).all()
    assert np.isnan(cache[0]).all() and np.isnan(cache[1, :, :, :, total:]).all()
    stored = np.stack([keys, values]).astype(shape.dtype).swapaxes(2, 3)
    assert np.array_equal(cache[1, :, :, :, :total], stored, equal_nan=True)
    return guarded[64:-64].reshape(q.shape)


def exact(shape, q, keys, values, is_seen=None, sinks=None):
    """The result, and how far float32 scores may move it."""
    q = q.astype(np.float64)
    k, v = (each.astype(shape.dtype).astype(np.float64).repeat(shape.group, 2) for each in (keys, values))
    scores = np.einsum("sqhd,skhd->shqk", q, k) * shape.scale
    if shape.softcap:
        scores = np.tanh(scores / shape.softcap) * shape.softcap
    age = np.arange(k.shape[1])[-q.shape[1] :, None] - np.arange(k.shape[1])
    sees = (
        (age >= 0) & (age < (shape.window or np.inf)) & (True if is_seen is None else is_seen[:, None, None])
    )
    scores = np.where(sees, scores, -np.inf)
    sink = -1e300 if sinks is None else sinks.astype(np.float64)[:, None, None]
    peak = np.maximum(scores.max(-1, keepdims=True), sink)
    weights = np.exp(scores - peak)
    weights /= weights.sum(-1, keepdims=True) + np.exp(sink - peak)
    largest = np.einsum("sqhd,skhd->shqk", np.abs(q), np.abs(k)).max() * shape.scale
    bound = (1e-5 + 4e-7 * largest) * np.einsum("shqk,skhd->sqhd", weights, np.abs(v))
    return np.einsum("shqk,skhd->sqhd", weights, v), bound + 1e-30


def check(target, shape, kernel, data):
    fewest = -(-prefill.block_queries(target) // shape.group)
    length = data.draw(st.integers(1, fewest - 1) if kernel == "decode" else st.integers(fewest, 70))
    sequences, past = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([0, 1, 15, 63, 64, 150]))
    seed = data.draw(st.integers(0, 2**16))
    q = gaussian(sequences, length, shape.heads, shape.size, seed=seed) * data.draw(st.sampled_from([1, 30]))
    keys, values = gaussian(2, sequences, past + length, shape.kv_heads, shape.size, seed=seed + 1)
    random = np.random.default_rng(seed)
    padded = np.arange(past + length) >= random.integers(past + length, size=(sequences, 1))
    is_seen = data.draw(st.sampled_from([None, padded, random.random(padded.shape) < 0.5]))
    sinks = 3 * gaussian(shape.heads, seed=seed) if data.draw(st.booleans()) else None
    found = attend(target, shape, q, keys, values, is_seen, sinks, data.draw(st.sampled_from([1, 2, 5])))
    wanted, bound = exact(shape, q, keys, values, is_seen, sinks)
    assert (np.abs(found - wanted) <= bound).all()


@every_target
@pytest.mark.parametrize("kernel", ["decode", "prefill"])
@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=12)
@given(data=st.data())
def test_attention_matches_float64(target, shape, kernel, data):
    check(target, SHAPES[shape], kernel, data)


@pytest.mark.parametrize("kernel", ["decode", "prefill"])
@pytest.mark.parametrize("shape", FURTHER_SHAPES)
@given(data=st.data())
def test_further_shapes(shape, kernel, data):
    check(isa.current(), FURTHER_SHAPES[shape], kernel, data)


@every_target
def test_the_cache_rounds_as_numpy_does(target):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)[::31]
    ties = halves + np.spacing(halves.astype(np.float16)).astype(np.float32) / 2
    near = [np.nextafter(ties, np.float32(towards)) for towards in (0, np.inf)]
    edges = np.float32([65519.9, 65520, 1e30, np.inf, np.nan, 1e-40])
    keys = np.resize(np.concatenate([edges, -edges, halves, ties, -ties, *near]), (1, 82, 2, 32))
    with np.errstate(over="ignore"):
        y = attend(target, SHAPES["grouped"], gaussian(1, 82, 6, 32), keys, keys)
    assert np.isnan(y[:, :, 0]).all()  # the first key has a NaN


@pytest.mark.parametrize("length", [1, 40])
def test_a_nan_in_a_query_stays_in_its_own_row(length):
    shape, q, (keys, values) = SHAPES["grouped"], gaussian(1, length, 6, 32), gaussian(2, 1, 90, 2, 32)
    q[0, -1, 4, 7] = np.nan
    assert np.array_equal(
        np.isnan(attend(isa.current(), shape, q, keys, values)).all(-1), np.isnan(q).any(-1)
    )
