"""Every instruction set that a test can run here: natively, in plain IR at AVX-512's width, or emulated."""

import contextlib
import functools
import os

import pytest
from arm_emulator import NEON, ArmMachine

from qbench_kernels.codegen import isa
from qbench_kernels.codegen.isa.base import Isa


class PortableVnni(Isa):
    """The 512-bit layout, tiles and arithmetic, with a dot product that any host runs."""


WIDE = PortableVnni("portable512", rank=0, lanes=16, registers=32, unsigned_weights=True)
# Where all of Python is emulated, this names the one set to expect and to test: compiling is slow there.
EXPECTED = os.environ.get("QBENCH_TEST_ISA")
NATIVE = [isa.current()] if EXPECTED else [*isa.available(), WIDE]
every_target = pytest.mark.parametrize(
    "target", dict.fromkeys(NATIVE if EXPECTED else [*NATIVE, NEON]), ids=lambda target: target.name
)
_machine = functools.cache(ArmMachine)


@contextlib.contextmanager
def running(target, threads=2):
    """Within this, the target's tables run. It gives the number of threads that they may have."""
    with contextlib.nullcontext() if target.runs_here() else _machine().running():
        yield threads if target.runs_here() else 1
