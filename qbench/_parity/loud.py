"""How our CPU kernels round activations, to the bit. The rule is in docs/api.md."""

from __future__ import annotations

import numpy as np

_BLOCK, _MOST_LOUD = 256, 32
_DOUBLE = 1 << 23  # in a float32's bits, which serve as its logarithm
_TOP_CODE, _SMALLEST_PEAK = np.float32(127), np.float32(2.0**-119)


def loud_values(block: np.ndarray) -> np.ndarray:
    """Which values of a float32 (tokens, up to 256 columns) stay float."""
    sizes = np.abs(block).view(np.int32).astype(np.int64)
    halves = np.pad(sizes, ((0, 0), (0, _BLOCK - block.shape[1]))).reshape(-1, 2, 16, 8)
    peaks = halves.max(axis=2).reshape(-1, 16)
    while (is_far := peaks > _limit(peaks)[:, None] + _DOUBLE).any():
        peaks[is_far] = 0
    limit = _limit(peaks)
    while (too_many := (sizes > limit[:, None]).sum(axis=1) > _MOST_LOUD).any():
        limit += too_many * _DOUBLE
    return sizes > limit[:, None]


def _limit(peaks: np.ndarray) -> np.ndarray:
    return ((peaks >> 8).sum(axis=1) // np.maximum(1, np.count_nonzero(peaks, axis=1)) << 8) + _DOUBLE


def rounded(x: np.ndarray) -> np.ndarray:
    """x as the int8 kernels see it, in float64."""
    tokens, parts = np.asarray(x, np.float32).reshape(-1, np.shape(x)[-1]), []
    for block in np.split(tokens, range(_BLOCK, tokens.shape[1], _BLOCK), axis=1):
        quiet = np.where(is_loud := loud_values(block), np.float32(0), block)
        peak = np.maximum(np.abs(quiet).max(axis=1, keepdims=True), _SMALLEST_PEAK)
        codes = np.rint(quiet * (_TOP_CODE / peak))
        parts.append(np.where(is_loud, block, codes.astype(np.float64) * (peak / _TOP_CODE)))
    return np.hstack(parts).reshape(np.shape(x))
