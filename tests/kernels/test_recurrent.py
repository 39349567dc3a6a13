"""The generated convolution and gated delta rule, on every instruction set, against float64."""

import ctypes
import struct

import numpy as np
import pytest
from instruction_sets import every_target, running
from oracle import gaussian

from qbench_kernels.attention.cache import State
from qbench_kernels.attention.convolution import Convolution
from qbench_kernels.attention.delta_rule import DeltaRule
from qbench_kernels.codegen import memory, parallel, tables

SEQUENCES, GUARD = 2, 64
TURNS = ((1, 2), (19, 5), (2, 1), (1, 3))  # tokens and threads


def guarded(array):
    whole = np.pad(array.ravel(), GUARD, constant_values=-7)
    return whole, whole[GUARD:-GUARD].reshape(array.shape)


def run(target, shape, state, like, inputs, threads):
    """The result, which has the shape of `like`, and the new state."""
    (around_y, y), (around_state, state) = guarded(np.full_like(like, np.nan)), guarded(state)
    header = State(state.ctypes.data)
    operands = tables.absolute(
        y.ctypes.data, ctypes.addressof(header), *(each.ctypes.data for each in inputs)
    )
    with running(target, threads) as count:
        table = tables.Table([[shape.task(target, *like.shape[:2], count, operands)]], count)
        arena = memory.zeros(count * table.scratch_bytes + 1)
        parallel.driver(target)(struct.pack("Q8xQ", table.address, arena.ctypes.data))
    assert all(
        (each[:GUARD] == -7).all() and (each[-GUARD:] == -7).all() for each in (around_y, around_state)
    )
    return y, state


@every_target
@pytest.mark.parametrize("shape", [Convolution(96, 4), Convolution(20, 3), Convolution(7, 2)], ids=str)
def test_the_convolution_matches_float64(target, shape):
    weights, state = gaussian(*shape.state_shape), gaussian(SEQUENCES, *shape.state_shape, seed=1)
    for seed, (length, threads) in enumerate(TURNS, 2):
        x = gaussian(SEQUENCES, length, shape.channels, seed=seed)
        inputs = np.concatenate([state, x.swapaxes(1, 2)], 2).astype(np.float64)
        windows = np.lib.stride_tricks.sliding_window_view(inputs, shape.taps, 2)[:, :, 1:]
        y, state = run(target, shape, state, x, (x, weights), threads)
        np.testing.assert_allclose(y, np.einsum("sctk,ck->stc", windows, weights), atol=2e-6)
        assert np.array_equal(state, windows[:, :, -1])


@every_target
@pytest.mark.parametrize(
    "shape", [DeltaRule(4, 2, 16, 64), DeltaRule(3, 1, 5, 12), DeltaRule(2, 2, 6, 3)], ids=str
)
def test_the_delta_rule_matches_float64(target, shape):
    state = gaussian(SEQUENCES, *shape.state_shape)
    exact, random = state.astype(np.float64), np.random.default_rng(0)
    for seed, (length, threads) in enumerate(TURNS, 1):
        q, k = gaussian(2, SEQUENCES, length, shape.key_heads, shape.key_size, seed=seed)
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
        v = gaussian(SEQUENCES, length, shape.heads, shape.value_size, seed=10 + seed)
        decay, beta = random.random((2, SEQUENCES, length, shape.heads), np.float32)
        y, state = run(target, shape, state, v, (q, k, v, decay, beta), threads)
        for t in range(length):
            query, key = (each[:, t].repeat(shape.heads // shape.key_heads, 1) for each in (q, k))
            exact *= decay[:, t, :, None, None]
            error = v[:, t] - np.einsum("shkv,shk->shv", exact, key)
            exact += np.einsum("shk,shv->shkv", key, error * beta[:, t, :, None])
            np.testing.assert_allclose(y[:, t], np.einsum("shkv,shk->shv", exact, query), atol=1e-5)
        np.testing.assert_allclose(state, exact, atol=2e-6)
