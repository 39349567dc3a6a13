"""An encoder's attention, on every instruction set: against float64, and against itself among others."""

import dataclasses
import struct

import numpy as np
import pytest
from instruction_sets import every_target, running
from oracle import gaussian

from qbench_kernels.attention import ragged
from qbench_kernels.attention.both_ways import BothWays
from qbench_kernels.codegen import memory, parallel, tables
from qbench_kernels.cpu.trust import trusted_isa

LENGTHS = [1, 150, 7, 16, 17, 48, 49, 65]


def attend(target, shape, lengths, q, k, v, threads):
    step, guarded = ragged.describe([(n, 0, 0, 0) for n in lengths]), np.full(q.size + 128, -7, np.float32)
    addresses = (guarded[64:].ctypes.data, step.buffer_info()[0], *(each.ctypes.data for each in (q, k, v)))
    with running(target, threads) as count:
        table = tables.Table([[shape.task(target, len(q), tables.absolute(*addresses))]], count)
        arena = memory.zeros(count * table.scratch_bytes)
        parallel.driver(target)(struct.pack("Q8xQ", table.address, arena.ctypes.data))
    assert (guarded[:64] == -7).all() and (guarded[-64:] == -7).all()
    return guarded[64:-64].reshape(q.shape)


def exact(shape, q, k, v):
    k, v = (np.repeat(np.float64(each), shape.heads // shape.kv_heads, 1) for each in (k, v))
    distance = np.abs(np.subtract.outer(range(len(q)), range(len(q))))
    scores = np.einsum("qhd,khd->hqk", q, k) * shape.scale
    scores = np.where(distance <= (shape.reach or np.inf), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def check(target, shape):
    q = 4 * gaussian(sum(LENGTHS), shape.heads, shape.size, seed=1)
    k, v = gaussian(2, sum(LENGTHS), shape.kv_heads, shape.size, seed=2)
    k[0], v[0] = np.nan, np.nan  # which must stay in the first text
    found = attend(target, shape, LENGTHS, q, k, v, 3)
    assert np.isnan(found[0]).all()
    is_rounded = shape.rounds and target.multiplies_pairs and shape.size % 4 == 0
    for rows in np.split(np.arange(len(q)), np.cumsum(LENGTHS)[:-1])[1:]:
        error = np.abs(found[rows] - exact(shape, q[rows], k[rows], v[rows])).max()
        assert 1e-4 < error < 8e-3 if is_rounded else error < 3e-5
        assert np.array_equal(found[rows], attend(target, shape, [len(rows)], q[rows], k[rows], v[rows], 1))


@every_target
def test_grouped_heads_with_a_window(target):
    check(target, BothWays(4, 2, 16, 0.25, reach=20, rounds=True))


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("shape", [BothWays(3, 3, 32, 32**-0.5), BothWays(2, 1, 26, 0.2, reach=1)], ids=str)
def test_other_heads(shape, rounds):
    check(trusted_isa(), dataclasses.replace(shape, rounds=rounds))


@pytest.mark.parametrize("size", [0.0, 1e-35, 1.0, 1e15])
def test_rounded_sums_hold_numbers_that_are_all_at_their_peak(size):
    shape, q = BothWays(3, 3, 32, 32**-0.5, rounds=True), np.full((130, 3, 32), size, np.float32)
    k = q.copy()
    k[128:] *= 0.5
    v = -k
    found = attend(trusted_isa(), shape, [130], q, k, v, 1)
    np.testing.assert_allclose(found, exact(shape, np.float64(q), k, v), rtol=1e-3, atol=1e-33)
