"""The search for weight = scale * code + offset, each an fp16 block factor times a group's integer."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from qbench_kernels.formats.search import grids, tiles
from qbench_kernels.formats.search.grids import LEAST_HALF_UNIT, clamp
from qbench_kernels.formats.search.lanes import (
    LANES,
    Lanes,
    Tile,
    advance,
    floor,
    fma,
    maximum,
    minimum,
    new_tile,
    rint,
    splat,
    where,
)
from qbench_kernels.formats.search.tiles import MAX_BLOCK, MAX_GROUPS, ratio
from qbench_kernels.formats.search.values import Span, factor_span
from qbench_kernels.jit import device_function, kernel
from qbench_kernels.planes import Levels, Planes

_REFINEMENTS = 2


def encode(weights: np.ndarray, importance: np.ndarray | None, planes: Planes) -> None:
    scheme, scales, mins = planes.scheme, tiles.new_factors(planes), tiles.new_factors(planes)
    _encode(
        tiles.as_blocks(weights, planes),
        tiles.importance_blocks(importance, planes),
        scheme.groups,
        (factor_span(scheme.codes), *map(factor_span, (scheme.group_scales, scheme.group_mins))),
        _end_places(scheme.codes, importance is not None),
        planes["codes"],
        scales,
        mins,
    )
    mins[0, :-LANES] *= scheme.min_sign
    tiles.keep_factors(scales, planes, "scales")
    tiles.keep_factors(mins, planes, "mins")


@functools.cache
def _end_places(levels: Levels, weighted: bool) -> np.ndarray:
    """Where among the codes to try a group's least weight, and how far above it the greatest."""
    beyond = (0, -0.3, 0.3, -0.6, 0.6, 0.9, 1.2) if weighted else (0, -0.2, 0.2, -0.45, 0.45, 0.7)
    # The last two leave a code unused, which puts one in the middle: ternary weights need that.
    pairs = [*itertools.product(beyond, repeat=2), (0, -1), (-1, 0)]
    return np.array([(-below, levels.values[-1] + below + above) for below, above in pairs], np.float32)


@device_function
def _fit_line(
    x: Tile, w: Tile, size: int, grid: Span, places: np.ndarray, side: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """The best least-squares line through any trial's codes, with no offset of the sign opposite `side`'s.

    Returns its scale and offset, the stiffness of the error against each, and the mean code.
    """
    low, high, sum_w, sum_x = x[0], x[0], splat(0.0), splat(0.0)
    for i in range(size):
        low, high = minimum(x[i], low), maximum(x[i], high)
        sum_w, sum_x = sum_w + w[i], fma(w[i], x[i], sum_x)
    low = where(low * side < 0.0, 0.0, low)
    mean_x, inverse_range = sum_x / sum_w, ratio(splat(1.0), high - low)
    # Sums about the mean keep their precision when a group lies far from zero.
    centred = new_tile(MAX_BLOCK)
    for i in range(size):
        centred[i] = x[i] - mean_x
    best_scale, best_offset, stiffness, best_mean = (high - low) / grid.highest, low, splat(0.0), splat(0.0)
    most = splat(-np.inf)
    for trial in range(len(places) + _REFINEMENTS):
        if trial < len(places):
            inverse = inverse_range * places[trial, 1]
            shift = fma(mean_x - low, inverse, places[trial, 0])
        else:
            inverse = ratio(splat(1.0), best_scale)
            shift = (mean_x - best_offset) * inverse
        sum_q, sum_qq, sum_xq = splat(0.0), splat(0.0), splat(0.0)
        for i in range(size):
            q = rint(clamp(grid, fma(centred[i], inverse, shift)))
            wq = w[i] * q
            sum_q, sum_qq, sum_xq = sum_q + wq, fma(wq, q, sum_qq), fma(wq, centred[i], sum_xq)
        mean_q = sum_q / sum_w
        spread = maximum(sum_qq - mean_q * sum_q, 0.0)
        # Where one code has nearly all the weight, the slope is rounding noise: keep the trial's.
        scale = where(spread > sum_qq * 1e-5, maximum(sum_xq / spread, 0.0), ratio(splat(1.0), inverse))
        offset = mean_x - scale * mean_q
        barred = offset * side < 0.0
        scale = where(barred, maximum(ratio(fma(mean_x, sum_q, sum_xq), sum_qq), 0.0), scale)
        offset = where(barred, 0.0, offset)
        bias = where(barred, scale * mean_q - mean_x, 0.0)
        explained = scale * (2.0 * sum_xq - scale * spread) - sum_w * bias * bias
        better = explained > maximum(most * grids.CLEARLY_MORE, most)
        most = where(better, explained, most)
        best_scale, best_offset = where(better, scale, best_scale), where(better, offset, best_offset)
        stiffness, best_mean = where(better, spread, stiffness), where(better, mean_q, best_mean)
    return best_scale, best_offset, stiffness, sum_w, best_mean


@device_function
def _error_at(x: Tile, w: Tile, size: int, grid: Span, scale: Lanes, offset: Lanes) -> Lanes:
    inverse, error = ratio(splat(1.0), scale), splat(0.0)
    for i in range(size):
        above = x[i] - offset
        miss = above - scale * rint(clamp(grid, above * inverse))
        error = fma(w[i] * miss, miss, error)
    return error


@device_function
def _offset_side(x: Tile, size: int) -> Lanes:
    """The sign that a block's offsets share: positive only if no weight is negative."""
    low = x[0]
    for i in range(size):
        low = minimum(x[i], low)
    return where(low < 0.0, -1.0, 1.0)


@kernel
def _encode(
    blocks: np.ndarray,
    importance: np.ndarray,
    groups: int,
    spans: tuple[Span, ...],
    places: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
    mins: np.ndarray,
) -> None:
    grid, scale_span, min_span = spans
    count, block_size = blocks.shape
    size = block_size // groups
    x, w = new_tile(MAX_BLOCK), new_tile(MAX_BLOCK)
    slopes, offsets, mean_codes = new_tile(MAX_GROUPS), new_tile(MAX_GROUPS), new_tile(MAX_GROUPS)
    slope_stiffness, offset_stiffness = new_tile(MAX_GROUPS), new_tile(MAX_GROUPS)
    for first in range(0, count, LANES):
        tiles.load_blocks(blocks, first, x)
        unit = tiles.normalize(x, block_size, LEAST_HALF_UNIT)
        tiles.weigh(x, importance, first, tiles.EMPHASIS, w)
        side = _offset_side(x, block_size) if groups > 1 else splat(0.0)
        for g in range(groups):
            line = _fit_line(advance(x, g * size), advance(w, g * size), size, grid, places, side)
            slopes[g], offsets[g], slope_stiffness[g], offset_stiffness[g], mean_codes[g] = line
        step = grids.choose_step(slopes, slope_stiffness, groups, scale_span, unit)
        min_step = grids.choose_step(offsets, offset_stiffness, groups, min_span, unit)
        best, best_min = splat(0.0), splat(0.0)
        for g in range(groups):
            values, costs = advance(x, g * size), advance(w, g * size)
            nearest, least = rint(ratio(slopes[g], step)), splat(np.inf)
            for change in range(-1, 2):
                multiple = clamp(scale_span, nearest + change)
                # A changed slope turns the line about the mean code.
                offset = fma(slopes[g] - step * multiple, mean_codes[g], offsets[g])
                for above in range(2):
                    min_multiple = clamp(min_span, floor(ratio(offset, min_step)) + above)
                    error = _error_at(values, costs, size, grid, step * multiple, min_step * min_multiple)
                    better, least = error < least, minimum(error, least)
                    best, best_min = where(better, multiple, best), where(better, min_multiple, best_min)
            inverse = ratio(splat(1.0), step * best)
            for i in range(size):
                values[i] = rint(clamp(grid, (values[i] - min_step * best_min) * inverse))
            tiles.store_factor(scales, 1 + g, first, best - scale_span.lowest)
            tiles.store_factor(mins, 1 + g, first, best_min - min_span.lowest)
        tiles.store_factor(scales, 0, first, (step * best if groups == 1 else step) * unit)
        tiles.store_factor(mins, 0, first, (min_step * best_min if groups == 1 else min_step) * unit)
        tiles.store_codes(codes, first, block_size, x)
