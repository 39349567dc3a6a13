"""The generated attention, on every instruction set: against float64, and against itself in other steps."""

import itertools
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import every_target, running
from oracle import gaussian

from qbench_kernels.attention import pages, ragged
from qbench_kernels.attention.attend import AttentionTasks
from qbench_kernels.attention.pages import KEY_BLOCK, PAGE, Attention
from qbench_kernels.attention.softmax import SEGMENT
from qbench_kernels.codegen import isa, memory, parallel, tables

SHAPES = {
    "grouped": Attention(6, 2, 32, 32**-0.5),
    "window and cap": Attention(2, 2, 20, 0.3, "float32", window=70, softcap=5.0),
}
FURTHER_SHAPES = {
    "one head for seven": Attention(7, 1, 80, 0.125, "bfloat16"),
    "one head for fifty": Attention(50, 1, 16, 0.25),
    "wide, with a short window": Attention(12, 2, 256, 0.0625, window=3),
    "a size of two floats": Attention(2, 1, 6, 1.0),
}
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def paged(shape, keys, values, count):
    """Pages of two layers, of which the second has the first `count` positions. All else is NaN."""
    total, dtype = -(-len(keys) // PAGE), DTYPES[shape.dtype]
    both = np.full((2, total * PAGE, shape.kv_heads, shape.size), np.nan, dtype)
    both[:, :count] = np.stack([keys, values])[:, :count]
    cache = np.full((total, 2, shape.kv_heads, 2, PAGE * shape.size), np.nan, dtype)
    across = both[0].reshape(total, -1, KEY_BLOCK, shape.kv_heads, shape.size).transpose(0, 3, 1, 4, 2)
    cache[:, 1, :, 0] = across.reshape(total, shape.kv_heads, -1)
    cache[:, 1, :, 1] = (
        both[1].reshape(total, PAGE, shape.kv_heads, -1).swapaxes(1, 2).reshape(total, shape.kv_heads, -1)
    )
    return list(map(np.copy, cache))


def attend(target, shape, sequences, sinks=None, threads=2):
    """Each sequence has q for its new tokens, and keys and values for all. Gives results and overflow."""
    pasts = [len(keys) - len(q) for q, keys, _ in sequences]
    caches = [paged(shape, *each[1:], past) for each, past in zip(sequences, pasts, strict=True)]
    addresses = [np.array([page.ctypes.data for page in cache]) for cache in caches]
    counts = [len(q) for q, *_ in sequences]
    step = ragged.describe(
        [(*run, 0, 0, 0, at.ctypes.data) for *run, at in zip(counts, pasts, addresses, strict=True)]
    )
    q, *new = (np.concatenate([each[n][-len(each[0]) :] for each in sequences]) for n in range(3))
    guarded, segments = np.full(q.size + 128, -7, np.float32), max(map(len, caches)) * PAGE // SEGMENT + 1
    with running(target, threads) as count:
        tasks = AttentionTasks(target, shape, len(q), len(sequences), segments, count)
        spare = np.full(tasks.partials_bytes // 4 + 1, np.nan, np.float32)
        given = (q, *new, sinks, spare, guarded[64:])
        queries, k, v, sink, partials, y = tables.absolute(
            *(0 if a is None else a.ctypes.data for a in given)
        )
        at, *layer = tables.absolute(step.buffer_info()[0], 1, shape.page_bytes)
        phases = [
            [tables.Task([pages.append_call(target, shape, [at, *layer, k, v])], len(q))],
            [tasks.attend([y, at, sink, partials, *layer, queries])],
            [tables.Task([tasks.combine([y, at, sink, partials])], len(q))],
        ]
        table = tables.Table(phases, count)
        arena = memory.zeros(count * table.scratch_bytes)
        parallel.driver(target)(struct.pack("Q8xQ", table.address, arena.ctypes.data))
    assert (guarded[:64] == -7).all() and (guarded[-64:] == -7).all()
    for cache, (_, keys, values) in zip(caches, sequences, strict=True):
        found, wanted = (np.float32(each) for each in (cache, paged(shape, keys, values, len(keys))))
        assert np.array_equal(found, wanted, equal_nan=True)
    results = np.split(guarded[64:-64].reshape(q.shape), list(itertools.accumulate(counts))[:-1])
    return results, ragged.has_overflowed(step)


def exact(shape, q, keys, values, sinks=None):
    """The result, and how far float32 scores may move it."""
    q = q.astype(np.float64)
    k, v = (
        each.astype(DTYPES[shape.dtype]).astype(np.float64).repeat(shape.group, 1) for each in (keys, values)
    )
    scores = np.einsum("qhd,khd->hqk", q, k) * shape.scale
    if shape.softcap:
        scores = np.tanh(scores / shape.softcap) * shape.softcap
    age = np.arange(len(k))[-len(q) :, None] - np.arange(len(k))
    scores = np.where((age >= 0) & (age < (shape.window or np.inf)), scores, -np.inf)
    sink = -1e300 if sinks is None else sinks.astype(np.float64)[:, None, None]
    peak = np.maximum(scores.max(-1, keepdims=True), sink)
    weights = np.exp(scores - peak)
    weights /= weights.sum(-1, keepdims=True) + np.exp(sink - peak)
    largest = np.einsum("qhd,khd->hqk", np.abs(q), np.abs(k)).max() * shape.scale
    bound = (1e-5 + 4e-7 * largest) * np.einsum("hqk,khd->qhd", weights, np.abs(v))
    return np.einsum("hqk,khd->qhd", weights, v), bound + 1e-30


def check(target, shape, data):
    """A ragged step is right, and one of its tokens has the same bits when it is decoded alone."""
    runs = st.tuples(st.sampled_from([1, 2, 5, 23, 70]), st.sampled_from([0, 1, 15, 63, 64, 500, 1030]))
    seed, loudness, sequences = data.draw(st.integers(0, 2**16)), data.draw(st.sampled_from([1, 30])), []
    for count, past in data.draw(st.lists(runs, min_size=1, max_size=2)):
        q = gaussian(count, shape.heads, shape.size, seed=seed + past) * loudness
        sequences.append((q, *gaussian(2, past + count, shape.kv_heads, shape.size, seed=seed + count)))
    sinks = 3 * gaussian(shape.heads, seed=seed) if data.draw(st.booleans()) else None
    threads = st.sampled_from([1, 2, 5])
    results, has_overflowed = attend(target, shape, sequences, sinks, data.draw(threads))
    for found, sequence in zip(results, sequences, strict=True):
        wanted, bound = exact(shape, *sequence, sinks)
        assert (np.abs(found - wanted) <= bound).all() and not has_overflowed
    q, keys, values = sequences[-1]
    stop = len(keys) - len(q) + 1 + (token := data.draw(st.integers(0, len(q) - 1)))
    (alone,), _ = attend(
        target, shape, [(q[token, None], keys[:stop], values[:stop])], sinks, data.draw(threads)
    )
    assert alone[0].tobytes() == results[-1][token].tobytes()


@every_target
@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=12)
@given(data=st.data())
def test_attention_matches_float64(target, shape, data):
    check(target, SHAPES[shape], data)


@pytest.mark.parametrize("shape", FURTHER_SHAPES)
@given(data=st.data())
def test_further_shapes(shape, data):
    check(isa.current(), FURTHER_SHAPES[shape], data)


def test_threads_share_the_long_cache_of_one_token():
    def splits(tokens, segments):
        return AttentionTasks(isa.current(), SHAPES["grouped"], tokens, 1, segments, 5).splits

    assert (splits(1, 16), splits(1, 2), splits(1, 1), splits(100, 16)) == (5, 2, 1, 1)


@every_target
def test_the_cache_rounds_as_numpy_does(target):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)[::31]
    ties = halves + np.spacing(halves.astype(np.float16)).astype(np.float32) / 2
    near = [np.nextafter(ties, np.float32(towards)) for towards in (0, np.inf)]
    edges = np.float32([65519.9, 65520, 1e30, np.inf, np.nan, 1e-40])
    keys = np.resize(np.concatenate([edges, -edges, halves, ties, -ties, *near]), (82, 2, 32))
    with np.errstate(over="ignore"):
        (y,), _ = attend(target, SHAPES["grouped"], [(gaussian(82, 6, 32), keys, keys)])
    assert np.isnan(y[:, 0]).all()  # the first key has a NaN


@pytest.mark.parametrize("which", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize(("number", "overflows"), [(65519.9, False), (-65520, True), (np.inf, True)])
def test_an_overflow_is_noted(which, number, overflows):
    new = gaussian(2, 9, 2, 32)
    new[which, 4, 1, 30], new[:, 5, 1, 30] = number, np.nan
    with np.errstate(over="ignore"):
        assert attend(isa.current(), SHAPES["grouped"], [(gaussian(9, 6, 32), *new)])[1] == overflows


@pytest.mark.parametrize("length", [1, 40])
def test_a_nan_in_a_query_stays_in_its_own_row(length):
    q = gaussian(length, 6, 32)
    q[-1, 4, 7] = np.nan
    (y,), _ = attend(isa.current(), SHAPES["grouped"], [(q, *gaussian(2, 90, 2, 32))])
    assert np.array_equal(np.isnan(y).all(-1), np.isnan(q).any(-1))
