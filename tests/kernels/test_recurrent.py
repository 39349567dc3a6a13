"""The generated convolution and gated delta rule, on every instruction set, against float64."""

import struct

import numpy as np
import pytest
from instruction_sets import every_target, running
from oracle import gaussian

from qbench_kernels.attention import ragged
from qbench_kernels.attention.convolution import Convolution
from qbench_kernels.attention.delta_rule import DeltaRule
from qbench_kernels.codegen import memory, parallel, tables

GUARD = 64
TURNS = (((1, 1), 2), ((19, 3), 5), ((1, 2), 1), ((1, 1), 3))  # the tokens of two sequences, and threads


def run(target, shape, states, counts, like, inputs, threads):
    """The result, which has the shape of `like`, and each sequence's new state."""
    y = np.pad(np.full(like.size, np.nan, np.float32), GUARD, constant_values=-7)
    old = np.pad([shape.to_stored(each).ravel() for each in states], ((0, 0), (GUARD, GUARD)))
    before, new = old.copy(), [memory.zeros(each.nbytes).view(np.float32) for each in old]  # aligned
    for each in new:
        each.fill(-7)
    step = ragged.describe([(n, 0, old[s].ctypes.data, new[s].ctypes.data) for s, n in enumerate(counts)])
    operands = tables.absolute(
        y[GUARD:].ctypes.data, step.buffer_info()[0], 4 * GUARD, *(each.ctypes.data for each in inputs)
    )
    with running(target, threads) as count:
        table = tables.Table([[shape.task(target, len(counts), sum(counts), count, operands)]], count)
        parallel.driver(target)(struct.pack("Q16x", table.address))
    assert all((each[:GUARD] == -7).all() and (each[-GUARD:] == -7).all() for each in (y, *new))
    assert np.array_equal(old, before)
    states = np.empty_like(states)
    for state, stored in zip(states, new, strict=True):
        shape.to_stored(state).flat = stored[GUARD:-GUARD]
    return y[GUARD:-GUARD].reshape(like.shape), states


@every_target
@pytest.mark.parametrize("shape", [Convolution(96, 4), Convolution(20, 3), Convolution(7, 2)], ids=str)
def test_the_convolution_matches_float64(target, shape):
    weights, states = gaussian(*shape.state_shape), gaussian(2, *shape.state_shape, seed=1)
    for seed, (counts, threads) in enumerate(TURNS, 2):
        x = gaussian(sum(counts), shape.channels, seed=seed)
        inputs = [
            np.hstack([s, own.T], dtype=float) for s, own in zip(states, np.split(x, counts[:1]), strict=True)
        ]
        windows = [np.lib.stride_tricks.sliding_window_view(each, shape.taps, 1)[:, 1:] for each in inputs]
        y, states = run(target, shape, states, counts, x, (x, weights), threads)
        np.testing.assert_allclose(y, np.einsum("ctk,ck->tc", np.hstack(windows), weights), atol=2e-6)
        assert np.array_equal(states, [each[:, -1] for each in windows])


@every_target
@pytest.mark.parametrize(
    "shape", [DeltaRule(4, 2, 16, 64), DeltaRule(3, 1, 5, 12), DeltaRule(2, 2, 6, 3)], ids=str
)
def test_the_delta_rule_matches_float64(target, shape):
    states = gaussian(2, *shape.state_shape)
    exact, random = states.astype(np.float64), np.random.default_rng(0)
    for seed, (counts, threads) in enumerate(TURNS, 1):
        q, k = gaussian(2, sum(counts), shape.key_heads, shape.key_size, seed=seed)
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
        v = gaussian(sum(counts), shape.heads, shape.value_size, seed=10 + seed)
        decay, beta = random.random((2, sum(counts), shape.heads), np.float32)
        y, states = run(target, shape, states, counts, v, (q, k, v, decay, beta), threads)
        for t in range(sum(counts)):
            query, key = (each[t].repeat(shape.heads // shape.key_heads, 0) for each in (q, k))
            state = exact[int(t >= counts[0])]
            state *= decay[t, :, None, None]
            error = v[t] - np.einsum("hkv,hk->hv", state, key)
            state += np.einsum("hk,hv->hkv", key, error * beta[t, :, None])
            np.testing.assert_allclose(y[t], np.einsum("hkv,hk->hv", state, query), atol=1e-5)
        np.testing.assert_allclose(states, exact, atol=2e-6)
