"""The search for weight = scale * code, where a block is one group and its scale is E8M0."""

from __future__ import annotations

import math

import numpy as np

from qbench_kernels.formats.search import tiles
from qbench_kernels.formats.search.lanes import LANES, minimum, new_tile, splat, where
from qbench_kernels.formats.search.symmetric import error_at, to_codes
from qbench_kernels.formats.search.tiles import MAX_BLOCK
from qbench_kernels.formats.search.values import Grid, code_grid
from qbench_kernels.jit import kernel
from qbench_kernels.planes import Planes

_BIAS = 127


def encode(weights: np.ndarray, importance: np.ndarray | None, planes: Planes) -> None:
    scheme, scales = planes.scheme, tiles.new_factors(planes)
    # The natural scale puts the peak in the binade of the highest code. Clipping more pays only
    # where the peak is unimportant.
    natural = 2.0 ** -math.floor(math.log2(max(scheme.codes.values)))
    trials = natural * np.array([1, 2] if importance is None else [1, 2, 0.5])
    _encode(
        tiles.as_blocks(weights, planes),
        tiles.importance_blocks(importance, planes),
        code_grid(scheme.codes),
        trials,
        2.0 ** (scheme.exponent - _BIAS) / trials.min(),
        planes["codes"],
        scales,
    )
    powers = np.frexp(scales[0, :-LANES])[1] - 1
    planes["block_scales"].reshape(-1)[:] = (powers + _BIAS - scheme.exponent).clip(0)


@kernel
def _encode(
    blocks: np.ndarray,
    importance: np.ndarray,
    grid: Grid,
    trials: np.ndarray,
    least_unit: float,
    codes: np.ndarray,
    scales: np.ndarray,
) -> None:
    count, size = blocks.shape
    x, w = new_tile(MAX_BLOCK), new_tile(MAX_BLOCK)
    for first in range(0, count, LANES):
        tiles.load_blocks(blocks, first, x)
        unit = tiles.normalize(x, size, least_unit)
        tiles.weigh(x, importance, first, 0.0, w)
        best, least = splat(0.0), splat(np.inf)
        for trial in range(len(trials)):
            scale = splat(trials[trial])
            # Next to float32's limit, rounding a weight up could make it infinite.
            error = where(scale * grid.highest * unit < np.inf, error_at(x, w, size, grid, scale), np.inf)
            best, least = where(error < least, scale, best), minimum(error, least)
        to_codes(x, size, grid, best)
        tiles.store_factor(scales, 0, first, best * unit)
        tiles.store_codes(codes, first, size, x)
