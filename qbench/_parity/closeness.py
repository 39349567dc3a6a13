"""Checking a product, element by element, against float64."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from qbench import _arrays
from qbench._checks import check_bias, check_product
from qbench._parity.bound import Bound, Rows
from qbench.tensor import QTensor
from qbench_kernels.formats import BY_NAME

_CHUNK_WEIGHTS = 1 << 20


def assert_matmul_close(y: Any, x: Any, w: QTensor, precision: str = "float", *, bias: Any = None) -> None:
    """Raise an AssertionError unless each element of `y` is that of `x @ W.T + bias`, within a bound.

    `x` is (..., cols) and `y` (..., rows), from NumPy or torch. Precision "float" allows for float32 sums in
    any order, and "int8" also for activations that are quantized to 8 bits in blocks of any size.
    """
    __tracebackhide__ = True
    check_product(x, w, None, precision)
    if bias is not None:
        check_bias(bias, w)
    x, (rows, cols) = _arrays.as_numpy(x, "x"), w.shape
    case = describe(w, x, precision)
    y = _checked_result(y, (*x.shape[:-1], rows), case)
    tokens = x.astype(np.float64).reshape(-1, cols)
    if not np.isfinite(tokens).all():
        raise ValueError("x has an infinity or a NaN, so its product has no value to compare with")
    if not y.size:
        return

    fmt = BY_NAME[w.format]
    added = np.zeros(rows) if bias is None else _arrays.as_numpy(bias, "bias").astype(np.float64)
    types = [ml_dtypes.finfo(each.dtype.type) for each in (x, y) if each.itemsize == 2]
    bound_of = Bound(tokens, fmt.scheme.group_size, precision, max(types, key=_epsilon, default=None))
    found, largest = y.reshape(-1, rows), float(ml_dtypes.finfo(y.dtype.type).max)
    wrong, first, chunk_rows = 0, "", max(1, _CHUNK_WEIGHTS // cols)
    for start in range(0, rows, chunk_rows):
        chunk = slice(start, min(start + chunk_rows, rows))
        with np.errstate(invalid="ignore"):
            weights = Rows.of(fmt.to_planes(w._storage.raw(chunk)))
        if not np.isfinite(weights.offsets).all():
            raise ValueError("w has a scale that is not finite, so its product has no value to compare with")
        exact, values = tokens @ weights.values.T + added[chunk], found[:, chunk].astype(np.float64)
        # An infinity stands for any number beyond the type's largest.
        overflowed = np.maximum(largest - np.sign(values) * exact, 0)
        errors = np.where(np.isinf(values), overflowed, np.abs(values - exact))
        bound = bound_of(weights, added[chunk], exact, errors)
        is_wrong = ~(errors <= bound)
        if is_wrong.any() and not wrong:
            at = token, row = tuple(np.argwhere(is_wrong)[0])
            index = ", ".join(map(str, (*np.unravel_index(token, x.shape[:-1]), start + row)))
            first = (
                f"y[{index}] is {values[at]:.9g}, not {exact[at]:.9g}: "
                f"off by {abs(values[at] - exact[at]):.3g}, where {bound[at]:.3g} is allowed"
                + _lone_term(tokens[token], weights.values[row], start + row, values[at] - added[start + row])
            )
        wrong += int(is_wrong.sum())
    if wrong:
        raise AssertionError(f"{case}: {wrong} of {y.size} elements are wrong. {first}")


def describe(w: QTensor, x: np.ndarray, precision: str) -> str:
    return f"{w.format} weights of shape {w.shape}, x of shape {x.shape}, precision {precision!r}"


def _checked_result(y: Any, shape: tuple[int, ...], case: str) -> np.ndarray:
    __tracebackhide__ = True
    try:
        _arrays.check_floats(y, "the result")
    except TypeError as error:
        raise AssertionError(f"{case}: {error}") from None
    if tuple(y.shape) != shape:
        raise AssertionError(f"{case}: the result has the shape {tuple(y.shape)}, not {shape}")
    return _arrays.as_numpy(y, "y")


def _epsilon(info: np.finfo) -> float:
    return float(info.eps)


def _lone_term(token: np.ndarray, weights: np.ndarray, row: int, found: float) -> str:
    """A token with one value reads one weight."""
    if np.count_nonzero(token) != 1:
        return ""
    col = np.flatnonzero(token)[0]
    return f". It reads only W[{row}, {col}], which is {weights[col]:.6g}, as {found / token[col]:.6g}"
