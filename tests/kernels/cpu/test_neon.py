"""NEON under an emulator. On an Arm host, test_kernels runs it natively instead."""

import pytest
from arm_emulator import NEON
from instruction_sets import running
from oracle import assert_product, gaussian, multiply, random_tensor

from qbench_kernels.cpu.plan import Config
from qbench_kernels.formats import BY_NAME

pytestmark = pytest.mark.skipif(NEON.runs_here(), reason="this host runs NEON itself")


def check(name, tokens, precision, config=None):
    w, x = random_tensor(name, 21, 512), gaussian(tokens, 512)
    with running(NEON):
        y = multiply(NEON, w, x, precision, config, threads=1)
    assert_product(y, x, w, precision)


@pytest.mark.parametrize("name", BY_NAME)
def test_every_format(name):
    check(name, 2, "int8", Config(1, 2, False, 0, 64, 128, 512))


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
@pytest.mark.parametrize(
    ("tokens", "precision"), [(1, "int8"), (8, "int8"), (11, "int8"), (1, "float"), (8, "float")]
)
def test_the_default_tiles(name, tokens, precision):
    check(name, tokens, precision)
