"""How a scheme's codes meet an instruction set's dot product without overflow, derived from their ranges."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.step import Step
from qbench_kernels.planes import Scheme

ACTIVATION_PEAK = 127
DOT_PRODUCT = Step()
_INT16_MAX = 32767


@dataclass(frozen=True)
class Arithmetic:
    # Added to each code, so that it suits an unsigned operand. An accumulator starts from
    # -zero_point * sum(activations) to make up for it.
    zero_point: int
    run: int  # columns that an accumulator takes before it is widened and scaled
    fits_int16: bool = False  # whether a run's whole sum does
    # Codes that would saturate go in as magnitudes, with their signs on the activations: `signed_dots`.
    moves_sign: bool = False
    folds: bool = False  # whether codes are multiplied by their group's scale first, so that a run is a block
    in_floats: bool = False  # whether runs are scaled and summed as floats
    step: Step = DOT_PRODUCT


@functools.cache
def can_fold(scheme: Scheme, isa: Isa) -> bool:
    """Whether each code times its group's scale still fits in a byte, as in Q2_K and Q3_K."""
    if (
        not (scheme.group_scales and isa.unsigned_weights and isa.accumulator_bits == 32)
        or scheme.codes.table
    ):
        return False
    low, high = _folded_range(scheme)
    return high - low < 256


@functools.cache
def derive(scheme: Scheme, isa: Isa, folds: bool = False, step: Step = DOT_PRODUCT) -> Arithmetic:
    """Folding changes no sum: it only moves work from each token to each weight."""
    if folds:
        return Arithmetic(-_folded_range(scheme)[0], scheme.block_size, folds=True, step=step)
    low, high = min(scheme.codes.values), max(scheme.codes.values)
    # A signed operand takes the stored integer as it is too, where that fits: it saves a subtraction.
    has_zero_point = isa.unsigned_weights or (scheme.codes.table is None and scheme.codes.bits < 8)
    zero_point, peak = max(0, -low) * has_zero_point, max(-low, high)
    if isa.accumulator_bits == 32:
        fits = scheme.group_size * peak * ACTIVATION_PEAK <= _INT16_MAX
        in_floats = bool(scheme.group_scales) and isa.scales_in_floats and not (fits or can_fold(scheme, isa))
        return Arithmetic(zero_point, scheme.group_size, fits, in_floats=in_floats, step=step)

    # Each int16 takes half of a run's products. It may wrap on the way, since only its final value
    # counts, and that is free of the zero point. But no single pair of products may saturate.
    def longest_run(peak: int) -> int:
        runs = (run for run in (32, 16, 8) if run // 2 * peak * ACTIVATION_PEAK <= _INT16_MAX)
        return min(next(runs, 0), scheme.group_size)

    if longest_run(peak) and 2 * (high + zero_point) * ACTIVATION_PEAK <= _INT16_MAX:
        return Arithmetic(zero_point, longest_run(peak))
    return Arithmetic(0, scheme.group_size, moves_sign=True)


def _folded_range(scheme: Scheme) -> tuple[int, int]:
    assert scheme.group_scales
    products = [code * scale for code in scheme.codes.values for scale in scheme.group_scales.values]
    return min(0, *products), max(products)
