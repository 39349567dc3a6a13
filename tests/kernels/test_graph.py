"""The static runtime's kernels without torch, on every instruction set, against NumPy in float64."""

import math
import struct

import numpy as np
import pytest
from instruction_sets import every_target, running
from oracle import decode, gaussian, random_payload

from qbench_kernels.codegen import memory, native, parallel, tables
from qbench_kernels.codegen.functions import FUNCTIONS, IN_LIBRARY
from qbench_kernels.cpu import operands
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.formats import BY_NAME
from qbench_kernels.graph import dense, rows
from qbench_kernels.graph.fused import Loop

BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "less": np.less,
    "equal": np.equal,
    "pow": np.power,
}
OTHERWISE_NAMED = {"copy": np.copy, "erf": np.vectorize(math.erf), "where": np.where}
OTHERWISE_NAMED["gelu"] = np.vectorize(lambda x: max(x, -1e30) * math.erfc(-x / math.sqrt(2)) / 2)
EDGES = np.float32([0, -0.0, 0.5, -1.5, 2.5, 1e-30, 80, -80, 1e9, np.inf, -np.inf, np.nan])


def run(target, make_task, shape, *inputs):
    """`make_task` takes the operands, of which the result is the first, and the number of threads."""
    guarded = np.full(math.prod(shape) + 128, -7, np.float32)
    given = tables.absolute(*(each.ctypes.data for each in (guarded[64:], *inputs)))
    with running(target) as threads:
        table = tables.Table([[make_task(given, threads)]], threads)
        arena = memory.zeros(threads * table.scratch_bytes + 1)
        parallel.driver(target)(struct.pack("Q8xQ", table.address, arena.ctypes.data))
    assert (guarded[:64] == -7).all() and (guarded[-64:] == -7).all()
    return guarded[64:-64].reshape(shape)


def run_step(target, step, shape, *inputs):
    return run(target, lambda given, threads: step.task(target, given, 1, threads), shape, *inputs)


def run_kernel(target, key, units, shape, inputs, numbers):
    def task(given, _):
        address = native.address(key[0], target, *key[1:])
        return tables.Task([tables.Call(address, [*given, *tables.absolute(*numbers())], 1, 1 << 15)], units)

    return run(target, task, shape, *inputs)


@every_target
@pytest.mark.parametrize("name", [*FUNCTIONS, *IN_LIBRARY])
def test_a_function(target, name):
    if name in IN_LIBRARY and not target.runs_here():
        pytest.skip("calls this host's C library")
    count = 3 if name == "where" else 1 + (name in BINARY)
    inputs = [np.roll(np.concatenate([EDGES, 3 * gaussian(89, seed=n)]), n) for n in range(count)]
    program = (*(("load", (1 + n,)) for n in range(count)), (name, tuple(range(count))))
    found = run_step(target, Loop((101,), 1, ((1,),) * (1 + count), program), (101,), *inputs)
    with np.errstate(all="ignore"):
        function = (BINARY | OTHERWISE_NAMED).get(name) or getattr(np, name)
        wanted = function(*(each.astype(np.float64) for each in inputs)).astype(np.float32)
    np.testing.assert_allclose(found, wanted, rtol=2e-6, atol=3e-7 if name == "gelu" else 1e-37)


@every_target
@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduction(target, reduction, axis):
    x = gaussian(403, 701)
    shape, strides = (x.shape, (701, 1)) if axis else (x.shape[::-1], (1, 701))
    loop = Loop(shape, 1, ((1, 0), strides), (("load", (1,)), ("mul", (0, 0))), reduction)
    wanted = BINARY[reduction].reduce(x.astype(np.float64) ** 2, axis)
    np.testing.assert_allclose(run_step(target, loop, shape[:1], x), wanted, rtol=2e-6)


@every_target
def test_a_dense_product(target):
    a, b = gaussian(71, 130), gaussian(130, 101, seed=2)
    step = dense.Matmul((), ((), (), ()), 71, 130, 101, (130, 1), (dense.panel_width(target), 101))
    np.testing.assert_allclose(run_step(target, step, (71, 101), a, b), a.astype(np.float64) @ b, atol=3e-5)


@every_target
def test_rows_are_gathered_from_panels_and_from_floats(target):
    raw, picks, fmt = random_payload("q4_k", 21, 512), [20, 0, 7, 7], BY_NAME["q4_k"]
    panels, indices = Panels.build(target, fmt.scheme, 21, 512, fmt.to_planes(raw).select), np.float32(picks)

    def numbers():
        return 2, native.address(operands.unpack_floats, target, panels.layout)

    key = (rows.gather_packed, panels.layout, "float32")
    found = run_kernel(target, key, 4, (4, 512), (indices, panels.data), numbers)
    np.testing.assert_allclose(found, decode(raw, "q4_k")[picks], rtol=1e-6)
    halves = gaussian(21, 37).astype(np.float16)
    found = run_kernel(
        target, (rows.gather_floats, "float16", "float32"), 4, (4, 37), (indices, halves), lambda: [37]
    )
    assert np.array_equal(found, halves[picks])


@every_target
def test_the_top_k(target):
    x = gaussian(5, 33)
    found = run_kernel(target, (rows.top_k,), 5, (5, 2, 4), (x,), lambda: [33, 4])
    assert np.array_equal(found[:, 0], -np.sort(-x)[:, :4])
    assert np.array_equal(found[:, 1], np.argsort(-x)[:, :4])
