"""The matrix-multiply step: natively where the CPU has i8mm, and elsewhere with `smmla` in plain IR."""

import numpy as np
import pytest
from oracle import assert_product, gaussian, multiply, random_tensor

from qbench_kernels.codegen import isa, listing, native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.i8mm import I8mm
from qbench_kernels.codegen.vector import I32
from qbench_kernels.cpu import configs, plan
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.plan import Config
from qbench_kernels.formats import BY_NAME


class PlainI8mm(Isa):
    shifts_bytes, step_for = True, I8mm.step_for

    def matrix_dot(self, block, x, rows):
        for half in (0, 1):
            tokens = x.view(I32).pick([half, half, 2 + half, 2 + half])
            block = self.dot(block, rows.pick([half, 2 + half] * 2), tokens)
        return block


I8MM = isa.known()["i8mm"]
TARGET = I8MM if I8MM.runs_here() else PlainI8mm("plain i8mm", rank=0, lanes=4, registers=32)
# Plain IR compiles slowly, so it takes one format of each kind.
NAMES = ["q4_0", "q2_k", "nvfp4"]
if I8MM.runs_here():
    NAMES = list({fmt.scheme: name for name, fmt in BY_NAME.items()}.values())


@pytest.mark.parametrize("name", NAMES)
def test_pairs_of_tokens_and_an_odd_one_give_the_dot_products_bits(name):
    w, x = random_tensor(name, 21, 512), gaussian(5, 512)
    alone = multiply(TARGET, w, x, "int8", Config(1, 1, False, 0, 64, 128, 0))
    assert_product(alone, x, w)
    for unpack in (False, True):
        assert np.array_equal(multiply(TARGET, w, x, "int8", Config(1, 4, unpack, 256, 8, 4, 0)), alone)


@pytest.mark.parametrize("tokens", [7, 19])
def test_the_default_tiles(tokens):
    w, x = random_tensor("q4_0", 70, 1312), gaussian(tokens, 1312)
    assert_product(multiply(TARGET, w, x, "int8"), x, w)


@pytest.mark.parametrize("tokens", [1, 8, 128])
@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
@pytest.mark.parametrize("isa_name", ["neon", "i8mm"])
def test_arms_default_tiles_take_the_fewest_multiplies_and_spill_nothing(isa_name, name, tokens):
    target = isa.known()[isa_name]
    problem = plan.Problem(target, Layout(BY_NAME[name].scheme, 4), "int8", 4096, 4096, tokens, 1)
    emit, tile = plan.microkernel_of(problem, configs.default(problem))
    loop = listing.inner_loop(native.assembly(emit, target, problem.layout, tile, cpu="neoverse-v2"))
    instruction, each = ("smmla", 4) if target is I8MM and tokens > 1 else ("sdot", 8)
    assert (loop.instructions[instruction], loop.spills) == (each * len(tile.cells), 0)
