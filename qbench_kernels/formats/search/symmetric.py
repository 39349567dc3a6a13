"""The search for weight = block scale * group scale * code, with an fp16 block scale."""

from __future__ import annotations

import functools

import numpy as np

from qbench_kernels.formats.search import grids, tiles
from qbench_kernels.formats.search.grids import LEAST_HALF_UNIT, clamp, nearest, nearest_code
from qbench_kernels.formats.search.lanes import (
    LANES,
    Lanes,
    Tile,
    advance,
    floor,
    fma,
    magnitude,
    minimum,
    new_tile,
    splat,
    where,
)
from qbench_kernels.formats.search.tiles import MAX_BLOCK, MAX_GROUPS, ratio
from qbench_kernels.formats.search.values import Grid, Span, code_grid, factor_span
from qbench_kernels.jit import device_function, kernel
from qbench_kernels.planes import Levels, Planes

# With so few codes, the best scale clips the peak, and with heavy tails to a small part of itself.
_COARSE_PLACES = np.geomspace(1, 32, 20, dtype=np.float32)


def encode(weights: np.ndarray, importance: np.ndarray | None, planes: Planes) -> None:
    levels = planes.scheme.codes
    places = _peak_places(levels, importance is not None)
    _search(weights, importance, planes, code_grid(levels), places, tiles.EMPHASIS)


def encode_coarse(weights: np.ndarray, importance: np.ndarray | None, planes: Planes, *, grid: Span) -> None:
    """For three or four codes, of which one is zero."""
    places = _COARSE_PLACES if grid.lowest == -grid.highest else np.append(_COARSE_PLACES, -_COARSE_PLACES)
    _search(weights, importance, planes, grid, places, tiles.EMPHASIS)


def encode_signs(weights: np.ndarray, importance: np.ndarray | None, planes: Planes) -> None:
    """For the codes -1 and 1. Any scale gives the same codes, and the mean magnitude has the least error."""
    _search(weights, importance, planes, code_grid(planes.scheme.codes), _COARSE_PLACES[:1], 0.0)


def _search(
    weights: np.ndarray,
    importance: np.ndarray | None,
    planes: Planes,
    grid: Grid,
    places: np.ndarray,
    emphasis: float,
) -> None:
    scheme, scales = planes.scheme, tiles.new_factors(planes)
    _encode(
        tiles.as_blocks(weights, planes),
        tiles.importance_blocks(importance, planes),
        scheme.groups if scheme.group_scales else 1,
        grid,
        factor_span(scheme.group_scales),
        places,
        emphasis,
        planes["codes"],
        scales,
    )
    tiles.keep_factors(scales, planes, "scales")


@functools.cache
def _peak_places(levels: Levels, weighted: bool) -> np.ndarray:
    """Where among the codes to try a group's peak: around either end, since a scale has a sign."""
    values = sorted(levels.values)
    # In gaps between the outermost codes. Fine codes can leave several unused for a luckier fit,
    # and an unimportant peak can be clipped hard.
    inwards = max(0.4, len(values) / (12 if weighted else 16))
    outwards, count = (1.8, 18) if weighted else (0.7, 3 if levels.bits < 4 else 10)
    if levels.table:
        inwards, outwards, count = (0.8, 1.8, 9) if weighted else (0.6, 0.6, 5)
    beyond = np.linspace(-inwards, outwards, count)
    beyond = beyond[np.abs(beyond).argsort()]
    beyond[0] = 0  # first, and exactly, for weights that already lie on the codes
    ends = ((values[0], values[1]), (values[-1], values[-2]))
    return np.concatenate([end + beyond * (end - inner) for end, inner in ends]).astype(np.float32)


@device_function
def _fit_scale(x: Tile, w: Tile, size: int, grid: Grid, places: np.ndarray) -> tuple[Lanes, Lanes]:
    """The best of the least-squares scales for each trial's codes, and the stiffness of its error."""
    inverse_peak = ratio(splat(1.0), tiles.signed_peak(x, size))
    if grid.lowest == -grid.highest:  # a negative scale would gain nothing
        inverse_peak = magnitude(inverse_peak)
    best, stiffness, most = splat(0.0), splat(0.0), splat(0.0)
    for trial in range(len(places)):
        inverse = inverse_peak * places[trial]
        sum_xq, sum_qq = splat(0.0), splat(0.0)
        for i in range(size):
            q = nearest(grid, x[i] * inverse)
            wq = w[i] * q
            sum_xq, sum_qq = fma(wq, x[i], sum_xq), fma(wq, q, sum_qq)
        scale = ratio(sum_xq, sum_qq)
        explained = scale * sum_xq
        better = explained > most * grids.CLEARLY_MORE
        best, stiffness = where(better, scale, best), where(better, sum_qq, stiffness)
        most = where(better, explained, most)
    return best, stiffness


@device_function
def error_at(x: Tile, w: Tile, size: int, grid: Grid, scale: Lanes) -> Lanes:
    inverse, error = ratio(splat(1.0), scale), splat(0.0)
    for i in range(size):
        miss = x[i] - scale * nearest(grid, x[i] * inverse)
        error = fma(w[i] * miss, miss, error)
    return error


@device_function
def to_codes(x: Tile, size: int, grid: Grid, scale: Lanes) -> None:
    inverse = ratio(splat(1.0), scale)
    for i in range(size):
        x[i] = nearest_code(grid, x[i] * inverse)


@kernel
def _encode(
    blocks: np.ndarray,
    importance: np.ndarray,
    groups: int,
    grid: Grid,
    span: Span,
    places: np.ndarray,
    emphasis: float,
    codes: np.ndarray,
    scales: np.ndarray,
) -> None:
    count, block_size = blocks.shape
    size = block_size // groups
    x, w = new_tile(MAX_BLOCK), new_tile(MAX_BLOCK)
    wanted, stiffness = new_tile(MAX_GROUPS), new_tile(MAX_GROUPS)
    for first in range(0, count, LANES):
        tiles.load_blocks(blocks, first, x)
        unit = tiles.normalize(x, block_size, LEAST_HALF_UNIT)
        tiles.weigh(x, importance, first, emphasis, w)
        for group in range(groups):
            values, costs = advance(x, group * size), advance(w, group * size)
            wanted[group], stiffness[group] = _fit_scale(values, costs, size, grid, places)
        step = grids.choose_step(wanted, stiffness, groups, span, unit)
        best = splat(0.0)
        for group in range(groups):
            values, costs = advance(x, group * size), advance(w, group * size)
            below, least = floor(ratio(wanted[group], step)), splat(np.inf)
            for above in range(2):
                multiple = clamp(span, below + above)
                error = error_at(values, costs, size, grid, step * multiple)
                best, least = where(error < least, multiple, best), minimum(error, least)
            to_codes(values, size, grid, step * best)
            tiles.store_factor(scales, 1 + group, first, best - span.lowest)
        tiles.store_factor(scales, 0, first, (step * best if groups == 1 else step) * unit)
        tiles.store_codes(codes, first, block_size, x)
