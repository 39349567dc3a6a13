"""Planes to float32: the one decoder, which serves every format."""

from __future__ import annotations

import functools

import numpy as np

from qbench_kernels.jit import kernel
from qbench_kernels.planes import Levels, Planes, scale_values

_RUN = 16  # the smallest group: a constant length lets LLVM vectorize the inner loop


def decode(planes: Planes, out: np.ndarray) -> None:
    """Write the weights to `out`, a contiguous float32 array of the planes' shape."""
    scheme = planes.scheme
    scales = _factors(planes, "scales", scheme.group_scales, scheme.exponent)
    mins = np.empty(0, np.float32)
    if scheme.min_sign:
        mins = _factors(planes, "mins", scheme.group_mins, 0) * np.float32(scheme.min_sign)
    table = np.array(scheme.codes.table or (), np.float32)
    codes = planes["codes"].reshape(-1)
    _decode(codes, table, np.float32(scheme.codes.offset), scales, mins, out.reshape(-1))


@functools.cache
def _level_values(levels: Levels) -> np.ndarray:
    return np.array(levels.values, np.float32)


def _factors(planes: Planes, kind: str, levels: Levels | None, exponent: int) -> np.ndarray:
    """Each group's scale or min, or each block's where groups have none. The products are exact."""
    factors = scale_values(planes.scheme.scale_type, exponent).take(planes[f"block_{kind}"])
    if levels:
        with np.errstate(invalid="ignore"):
            factors = factors * _level_values(levels).take(planes[f"group_{kind}"])
    return factors.reshape(-1)


@kernel
def _decode(
    codes: np.ndarray,
    table: np.ndarray,
    offset: np.float32,
    scales: np.ndarray,
    mins: np.ndarray,
    out: np.ndarray,
) -> None:
    runs = np.uint64(len(codes) // _RUN)
    runs_per_scale = runs // np.uint64(max(1, len(scales)))
    runs_per_min = runs // np.uint64(max(1, len(mins)))
    values = np.empty(_RUN, np.float32)
    for run in range(runs):
        start = run * np.uint64(_RUN)
        scale = scales[run // runs_per_scale]
        # Adding -0.0 changes nothing, not even a zero's sign.
        low = mins[run // runs_per_min] if len(mins) else np.float32(-0.0)
        if len(table):
            for i in range(_RUN):
                values[i] = table[codes[start + np.uint64(i)]]
        else:
            for i in range(_RUN):
                values[i] = np.float32(codes[start + np.uint64(i)]) - offset
        for i in range(_RUN):
            out[start + np.uint64(i)] = values[i] * scale + low
