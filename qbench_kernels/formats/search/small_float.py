"""The search for weight = scale * code, where a block is one group and its scale is UE4M3."""

from __future__ import annotations

import numpy as np

from qbench_kernels.formats.search import tiles
from qbench_kernels.formats.search.lanes import (
    LANES,
    Lanes,
    binade,
    floor,
    magnitude,
    maximum,
    minimum,
    new_tile,
    splat,
    where,
)
from qbench_kernels.formats.search.symmetric import error_at, to_codes
from qbench_kernels.formats.search.tiles import MAX_BLOCK
from qbench_kernels.formats.search.values import Grid, code_grid
from qbench_kernels.jit import device_function, kernel
from qbench_kernels.planes import UE4M3_NAN, Planes, scale_values

_FRACTIONS = 8  # of a binade


def encode(weights: np.ndarray, importance: np.ndarray | None, planes: Planes) -> None:
    scheme, scales = planes.scheme, tiles.new_factors(planes)
    storable = scale_values(scheme.scale_type, scheme.exponent)[:UE4M3_NAN]
    # The codes repeat in each binade, so one binade of scales has all the fits. Clipping more
    # pays only where the peak is unimportant.
    least_share, trials = (0.85, _FRACTIONS + 2) if importance is None else (0.7, _FRACTIONS + 4)
    _encode(
        tiles.as_blocks(weights, planes),
        tiles.importance_blocks(importance, planes),
        code_grid(scheme.codes),
        least_share,
        trials,
        storable[1],
        storable[-1],
        planes["codes"],
        scales,
    )
    planes["block_scales"].reshape(-1)[:] = np.searchsorted(storable, scales[0, :-LANES])


@device_function
def _spacing(scale: Lanes, least: Lanes) -> Lanes:
    return maximum(binade(scale) / _FRACTIONS, least)


@kernel
def _encode(
    blocks: np.ndarray,
    importance: np.ndarray,
    grid: Grid,
    least_share: float,
    trials: int,
    least_scale: float,
    greatest_scale: float,
    codes: np.ndarray,
    scales: np.ndarray,
) -> None:
    count, size = blocks.shape
    x, w = new_tile(MAX_BLOCK), new_tile(MAX_BLOCK)
    for first in range(0, count, LANES):
        tiles.load_blocks(blocks, first, x)
        unit = tiles.normalize(x, size, least_scale)
        tiles.weigh(x, importance, first, tiles.EMPHASIS, w)
        natural, finest = magnitude(tiles.signed_peak(x, size)) / grid.highest, least_scale / unit
        # A peak that no scale reaches gets one that cannot be stored.
        greatest = maximum(natural, greatest_scale / unit)
        spacing = _spacing(natural * least_share, finest)
        scale = where(natural < greatest, floor(natural * least_share / spacing) * spacing, natural)
        best, least = splat(0.0), splat(np.inf)
        for _ in range(trials):
            error = error_at(x, w, size, grid, scale)
            best, least = where(error < least, scale, best), minimum(error, least)
            scale = minimum(scale + _spacing(scale, finest), greatest)
        to_codes(x, size, grid, best)
        tiles.store_factor(scales, 0, first, best * unit)
        tiles.store_codes(codes, first, size, x)
