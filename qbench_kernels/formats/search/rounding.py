"""Encoders with no search, whose scale comes from a block's extremes.

Their bytes are GGML's, so each float32 operation and its order matter.
"""

from __future__ import annotations

import numpy as np

from qbench_kernels.formats.search import tiles
from qbench_kernels.formats.search.grids import clamp
from qbench_kernels.formats.search.lanes import (
    LANES,
    copysign,
    floor,
    magnitude,
    maximum,
    minimum,
    new_tile,
    splat,
    where,
)
from qbench_kernels.formats.search.tiles import MAX_BLOCK
from qbench_kernels.formats.search.values import Span, factor_span
from qbench_kernels.jit import kernel
from qbench_kernels.planes import Planes

_BELOW_HALF = 0.5 - 2.0**-25  # adding 0.5 itself would carry 0.49999997 up to one


def round_to_extremes(weights: np.ndarray, planes: Planes, *, balanced: bool = False) -> None:
    """With a min, the codes span the block. Without, its peak gets the lowest code.

    If `balanced`, the scale is positive instead, the lowest code is unused, and ties leave zero.
    """
    scales, mins = tiles.new_factors(planes), tiles.new_factors(planes)
    span, has_min = factor_span(planes.scheme.codes), bool(planes.scheme.min_sign)
    _round(tiles.as_blocks(weights, planes), span, has_min, balanced, planes["codes"], scales, mins)
    tiles.keep_factors(scales, planes, "scales")
    if has_min:
        tiles.keep_factors(mins, planes, "mins")


@kernel
def _round(
    blocks: np.ndarray,
    span: Span,
    has_min: bool,
    balanced: bool,
    codes: np.ndarray,
    scales: np.ndarray,
    mins: np.ndarray,
) -> None:
    count, size = blocks.shape
    x = new_tile(MAX_BLOCK)
    stored = Span(np.float32(0), span.highest - span.lowest, np.float32(0))
    for first in range(0, count, LANES):
        tiles.load_blocks(blocks, first, x)
        if has_min:
            low, high = x[0], x[0]
            for i in range(1, size):
                low, high = minimum(x[i], low), maximum(x[i], high)
            scale = (high - low) / span.highest
            tiles.store_factor(mins, 0, first, low)
        else:
            low, peak = splat(0.0), tiles.signed_peak(x, size)
            scale = magnitude(peak) / span.highest if balanced else peak / span.lowest
        tiles.store_factor(scales, 0, first, scale)
        inverse = 1.0 / scale
        inverse = where(magnitude(inverse) < np.inf, inverse, 0.0)
        for i in range(size):
            code = (x[i] - low) * inverse
            if balanced:
                code = copysign(floor(magnitude(code) + _BELOW_HALF), code)
            x[i] = clamp(stored, code + (0.5 - span.lowest))
        tiles.store_codes(codes, first, size, x)
