"""Floats to GGUF block bytes."""

from __future__ import annotations

import numpy as np

from qbench_kernels.codegen.threads import for_each_chunk
from qbench_kernels.formats.format import Format
from qbench_kernels.planes import UE4M3_NAN, Planes, ScaleType, scale_values


def encode(fmt: Format, weights: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
    """From (rows, cols) floats of any type and strides to uint8 (rows, row bytes).

    `cols` is a whole number of blocks. `importance` is finite, non-negative float32 (cols,).
    """
    rows, cols = weights.shape
    raw = np.empty((rows, fmt.row_bytes(cols)), np.uint8)

    def work(chunk: slice) -> None:
        with np.errstate(all="ignore"):  # overflow is reported below, with its place
            values = np.require(weights[chunk], np.float32, ["C", "A", "E"])
            _check_finite(values, weights, chunk.start)
            planes = Planes.zeros(fmt.scheme, len(values), cols)
            fmt.encoder(values, importance, planes)
        _check_scales(fmt, planes, values, chunk.start)
        raw[chunk] = fmt.from_planes(planes)

    for_each_chunk(work, rows, cols)
    return raw


def _check_finite(values: np.ndarray, weights: np.ndarray, first_row: int) -> None:
    finite = np.isfinite(values)
    if finite.all():
        return
    row, col = divmod(int(finite.argmin()), values.shape[1])
    value, place = weights[first_row + row, col], f"row {first_row + row}, column {col}"
    if np.isfinite(value):
        raise ValueError(f"the weight {value} at {place} is too large for float32")
    raise ValueError(f"weights must be finite, but {place} is {'NaN' if np.isnan(value) else 'infinity'}")


def _check_scales(fmt: Format, planes: Planes, values: np.ndarray, first_row: int) -> None:
    scale_type, size = fmt.scheme.scale_type, fmt.scheme.block_size
    for name in ("block_scales", "block_mins") if fmt.scheme.min_sign else ("block_scales",):
        finite = np.isfinite(scale_values(scale_type, fmt.scheme.exponent).take(planes[name]))
        if scale_type is ScaleType.UE4M3:
            finite &= planes[name] != UE4M3_NAN
        if not finite.all():
            row, start = divmod(int(finite.argmin()) * size, values.shape[1])
            col = start + int(np.abs(values[row, start : start + size]).argmax())
            raise ValueError(
                f"the weight {values[row, col]:g} at row {first_row + row}, column {col} is too large "
                f"for {fmt.name}'s {scale_type.name.lower()} scales"
            )
