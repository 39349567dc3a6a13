"""The search for weight = block scale * odd group scale * level, where a codebook limits the levels.

A few trials find the scale that each group wants, and the block scale follows from those. Each group
then tries the multiples on both sides of its wish. Every trial has the best codes for its scale.
"""

from __future__ import annotations

import numpy as np

from qbench_kernels.formats.search import grids, tiles
from qbench_kernels.formats.search.codebooks import nearest_vector
from qbench_kernels.formats.search.entries import VECTOR, Codebook
from qbench_kernels.formats.search.grids import LEAST_HALF_UNIT, nearest_half
from qbench_kernels.formats.search.lanes import (
    LANES,
    Lanes,
    Tile,
    advance,
    copysign,
    floor,
    fma,
    magnitude,
    maximum,
    minimum,
    new_tile,
    splat,
    sqrt,
    where,
)
from qbench_kernels.formats.search.tiles import MAX_BLOCK, MAX_GROUPS, ratio
from qbench_kernels.jit import device_function, kernel
from qbench_kernels.planes import Planes

_MAX_GROUP = 32
# Relative to a group's greatest cost. The search would not see the errors of a column that had less.
_LEAST_COST = 1e-4


def encode(weights: np.ndarray, importance: np.ndarray | None, planes: Planes, *, book: Codebook) -> None:
    scheme, scales = planes.scheme, tiles.new_factors(planes)
    assert scheme.group_scales
    multiples = scheme.group_scales.values
    # Entries of four have more levels, so that more scales are a lucky fit.
    trials = np.geomspace(0.75, 1.35, 4) if book.width == VECTOR else np.geomspace(0.75, 1.45, 6)
    if min(multiples) < 0:
        trials[1::2] *= -1
    _encode(
        tiles.as_blocks(weights, planes),
        tiles.importance_blocks(importance, planes),
        scheme.groups,
        book,
        max(multiples),
        trials,
        2.0**scheme.exponent,
        planes["codes"],
        scales,
    )
    tiles.keep_factors(scales, planes, "scales")


@device_function
def _fit(
    book: Codebook, x: Tile, w: Tile, size: int, step: Lanes, multiple: Lanes, codes: Tile
) -> tuple[Lanes, Lanes]:
    """A group's best codes at a scale. For their values q, the sums of w * x * q and of w * q * q."""
    scaled, values = new_tile(VECTOR), new_tile(VECTOR)
    inverse, sum_xq, sum_qq = ratio(splat(1.0), step * multiple), splat(0.0), splat(0.0)
    for start in range(0, size, VECTOR):
        for i in range(VECTOR):
            scaled[i] = x[start + i] * inverse
        nearest_vector(book, scaled, advance(w, start), multiple, values, advance(codes, start))
        for i in range(VECTOR):
            wq = w[start + i] * values[i]
            sum_xq, sum_qq = fma(wq, x[start + i], sum_xq), fma(wq, values[i], sum_qq)
    return sum_xq, sum_qq


@device_function
def _guess_scale(book: Codebook, x: Tile, w: Tile, size: int) -> tuple[Lanes, Lanes]:
    """A scale between those that suit the group's peak and its mean square, and one for an exact fit.

    If the weights already lie on the levels, the least of them is all but sure to be the least level.
    The second scale is zero where that cannot be so. Raises the least costs in `w`.
    """
    peak, least, greatest_cost = splat(0.0), x[0], w[0]
    for i in range(size):
        peak, greatest_cost = maximum(magnitude(x[i]), peak), maximum(w[i], greatest_cost)
        least = where(magnitude(x[i]) < magnitude(least), x[i], least)
    energy, total = splat(0.0), splat(0.0)
    for i in range(size):
        w[i] = maximum(w[i], greatest_cost * _LEAST_COST)
        energy, total = fma(w[i] * x[i], x[i], energy), total + w[i]
    highest, exact = book.levels[-1], least / book.levels[0 if book.signed else 1]
    guess = sqrt(peak / highest * sqrt(energy / total) / book.typical)
    return guess, where(peak < magnitude(exact) * (1.001 * highest), exact, 0.0)


@device_function
def _odd_below(x: Lanes, highest: int) -> Lanes:
    return minimum(maximum(fma(floor(fma(x, 0.5, -0.5)), 2.0, 1.0), 1.0), highest)


@device_function
def _choose_step(wanted: Tile, stiffness: Tile, groups: int, highest: int, unit: Lanes) -> Lanes:
    """The fp16 step whose odd multiples best meet the `wanted` scales. A miss by e costs stiffness * e²."""
    peak = magnitude(tiles.signed_peak(wanted, groups))
    best, least = splat(0.0), splat(np.inf)
    for halves in range(2 * highest + 4, 1, -1):
        step = nearest_half(peak * (2 / halves), unit)
        inverse, cost = ratio(splat(1.0), step), splat(0.0)
        for group in range(groups):
            size = magnitude(wanted[group])
            miss = size - step * _odd_below(fma(size, inverse, 1.0), highest)
            cost = fma(miss * miss, stiffness[group], cost)
        best, least = where(cost < least, step, best), minimum(cost, least)
    return best


@kernel
def _encode(
    blocks: np.ndarray,
    importance: np.ndarray,
    groups: int,
    book: Codebook,
    highest: int,
    trials: np.ndarray,
    level_unit: float,
    codes: np.ndarray,
    scales: np.ndarray,
) -> None:
    count, block_size = blocks.shape
    size, has_signs = block_size // groups, trials[1] < 0
    x, w, chosen, tried = new_tile(MAX_BLOCK), new_tile(MAX_BLOCK), new_tile(MAX_BLOCK), new_tile(_MAX_GROUP)
    wanted, stiffness = new_tile(MAX_GROUPS), new_tile(MAX_GROUPS)
    for first in range(0, count, LANES):
        tiles.load_blocks(blocks, first, x)
        unit = tiles.normalize(x, block_size, LEAST_HALF_UNIT) / level_unit
        tiles.weigh(x, importance, first, tiles.EMPHASIS, w)
        for group in range(groups):
            values, costs = advance(x, group * size), advance(w, group * size)
            guess, exact = _guess_scale(book, values, costs, size)
            wanted[group], stiffness[group], most = splat(0.0), splat(0.0), splat(-np.inf)
            for trial in range(len(trials)):
                scale = guess * trials[trial]
                if trial == 0:
                    scale = where(magnitude(exact) > 0, exact if has_signs else magnitude(exact), scale)
                sum_xq, sum_qq = _fit(book, values, costs, size, splat(1.0), scale, tried)
                fitted = copysign(sum_xq / sum_qq, scale)
                better = fitted * sum_xq > most * grids.CLEARLY_MORE
                wanted[group] = where(better, fitted, wanted[group])
                stiffness[group] = where(better, sum_qq, stiffness[group])
                most = where(better, fitted * sum_xq, most)
        step = _choose_step(wanted, stiffness, groups, highest, unit)
        block_xq, block_qq = splat(0.0), splat(0.0)
        for group in range(groups):
            values, costs = advance(x, group * size), advance(w, group * size)
            below = _odd_below(ratio(magnitude(wanted[group]), step), highest - 2)
            best, best_xq, best_qq, least = splat(0.0), splat(0.0), splat(0.0), splat(np.inf)
            for above in range(2):
                multiple = copysign(below + 2 * above, wanted[group])
                sum_xq, sum_qq = _fit(book, values, costs, size, step, multiple, tried)
                sum_xq, sum_qq = sum_xq * multiple, sum_qq * multiple * multiple
                error = fma(sum_qq, step, -2.0 * sum_xq)  # but for a constant and a factor
                better = error < least
                best, least = where(better, multiple, best), minimum(error, least)
                best_xq, best_qq = where(better, sum_xq, best_xq), where(better, sum_qq, best_qq)
                for i in range(size):
                    chosen[group * size + i] = where(better, tried[i], chosen[group * size + i])
            block_xq, block_qq = block_xq + best_xq, block_qq + best_qq
            # The negative multiples are stored after the positive ones.
            stored = fma(magnitude(best), 0.5, -0.5) + where(best < 0, (highest + 1) // 2, 0.0)
            tiles.store_factor(scales, 1 + group, first, stored)
        tiles.store_factor(scales, 0, first, block_xq / block_qq * unit)
        tiles.store_codes(codes, first, block_size, chosen)
