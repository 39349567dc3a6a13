"""An adapter's kernel against float64, on every instruction set."""

import struct

import numpy as np
from instruction_sets import every_target, running

from qbench._families.adapters.factors import Factors, StepFactors
from qbench_kernels.codegen import memory, parallel, tables
from qbench_kernels.graph import low_rank


def changed(isa, x, own, rows, threads):
    y = np.full((len(x) + 1, rows), np.nan, np.float32)
    operands = tables.absolute(*map(memory.address, (y, x, *own)))
    task = low_rank.task(isa, own.a.dtype.name, (rows, x.shape[1], len(own.a), len(x)), threads, operands)
    with running(isa, threads) as count:
        table = tables.Table([[task]], count)
        scratch = np.empty(count * table.scratch_bytes, np.uint8)
        parallel.driver(isa)(struct.pack("Q8xQ", table.address, memory.address(scratch)))
    assert np.isnan(y[-1]).all()
    return y[:-1]


@every_target
def test_any_shape_and_the_same_bits_in_any_tile(target):
    random = np.random.default_rng(0)
    for rows, cols, rank in [(1, 7, 1), (333, 45, 6), (128, 96, 17)]:
        a, b, x = (
            random.standard_normal(each, np.float32) for each in [(rank, cols), (rows, rank), (53, cols)]
        )
        own = StepFactors.zeros(rank + 1, cols, rows, "int8", is_embedding=False)
        own.fill([Factors(a, b, 0.3)])
        found, wanted = changed(target, x, own, rows, 2), 0.3 * x.astype(float) @ a.T @ b.T
        assert np.abs(found - wanted).max() < 1e-3 * np.abs(wanted).max()
        assert changed(target, x[40:41], own, rows, 3).tobytes() == found[40].tobytes()
