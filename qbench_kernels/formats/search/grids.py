"""Rounding to the values that codes and scales can take."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import overload

from qbench_kernels.formats.search.lanes import (
    Lanes,
    Tile,
    binade,
    ceil,
    copysign,
    fma,
    magnitude,
    maximum,
    minimum,
    rint,
    splat,
    staircase,
    where,
)
from qbench_kernels.formats.search.tiles import ratio, signed_peak
from qbench_kernels.formats.search.values import Grid, Span, Table
from qbench_kernels.jit import device_function

# The least unit for blocks with fp16 scales: far below them, and large enough to divide by.
LEAST_HALF_UNIT = 2.0**-40
# A later trial must explain this much more, so that rounding noise never decides between exact fits.
CLEARLY_MORE = 1 + 1e-6
_STEP_TRIALS = 12


@device_function
def clamp(grid: Grid, x: Lanes) -> Lanes:
    return minimum(maximum(x, grid.lowest), grid.highest)


@device_function
def _look_up(table: Table, rises: Any, x: Lanes) -> Lanes:
    return staircase(fma(clamp(table, x), 2.0, -2 * table.lowest), table.edges, rises)


def nearest(grid: Grid, x: Lanes) -> Lanes:
    """The grid's value nearest to x."""
    raise TypeError("only kernels can call this")


def nearest_code(grid: Grid, x: Lanes) -> Lanes:
    """The stored code of the grid's value nearest to x."""
    raise TypeError("only kernels can call this")


@overload(nearest, jit_options={"forceinline": True}, strict=False)
def _nearest(grid: Any, x: Any) -> Any:
    if grid.instance_class is Table:
        return lambda grid, x: _look_up(grid, grid.value_rises, x)
    return lambda grid, x: rint(clamp(grid, x))


@overload(nearest_code, jit_options={"forceinline": True}, strict=False)
def _nearest_code(grid: Any, x: Any) -> Any:
    if grid.instance_class is Table:
        return lambda grid, x: _look_up(grid, grid.code_rises, x)
    return lambda grid, x: rint(clamp(grid, x)) + (grid.lowest_code - grid.lowest)


@device_function
def _half_spacing(x: Lanes, unit: Lanes) -> Lanes:
    """The gap between fp16 numbers at x * unit, in units. It knows no overflow: storing finds that."""
    return maximum(binade(x) * 2.0**-10, 2.0**-24 / unit)


@device_function
def nearest_half(x: Lanes, unit: Lanes) -> Lanes:
    """The fp16 number nearest to x * unit, in units."""
    spacing = _half_spacing(x, unit)
    return rint(x / spacing) * spacing


@device_function
def choose_step(wanted: Tile, stiffness: Tile, groups: int, span: Span, unit: Lanes) -> Lanes:
    """The step whose multiples in `span` best meet the groups' `wanted` factors.

    Missing one by e costs stiffness * e². The step is an fp16 number of units; for a lone group,
    so is each multiple.
    """
    if groups == 1:
        return _half_spacing(wanted[0], unit)
    end = span.lowest if -span.lowest > span.highest else span.highest
    peak = signed_peak(wanted, groups)
    best, least = splat(0.0), splat(np.inf)
    for trial in range(_STEP_TRIALS):
        step = peak / end * (1 + 0.012 * (trial - 2))
        spacing = _half_spacing(step, unit)
        significand = magnitude(step) / spacing
        # To nearest, but a coarse, subnormal step upwards, or it would cut off the largest groups.
        step = copysign(ceil(significand - minimum(significand * 0.01, 0.5)) * spacing, step)
        inverse, cost = ratio(splat(1.0), step), splat(0.0)
        for group in range(groups):
            miss = wanted[group] - step * rint(clamp(span, wanted[group] * inverse))
            cost = fma(miss * miss, stiffness[group], cost)
        best, least = where(cost < least, step, best), minimum(cost, least)
    return best
