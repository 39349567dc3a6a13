"""The instruction set to use: the fastest whose kernels have given a right product on this machine."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from qbench_kernels import cache, verdicts
from qbench_kernels.codegen import isa as instruction_sets
from qbench_kernels.codegen import memory
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.cpu.arithmetic import ACTIVATION_PEAK
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.plan import Config, Plan, Problem
from qbench_kernels.cpu.product import Product
from qbench_kernels.planes import Levels, Planes, Scheme

_ROWS, _COLS = 32, 256
_ROUNDING = 1e-5  # float32's, as a share of the sum of the products' magnitudes
# Small tiles that take each kind of instruction: a GEMV that looks up codes which fill a byte, and a
# GEMM with a zero point and group scales.
_CASES = (
    (Scheme(32, Levels(4, table=tuple(range(-127, 128, 16)))), Config(1, 1, False, 0, _ROWS, 1, 0)),
    (Scheme(128, Levels(4, 8), group_scales=Levels(6, 32)), Config(1, 5, True, 0, _ROWS, 5, 0)),
)


def trusted_isa() -> Isa:
    """`isa.current()`, or else the best below it that passes the check."""
    return _best_from(instruction_sets.current())


@functools.cache
def _best_from(first: Isa) -> Isa:
    sources = tuple(cache.source_digest(Path(__file__).parents[1] / name) for name in ("codegen", "cpu"))
    for isa in instruction_sets.available():
        if isa.rank <= first.rank and verdicts.is_trusted(
            isa.name, (isa, sources), functools.partial(_multiplies_rightly, isa)
        ):
            return isa
    raise ArithmeticError("none of qbench's CPU kernels gives a right result on this machine")


def _multiplies_rightly(isa: Isa) -> bool:
    return all(_matches_float64(isa, *case) for case in _CASES)


def _matches_float64(isa: Isa, scheme: Scheme, config: Config) -> bool:
    random, planes = np.random.default_rng(0), Planes.zeros(scheme, _ROWS, _COLS)
    for name, plane in planes.arrays.items():
        if name == "block_scales":
            plane[...] = random.uniform(-2, 2, plane.shape).astype(np.float16).view(np.uint16)
        else:
            plane[...] = random.integers(1 << getattr(scheme, name).bits, size=plane.shape)
    layout = Layout(scheme, isa.lanes)
    panels = np.zeros((_ROWS // isa.lanes, _COLS // scheme.block_size, layout.record_bytes), np.uint8)
    layout.pack(planes, panels)

    x = random.integers(-ACTIVATION_PEAK, ACTIVATION_PEAK, (config.tokens, _COLS)).astype(np.float32)
    x[:, :: scheme.block_size] = ACTIVATION_PEAK  # so that quantizing it loses nothing
    x[:, 77] = 5.3 * ACTIVATION_PEAK  # a loud channel, which stays float
    y = np.full((config.tokens, _ROWS), np.nan, np.float32)
    product = Product(Plan(Problem(isa, layout, "int8", _ROWS, _COLS, config.tokens, 1), config))
    product.run(memory.address(panels), memory.address(x), x.strides[0], memory.address(y), 0)
    weights, _ = planes.terms()
    return bool((np.abs(y - x @ weights.T) <= _ROUNDING * np.abs(x) @ np.abs(weights).T).all())
