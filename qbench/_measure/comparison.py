"""Whether two implementations gave the same result."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from qbench import _arrays

# The NMSE that another order of rounding may cause, by the coarser type's size in bytes.
_TOLERANCES = {1: 1e-2, 2: 1e-3, 4: 1e-9}
_FLOAT16_TOLERANCE, _WIDEST_TOLERANCE = 1e-5, 1e-20
_CHUNK = 1 << 20

Snapshot = dict[str, np.ndarray]


class Mismatch(Exception):
    """The message says where, and by how much."""


def snapshot(result: Any, *, copy: bool = True) -> Snapshot:
    """The values in a result, by their place in it. A copy outlasts a buffer that others write to too."""
    return {place: np.array(_array(part)) if copy else _array(part) for place, part in parts(result)}


def check(found: Snapshot, expected: Snapshot, tolerance: float | None, *, metric: str = "NMSE") -> float:
    """The largest error among the values, by one of `_METRICS`. Raises Mismatch if it is too large.

    A tolerance of 0 asks for equal values, and None for the NMSE that their types allow.
    """
    if found.keys() != expected.keys():
        raise Mismatch(f"it returns {', '.join(found) or 'nothing'}, not {', '.join(expected) or 'nothing'}")
    worst = 0.0
    for place, reference in expected.items():
        values = found[place]
        if values.shape != reference.shape:
            raise Mismatch(f"{place} has the shape {values.shape}, not {reference.shape}")
        bound = max(map(_tolerance, (values.dtype, reference.dtype))) if tolerance is None else tolerance
        if not bound or values.dtype.kind in "OSUMm" or reference.dtype.kind in "OSUMm":
            if (
                (values != reference) & ((values == values) | (reference == reference))
            ).any():  # NaN matches NaN
                raise Mismatch(f"{place} differs")
        elif (error := _METRICS[metric](values, reference)) > bound:
            raise Mismatch(f"{place} has an {metric} of {error:.1e}, above {bound:.0e}")
        else:
            worst = max(worst, error)
    return worst


def parts(value: Any, place: str = "output") -> Iterator[tuple[str, Any]]:
    """What a result holds, through its containers, and the place of each part."""
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from parts(item, f"{place}[{key!r}]")
    elif isinstance(value, list | tuple) and not (value and all(map(_is_number, value))):
        for index, item in enumerate(value):
            yield from parts(item, f"{place}[{index}]")
    elif value is not None:
        yield place, value


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number)


def _array(part: Any) -> np.ndarray:
    if hasattr(part, "dequantize") and not _arrays.is_torch(part):  # a QTensor
        part = part.dequantize()
    if _arrays.is_torch(part):
        dense = part.detach().to_dense()
        return _arrays.as_numpy(dense.float() if "float8" in str(dense.dtype) else dense)
    if isinstance(part, bytes | bytearray):
        return np.frombuffer(part, np.uint8)
    return np.asarray(part.toarray() if hasattr(part, "toarray") else part)  # as SciPy's sparse types have


def _tolerance(dtype: np.dtype) -> float:
    if dtype.kind in "biu":
        return 0
    if dtype == np.float16:
        return _FLOAT16_TOLERANCE
    return _TOLERANCES.get(dtype.itemsize // (2 if dtype.kind == "c" else 1), _WIDEST_TOLERANCE)


def _finite_chunks(found: np.ndarray, exact: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray] | None]:
    """Both in double precision, or None where they do not have the same NaNs and infinities."""
    wide = np.complex128 if "c" in (found.dtype.kind, exact.dtype.kind) else np.float64
    found, exact = found.reshape(-1), exact.reshape(-1)
    for start in range(0, len(exact), _CHUNK):
        a, b = (each[start : start + _CHUNK].astype(wide) for each in (found, exact))
        if (finite := np.isfinite(a) & np.isfinite(b)).all():
            yield a, b
        else:
            yield (a[finite], b[finite]) if np.array_equal(a[~finite], b[~finite], equal_nan=True) else None


def _nmse(found: np.ndarray, exact: np.ndarray) -> float:
    error = size = 0.0
    for chunk in _finite_chunks(found, exact):
        if chunk is None:
            return math.inf
        # Scaled first, so that the squares of huge or tiny values stay in range.
        if peak := max(map(_peak, chunk)):
            a, b = (each / peak for each in chunk)
            error = math.hypot(error, peak * math.sqrt(np.square(np.abs(a - b)).sum()))
            size = math.hypot(size, peak * math.sqrt(np.square(np.abs(b)).sum()))
    return _ratio(error, size) * _ratio(error, size)


def _peak_error(found: np.ndarray, exact: np.ndarray) -> float:
    """The largest error, over the largest magnitude."""
    error = size = 0.0
    for chunk in _finite_chunks(found, exact):
        if chunk is None:
            return math.inf
        error, size = max(error, _peak(chunk[0] - chunk[1])), max(size, _peak(chunk[1]))
    return _ratio(error, size)


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0))


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


PEAK_ERROR = "error over the largest magnitude"
_METRICS = {"NMSE": _nmse, PEAK_ERROR: _peak_error}
