"""Planes to float32: the one decoder, which serves every format."""

from __future__ import annotations

import functools

import numpy as np

from qbench_kernels.jit import device_function, kernel
from qbench_kernels.planes import Levels, Planes, scale_values


def decode(planes: Planes, out: np.ndarray) -> None:
    """Write the weights to `out`, a contiguous float32 array of the planes' shape."""
    scheme = planes.scheme
    scales = _factors(planes, "scales", scheme.group_scales, scheme.exponent)
    mins = np.empty(0, np.float32)
    if scheme.min_sign:
        mins = _factors(planes, "mins", scheme.group_mins, 0) * np.float32(scheme.min_sign)
    codes, offset = planes["codes"].reshape(-1), scheme.codes.offset
    if scheme.codes.table:
        codes, offset = _look_up(_pair_table(scheme.codes), codes.view(np.uint16)).view(np.uint8), 128
    _decode(codes, np.float32(offset), scheme.group_size, scales, mins, out.reshape(-1))


@functools.cache
def _pair_table(levels: Levels) -> np.ndarray:
    """For two codes read as one uint16, their two values plus 128."""
    values = np.resize(np.array(levels.values) + 128, 256).astype(np.uint8)
    return values[np.arange(16 << 8, dtype=np.uint16).view(np.uint8)].view(np.uint16)


def _factors(planes: Planes, kind: str, levels: Levels | None, exponent: int) -> np.ndarray:
    """Each group's scale or min. The products are exact."""
    factors = scale_values(planes.scheme.scale_type, exponent).take(planes[f"block_{kind}"])
    if levels is None:
        return factors.repeat(planes.scheme.groups)
    with np.errstate(invalid="ignore"):
        return (factors * np.array(levels.values, np.float32).take(planes[f"group_{kind}"])).reshape(-1)


@kernel
def _look_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    found = np.empty_like(indices)
    for i in range(len(indices)):
        found[i] = table[indices[i]]
    return found


@kernel
def _decode(
    codes: np.ndarray, offset: np.float32, size: int, scales: np.ndarray, mins: np.ndarray, out: np.ndarray
) -> None:
    # A constant length lets LLVM vectorize a group.
    if size == 16:
        _decode_groups(codes, offset, np.uint64(16), scales, mins, out)
    else:
        _decode_groups(codes, offset, np.uint64(32), scales, mins, out)


@device_function
def _decode_groups(
    codes: np.ndarray,
    offset: np.float32,
    size: np.uint64,
    scales: np.ndarray,
    mins: np.ndarray,
    out: np.ndarray,
) -> None:
    for group in range(np.uint64(len(scales))):
        scale = scales[group]
        # Adding -0.0 changes nothing, not even a zero's sign.
        low = mins[group] if len(mins) else np.float32(-0.0)
        for i in range(size):
            out[group * size + i] = (np.float32(codes[group * size + i]) - offset) * scale + low
