"""Carrying blocks to and from tiles, in which vector i holds weight i of LANES blocks."""

from __future__ import annotations

import numpy as np

from qbench_kernels.formats.search.lanes import (
    LANES,
    Lanes,
    Tile,
    advance,
    binade,
    fma,
    load,
    magnitude,
    maximum,
    splat,
    sqrt,
    store,
    transpose,
    where,
)
from qbench_kernels.jit import device_function
from qbench_kernels.planes import Planes

MAX_BLOCK = 256
MAX_GROUPS = 16
# How much more a large weight's error counts; see `weigh`.
EMPHASIS = 0.5
# Relative to a block's most important column. Columns of zero importance still get a sensible fit.
_LEAST_IMPORTANCE = 1e-7


def as_blocks(array: np.ndarray, planes: Planes) -> np.ndarray:
    """A read-only (blocks, block size) view: read-only inputs then need no kernel of their own."""
    blocks = array.reshape(-1, planes.scheme.block_size)
    blocks.flags.writeable = False
    return blocks


def importance_blocks(importance: np.ndarray | None, planes: Planes) -> np.ndarray:
    """Each block's importance along a row, scaled to at most one; no blocks if there is none."""
    if importance is None:
        return as_blocks(np.empty(0, np.float32), planes)
    blocks = as_blocks(importance, planes)
    most = blocks.max(axis=1, keepdims=True)
    relative = np.divide(blocks, most, out=np.ones_like(blocks), where=most > 0)
    return as_blocks(np.maximum(relative, np.float32(_LEAST_IMPORTANCE)), planes)


def new_factors(planes: Planes) -> np.ndarray:
    """For a kernel to `store_factor` in: row 0 for the blocks' factor, row 1 + g for group g's."""
    blocks = planes["block_scales"].size
    return np.empty((1 + planes.scheme.groups, blocks + LANES), np.float32)


def keep_factors(factors: np.ndarray, planes: Planes, kind: str) -> None:
    """Move "scales" or "mins" into their planes, the blocks' as fp16."""
    planes[f"block_{kind}"].view(np.float16).reshape(-1)[:] = factors[0, :-LANES]
    if f"group_{kind}" in planes.arrays:
        planes[f"group_{kind}"].reshape(-1, planes.scheme.groups)[:] = factors[1:, :-LANES].T


@device_function
def store_factor(factors: np.ndarray, row: int, first: int, values: Lanes) -> None:
    store(factors, row * factors.shape[1] + first, values)


@device_function
def load_blocks(blocks: np.ndarray, first: int, tile: Tile) -> None:
    """Blocks from `first` on, wrapping around: that repeats a row's importance, and fills spare lanes."""
    count, size = blocks.shape
    block = first % count
    for lane in range(LANES):
        for start in range(0, size, LANES):
            tile[start + lane] = load(blocks, block * size + start)
        block = block + 1 if block + 1 < count else 0
    for start in range(0, size, LANES):
        transpose(advance(tile, start))


@device_function
def store_codes(codes: np.ndarray, first: int, size: int, tile: Tile) -> None:
    for start in range(0, size, LANES):
        transpose(advance(tile, start))
    for lane in range(min(LANES, codes.size // size - first)):
        for start in range(0, size, LANES):
            store(codes, (first + lane) * size + start, tile[start + lane])


@device_function
def ratio(a: Lanes, b: Lanes) -> Lanes:
    """a / b, or zero where b is next to nothing."""
    return where(magnitude(b) > 1e-30, a / b, 0.0)


@device_function
def signed_peak(x: Tile, count: int) -> Lanes:
    """The first value of the largest magnitude."""
    peak, largest = x[0], magnitude(x[0])
    for i in range(1, count):
        peak = where(magnitude(x[i]) > largest, x[i], peak)
        largest = maximum(magnitude(x[i]), largest)
    return peak


@device_function
def normalize(x: Tile, size: int, least_unit: float) -> Lanes:
    """Divide by the power of two, returned, that puts the peak in [1, 2), so that no sum overflows."""
    largest = splat(least_unit)
    for i in range(size):
        largest = maximum(magnitude(x[i]), largest)
    unit = binade(largest)
    for i in range(size):
        x[i] = x[i] / unit
    return unit


@device_function
def weigh(x: Tile, importance: np.ndarray, first: int, emphasis: float, w: Tile) -> None:
    """What each squared error costs: importance * sqrt(1 + emphasis * x² / the block's mean x²).

    Plain least squares clips and shrinks the largest weights, which models depend on most.
    """
    size = importance.shape[1]
    energy = splat(0.0)
    for i in range(size):
        energy = fma(x[i], x[i], energy)
    gain = ratio(splat(emphasis * size), energy)
    weighted = len(importance) > 0
    if weighted:
        load_blocks(importance, first, w)
    for i in range(size):
        w[i] = sqrt(fma(x[i] * gain, x[i], 1.0)) * (w[i] if weighted else splat(1.0))
