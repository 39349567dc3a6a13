"""Softmax over the last axis, fused: a row is read from memory once and written once."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from qbench_kernels.operators.tasks import Task, floats_at

_ITEM_ELEMENTS = 1 << 14
_LOWEST = np.float32(-87.3)  # below this, exp is subnormal
_LOG2_E = np.float32(1 / np.log(2))
# ln 2 in two parts, the first so short that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = np.float32(355 / 512), np.float32(np.log(2) - 355 / 512)
# Adding this rounds to an integer, and leaves that integer plus float32's exponent bias in the low bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
# (exp(r) - 1 - r) / r² on ±ln(2)/2, the highest power first: NumPy's Chebyshev interpolant of degree 4.
_C4, _C3, _C2, _C1, _C0 = map(np.float32, (0.00139261761, 0.00836317307, 0.0416665547, 0.16666577, 0.5))


def softmax(x: np.ndarray) -> np.ndarray:
    """As torch's: a row with NaN or +infinity, or of -infinity alone, gives NaN."""
    if not isinstance(x, np.ndarray) or x.dtype != np.float32 or not x.ndim:
        raise TypeError("softmax takes a float32 array of at least one dimension")
    x = np.ascontiguousarray(x)
    y = np.empty_like(x)
    if x.size:
        rows, step = x.size // x.shape[-1], max(1, _ITEM_ELEMENTS // x.shape[-1])
        _rows.run(-(-rows // step), x.size, x, y, rows, x.shape[-1], step)
    return y


@numba.njit(fastmath={"contract"}, forceinline=True)
def _exp(x: np.float32) -> np.float32:
    """For x <= 0, without a call or a branch, so that a loop around it vectorizes."""
    rounded = np.float32(x * _LOG2_E + _ROUNDER)
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    near_one = ((((_C4 * r + _C3) * r + _C2) * r + _C1) * r + _C0) * (r * r) + r + np.float32(1)
    power_of_two = np.int32(rounded.view(np.int32) << 23).view(np.float32)
    result = near_one * power_of_two
    return np.float32(0) if x < _LOWEST else result


@numba.njit(forceinline=True)
def _ordered(bits: np.int32) -> np.int32:
    """Maps a float's bits to an integer of the same order, and back: an integer maximum vectorizes."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@numba.njit(fastmath={"reassoc"})
def _sum(values: Any, start: int, stop: int) -> np.float32:
    total = np.float32(0)
    for index in range(start, stop):
        total += values[index]
    return total


@Task
def _rows(arguments: Any, item: int, _: int) -> None:
    rows, cols, step = arguments[2], arguments[3], arguments[4]
    for row in range(item * step, min(rows, (item + 1) * step)):
        x, y = floats_at(arguments[0], row * cols), floats_at(arguments[1], row * cols)
        top = np.int32(-(2**31))
        for index in range(cols):
            top = max(top, _ordered(np.float32(x[index]).view(np.int32)))
        peak = np.int32(_ordered(top)).view(np.float32)
        for index in range(cols):
            y[index] = _exp(x[index] - peak)
        total = 0.0  # in float64 and in pieces, or a very long row would lose its small terms
        for start in range(0, cols, _ITEM_ELEMENTS):
            total += _sum(y, start, min(cols, start + _ITEM_ELEMENTS))
        inverse = np.float32(1 / total)
        for index in range(cols):
            y[index] *= inverse
