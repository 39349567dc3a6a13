"""Floats to GGUF block bytes."""

from __future__ import annotations

import numpy as np

from qbench_kernels.formats.format import Format
from qbench_kernels.planes import Planes, scale_values
from qbench_kernels.threads import for_each_slab


def encode(fmt: Format, weights: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
    """From (rows, cols) floats of any type and strides to uint8 (rows, row bytes).

    `cols` is a whole number of blocks. `importance` is finite, non-negative float32 (cols,).
    """
    encoder = fmt.encoder
    if encoder is None:
        raise ValueError(f"{fmt.name} has no encoder: its weights can only be loaded from bytes")
    rows, cols = weights.shape
    raw = np.empty((rows, fmt.row_bytes(cols)), np.uint8)

    def work(slab: slice) -> None:
        with np.errstate(all="ignore"):
            values = np.require(weights[slab], np.float32, "CA")
            if not np.isfinite(values).all():
                raise ValueError("weights hold NaN or infinity")
            planes = Planes.zeros(fmt.scheme, len(values), cols)
            encoder(values, importance, planes)
        for name in {"block_scales", "block_mins"} & planes.arrays.keys():
            if not np.isfinite(scale_values(fmt.scheme.scale_type)[planes[name]]).all():
                raise ValueError(f"weights are too large for {fmt.name}'s fp16 scales")
        raw[slab] = fmt.from_planes(planes)

    for_each_slab(work, rows, cols)
    return raw
