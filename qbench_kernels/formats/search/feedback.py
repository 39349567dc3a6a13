"""Rounding one block of columns under a Hessian, with a row of the matrix in each lane.

Every array here is (columns or runs, rows), with a whole number of LANES rows. A run is the consecutive
columns that share a scale and an offset, so that a weight is scale * level + offset.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from qbench_kernels.formats.search.codebooks import nearest_vector
from qbench_kernels.formats.search.entries import VECTOR, Codebook
from qbench_kernels.formats.search.grids import nearest, nearest_code
from qbench_kernels.formats.search.lanes import (
    LANES,
    Lanes,
    Tile,
    advance,
    binade,
    copysign,
    fma,
    load,
    magnitude,
    maximum,
    minimum,
    new_tile,
    rint,
    splat,
    store,
    where,
)
from qbench_kernels.formats.search.tiles import MAX_BLOCK, ratio
from qbench_kernels.jit import device_function, kernel


class Ladder(NamedTuple):
    """A stored factor's values: `shift` plus multiples of a spacing, which for floats grows with them."""

    lowest: np.float32
    highest: np.float32
    shift: np.float32
    least_spacing: np.float32
    relative_spacing: np.float32


class Runs(NamedTuple):
    """A run's scale is its base times its factor, which lies on a ladder. Its offset is made likewise."""

    scale_bases: np.ndarray
    scale_factors: np.ndarray
    offset_bases: np.ndarray
    offset_factors: np.ndarray


@device_function
def _snap(ladder: Ladder, x: Lanes) -> Lanes:
    spacing = maximum(binade(x) * ladder.relative_spacing, ladder.least_spacing)
    snapped = fma(rint((x - ladder.shift) / spacing), spacing, ladder.shift)
    return minimum(maximum(snapped, ladder.lowest), ladder.highest)


def _width(grid: Any) -> int:
    """How many weights are picked at once."""
    raise TypeError("only kernels can call this")


def _pick(grid: Any, x: Tile, costs: Tile, factor: Lanes, levels: Tile, codes: Tile) -> None:
    """The levels nearest to the first `_width` of x, and their codes. `factor` is the run's."""
    raise TypeError("only kernels can call this")


@overload(_width, jit_options={"forceinline": True}, strict=False)
def _width_of(grid: Any) -> Any:
    width = VECTOR if grid.instance_class is Codebook else 1
    return lambda grid: width


@overload(_pick, jit_options={"forceinline": True}, strict=False)
def _pick_for(grid: Any, x: Any, costs: Any, factor: Any, levels: Any, codes: Any) -> Any:
    def scalar(grid: Any, x: Any, costs: Any, factor: Any, levels: Any, codes: Any) -> None:
        levels[0], codes[0] = nearest(grid, x[0]), nearest_code(grid, x[0])

    def vector(grid: Any, x: Any, costs: Any, factor: Any, levels: Any, codes: Any) -> None:
        nearest_vector(grid, x, costs, factor, levels, codes)

    return vector if grid.instance_class is Codebook else scalar


@device_function
def _load_tile(array: np.ndarray, first: int, tile: Tile) -> None:
    for i in range(array.shape[0]):
        tile[i] = load(array, i * array.shape[1] + first)


@device_function
def _store_tile(array: np.ndarray, first: int, tile: Tile) -> None:
    for i in range(array.shape[0]):
        store(array, i * array.shape[1] + first, tile[i])


@kernel
def round_block(
    wanted: np.ndarray,
    carry: np.ndarray,
    pivots: np.ndarray,
    vector_costs: np.ndarray,
    grid: Any,
    ladders: tuple[Ladder, Ladder],
    trials: np.ndarray,
    runs: Runs,
    out_levels: np.ndarray,
    out_codes: np.ndarray,
) -> None:
    """Give each run the trial's factors under which feedback leaves the least loss. `wanted` gets the misses.

    Missing column j by e costs pivots[j] * e², and adds carry[j, k] * e to what column k should be. A trial
    has: its stride as a share of the scale, the strides that it adds, the sign that it gives, the level that
    a changed scale leaves in place, and how many scales it adds to the offset.
    """
    size, rows = wanted.shape
    length = size // len(runs.scale_factors)
    x, tried, costs = new_tile(MAX_BLOCK), new_tile(MAX_BLOCK), new_tile(MAX_BLOCK)
    levels, codes, places = new_tile(MAX_BLOCK), new_tile(MAX_BLOCK), new_tile(VECTOR)
    scale_ladder, offset_ladder = ladders
    for i in range(size):
        costs[i] = splat(vector_costs[i])
    for first in range(0, rows, LANES):
        _load_tile(wanted, first, x)
        scale_base, offset_base = load(runs.scale_bases, first), load(runs.offset_bases, first)
        for start in range(0, size, length):
            at, stop = start // length * rows + first, start + length
            usual, usual_offset = load(runs.scale_factors, at), load(runs.offset_factors, at)
            best, best_offset, least = usual, usual_offset, splat(np.inf)
            for trial in range(len(trials) + 1):
                # The best is rounded again at the end, when its misses reach the rest of the block.
                factor, offset_factor, reach = best, best_offset, size
                if trial < len(trials):
                    share, strides, sign, pivot, shift = trials[trial]
                    stride = copysign(maximum(magnitude(usual) * share, scale_ladder.least_spacing), usual)
                    factor, reach = _snap(scale_ladder, fma(stride, strides, usual) * sign), stop
                    moved = scale_base * fma(usual - factor, pivot, factor * shift)
                    offset_factor = _snap(offset_ladder, usual_offset + ratio(moved, offset_base))
                for i in range(start, reach):
                    tried[i] = x[i]
                scale, offset = scale_base * factor, offset_base * offset_factor
                inverse, loss = ratio(splat(1.0), scale), splat(0.0)
                for j in range(start, stop):
                    if j % _width(grid) == 0:
                        for i in range(_width(grid)):
                            places[i] = (tried[j + i] - offset) * inverse
                        _pick(grid, places, advance(costs, j), factor, advance(levels, j), advance(codes, j))
                    miss = tried[j] - fma(scale, levels[j], offset)
                    tried[j], loss = miss, fma(miss * pivots[j], miss, loss)
                    for k in range(np.uint64(j + 1), np.uint64(reach)):
                        tried[k] = fma(miss, carry[np.uint64(j), k], tried[k])
                better, least = loss < least, minimum(loss, least)
                best, best_offset = where(better, factor, best), where(better, offset_factor, best_offset)
            for i in range(start, size):
                x[i] = tried[i]
            store(runs.scale_factors, at, best)
            store(runs.offset_factors, at, best_offset)
        _store_tile(wanted, first, x)
        _store_tile(out_levels, first, levels)
        _store_tile(out_codes, first, codes)


@device_function
def _pushed(hessian: np.ndarray, change: Tile, start: int, stop: int, column: int) -> Lanes:
    total, row = splat(0.0), hessian[column]
    for i in range(np.uint64(start), np.uint64(stop)):
        total = fma(change[i], row[i], total)
    return total


@device_function
def _slope_and_curvature(
    pull: Tile, hessian: np.ndarray, change: Tile, start: int, stop: int
) -> tuple[Lanes, Lanes]:
    """Adding t * change to these columns' weights saves t * (2 * slope - t * curvature) of the loss."""
    slope, curvature = splat(0.0), splat(0.0)
    for j in range(start, stop):
        slope = fma(change[j], pull[j], slope)
        curvature = fma(change[j], _pushed(hessian, change, start, stop, j), curvature)
    return slope, curvature


@device_function
def _move(
    pull: Tile, error: Tile, hessian: np.ndarray, change: Tile, start: int, stop: int, t: Lanes
) -> None:
    for j in range(start, stop):
        moved, row = change[j] * -1.0 * t, hessian[j]
        error[j] = error[j] + moved
        for k in range(np.uint64(len(row))):
            pull[k] = fma(moved, row[k], pull[k])


@kernel
def refine_block(
    pulls: np.ndarray,
    errors: np.ndarray,
    hessian: np.ndarray,
    grid: Any,
    ladders: tuple[Ladder, Ladder],
    runs: Runs,
    all_levels: np.ndarray,
    all_codes: np.ndarray,
) -> None:
    """One sweep of coordinate descent over codes, scales and offsets, each with all else fixed.

    `errors` is the weights less their rounded values, and `pulls` the whole Hessian times all the errors.
    """
    size, rows = pulls.shape
    length, width = size // len(runs.scale_factors), _width(grid)
    pull, error, costs = new_tile(MAX_BLOCK), new_tile(MAX_BLOCK), new_tile(MAX_BLOCK)
    levels, codes, change, ones = (
        new_tile(MAX_BLOCK),
        new_tile(MAX_BLOCK),
        new_tile(MAX_BLOCK),
        new_tile(MAX_BLOCK),
    )
    ideal, new_levels, new_codes = new_tile(VECTOR), new_tile(VECTOR), new_tile(VECTOR)
    for i in range(size):
        costs[i], ones[i] = splat(hessian[i, i]), splat(1.0)
    for first in range(0, rows, LANES):
        _load_tile(pulls, first, pull)
        _load_tile(errors, first, error)
        _load_tile(all_levels, first, levels)
        _load_tile(all_codes, first, codes)
        for start in range(0, size, length):
            at, stop = start // length * rows + first, start + length
            factor = load(runs.scale_factors, at)
            scale = load(runs.scale_bases, first) * factor
            inverse = ratio(splat(1.0), scale)
            for j in range(start, stop, width):
                for i in range(width):
                    ideal[i] = fma(pull[j + i] / costs[j + i], inverse, levels[j + i])
                _pick(grid, ideal, advance(costs, j), factor, new_levels, new_codes)
                for i in range(width):
                    change[j + i] = (new_levels[i] - levels[j + i]) * scale
                slope, curvature = _slope_and_curvature(pull, hessian, change, j, j + width)
                better = slope * 2.0 > curvature
                _move(pull, error, hessian, change, j, j + width, where(better, 1.0, 0.0))
                for i in range(width):
                    levels[j + i] = where(better, new_levels[i], levels[j + i])
                    codes[j + i] = where(better, new_codes[i], codes[j + i])
            for kind in range(2):
                bases, factors = (runs.offset_bases, runs.offset_factors) if kind else runs[:2]
                direction, base, old = ones if kind else levels, load(bases, first), load(factors, at)
                slope, curvature = _slope_and_curvature(pull, hessian, direction, start, stop)
                new = _snap(ladders[kind], old + ratio(ratio(slope, curvature), base))
                new = where(new * old < 0.0, old, new)  # the sign can be part of the codes' meaning
                t = (new - old) * base
                better = t * (slope * 2.0 - t * curvature) > 0.0
                _move(pull, error, hessian, direction, start, stop, where(better, t, 0.0))
                store(factors, at, where(better, new, old))
        _store_tile(errors, first, error)
        _store_tile(all_levels, first, levels)
        _store_tile(all_codes, first, codes)
