"""How far an element of x @ W.T may lie from its float64 value. docs/kernels.md has the derivation.

Each source of error has a worst case, which is tight for a token with few values. For a long dense token
the worst case would let a wrong kernel pass, so independent errors are added as squares instead.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qbench._parity import loud
from qbench_kernels.planes import Planes, Scheme, scale_values

TOP_CODE = 127
SMALLEST_BLOCK = 16  # of activations; every other is a multiple of it

_ROUNDOFF = 2.0**-24  # of float32
_UNDERFLOW = 2.0**-126  # float32's smallest normal number, below which a kernel may flush to zero
_HALF_ROUNDOFF, _HALF_UNDERFLOW = 2.0**-11, 2.0**-25
_PRODUCT_ROUNDINGS = 8  # in one term: decoding the weight, scaling the activation, and their product
_DEVIATIONS = 4  # of an error's limit, which is 6.9 standard deviations of one that is uniform within it


def zero_point(scheme: Scheme) -> int:
    return scheme.codes.offset if scheme.codes.bits < 8 else 0  # bytes are stored with their sign


@dataclass(frozen=True)
class Rows:
    """Some rows of weights in float64. A kernel may compute each as `(value + offset) - offset`."""

    values: np.ndarray  # (rows, cols)
    offsets: np.ndarray  # (rows, groups): what a min or a zero point takes away

    @classmethod
    def of(cls, planes: Planes) -> Rows:
        scheme = planes.scheme

        def per_group(name: str, exponent: int) -> np.ndarray:
            block = scale_values(scheme.scale_type, exponent)[planes[f"block_{name}"]].astype(np.float64)
            levels = getattr(scheme, f"group_{name}")
            group = np.array(levels.values)[planes[f"group_{name}"]] if levels else np.ones(scheme.groups)
            return (block * group).reshape(len(block), -1)

        scales = per_group("scales", scheme.exponent)
        mins = scheme.min_sign * per_group("mins", 0) if scheme.min_sign else np.zeros_like(scales)
        values = np.array(scheme.codes.values, np.float64)[planes["codes"]].reshape(*scales.shape, -1)
        values *= scales[..., None]
        values += mins[..., None]
        return cls(values.reshape(planes.shape), zero_point(scheme) * scales - mins)

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.offsets.shape[1]

    @functools.cached_property
    def shifted(self) -> np.ndarray:
        return self.values + self.offsets.repeat(self.group_size, axis=1)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The most that an error in an activation is multiplied by."""
        return np.maximum(np.abs(self.values), np.abs(self.shifted))


class Bound:
    """The bound for finite float64 tokens `x`. `narrow` is the `finfo` of a 16-bit type in use, if any."""

    def __init__(self, x: np.ndarray, group_size: int, precision: str, narrow: np.finfo | None) -> None:
        self._x, self._is_int8, self._narrow = x, precision == "int8", narrow
        self._group_size = group_size
        self._terms = np.count_nonzero(x, axis=1)[:, None]
        # Equal activations may all round the same way, so only distinct ones count as independent.
        repeats = (np.unique(np.abs(token[token != 0]), return_counts=True)[1] for token in x)
        self._spread = np.array([np.linalg.norm(counts) for counts in repeats])[:, None]
        self._magnitudes = np.abs(x)
        if self._is_int8:
            self._half_step = self._magnitudes.max(axis=1, keepdims=True) / TOP_CODE / 2
            self._our_moves = _moves_with_loud_values_apart(x)
            of_codes, self._scale_errors = _quantization_errors(x)
            self._code_errors = np.maximum(of_codes, np.abs(self._our_moves))
            self._sum_errors = self._errors_of_sums()
            self._magnitudes = self._magnitudes + self._code_errors

    def __call__(self, rows: Rows, bias: np.ndarray, exact: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """(tokens, rows). A costly part is left out if the `errors` are within the bound without it."""
        offsets = np.abs(rows.offsets)
        summed = self._magnitudes @ rows.sizes.T + self._by_group(self._magnitudes) @ offsets.T + np.abs(bias)
        bound = self._of_float32(rows, summed, exact)
        if self._narrow:
            bound += self._of_16_bits(self._narrow, rows, summed, exact)
        if not self._is_int8:
            return bound
        bound += self._scale_errors @ rows.sizes.T + self._sum_errors @ offsets.T
        worst = self._code_errors @ rows.sizes.T
        likely = _DEVIATIONS * self._half_step * np.sqrt((self._x != 0) @ np.square(rows.sizes).T)
        if (errors > bound + np.minimum(worst, likely)).any():
            likely += self._drift_of_codes(rows)
        return bound + np.minimum(worst, likely)

    def _of_float32(self, rows: Rows, summed: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """No partial sum is above (summed + |exact|) / 2, in any order."""
        additions = np.minimum(self._terms * summed, 2 * self._spread * summed + self._terms * np.abs(exact))
        flushed = _UNDERFLOW * self._terms * (1 + TOP_CODE * rows.sizes.max(axis=1))
        return _ROUNDOFF * (_PRODUCT_ROUNDINGS * summed + additions) + flushed

    def _of_16_bits(self, narrow: np.finfo, rows: Rows, summed: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """Activations, scales, weights and results may each be rounded to the type."""
        roundoff, underflow = float(narrow.eps) / 2, float(narrow.smallest_subnormal) / 2
        # A scale's rounding is shared by its group.
        independent = np.sqrt(self._group_size * np.square(self._x) @ np.square(rows.sizes).T)
        operands = np.minimum(3 * summed, _DEVIATIONS * independent + 3 * np.abs(exact))
        lost = np.minimum(self._magnitudes, underflow) @ rows.sizes.T
        lost += underflow * (1 + self._magnitudes.sum(axis=1, keepdims=True))
        return roundoff * (operands + np.abs(exact)) + lost

    def _errors_of_sums(self) -> np.ndarray:
        """Offsets are multiplied by each group's sum of activations, which ggml holds in float16."""
        sums, doubt = self._by_group(self._x), self._by_group(self._code_errors + self._scale_errors)
        return np.where((doubt == 0) & _fits_half(sums), 0, _half_error(np.abs(sums) + doubt))

    def _drift_of_codes(self, rows: Rows) -> np.ndarray:
        """Errors are not independent if, say, an outlier rounds all else to zero. So try each quantizer."""
        drift = np.zeros((len(self._x), len(rows.values)))
        for moved in self._moves():
            direct, of_offsets = moved @ rows.values.T, self._by_group(moved) @ rows.offsets.T
            drift = np.maximum(drift, np.maximum(np.abs(direct), np.abs(direct + of_offsets)))
        return drift

    def _moves(self) -> Iterator[np.ndarray]:
        """How far the activations move in our kernels, and in plain blocks of each size."""
        yield self._our_moves
        cols = self._x.shape[1]
        for size in {min(SMALLEST_BLOCK << doublings, cols) for doublings in range(cols.bit_length())}:
            peaks = np.maximum.reduceat(np.abs(self._x), np.arange(0, cols, size), axis=1)
            steps = np.where(peaks, peaks / TOP_CODE, 1).repeat(size, axis=1)[:, :cols]
            yield np.rint(self._x / steps) * steps - self._x

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), -1, self._group_size).sum(axis=2)


def _moves_with_loud_values_apart(x: np.ndarray) -> np.ndarray:
    """A loud peak sets no step, so its neighbours may move where no plain block would move them."""
    largest = np.finfo(np.float32).max
    held = x.clip(-largest, largest).astype(np.float32)
    return loud.rounded(held) - held


def _quantization_errors(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The most that each activation moves by becoming a code, and by a float16 scale, in any plain blocks."""
    sizes = np.abs(x)
    peak = sizes.max(axis=1, keepdims=True)
    step = np.where(peak, peak / TOP_CODE, 1)
    # Beside the token's peak, the step is known. Elsewhere it depends on the blocks, and is no larger.
    is_known = (sizes.reshape(len(x), -1, SMALLEST_BLOCK).max(axis=2) == peak).repeat(SMALLEST_BLOCK, axis=1)
    of_codes = np.where(is_known, np.abs(np.rint(sizes / step) * step - sizes), np.minimum(sizes, step / 2))
    held = sizes + of_codes
    of_scales = _HALF_ROUNDOFF * held + np.minimum(held, TOP_CODE * _HALF_UNDERFLOW)
    return of_codes, np.where(is_known & _fits_half(step), 0, of_scales)


def _half_error(sizes: np.ndarray) -> np.ndarray:
    return _HALF_ROUNDOFF * sizes + np.minimum(sizes, _HALF_UNDERFLOW)


def _fits_half(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(np.float16) == values
