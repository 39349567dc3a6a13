"""Whether two implementations gave the same result."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from qbench import _arrays
from qbench.tensor import QTensor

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


def check(found: Snapshot, expected: Snapshot, tolerance: float | None) -> float:
    """The largest NMSE among the values. Raises Mismatch if it is too large."""
    if found.keys() != expected.keys():
        raise Mismatch(f"it returns {', '.join(found) or 'nothing'}, not {', '.join(expected)}")
    worst = 0.0
    for place, reference in expected.items():
        values = found[place]
        if values.shape != reference.shape:
            raise Mismatch(f"{place} has the shape {values.shape}, not {reference.shape}")
        bound = max(map(_tolerance, (values.dtype, reference.dtype))) if tolerance is None else tolerance
        if not bound or values.dtype.kind in "OSUMm" or reference.dtype.kind in "OSUMm":
            if not np.array_equal(values, reference, equal_nan=values.dtype.kind in "fc"):
                raise Mismatch(f"{place} differs")
        elif (error := _nmse(values, reference)) > bound:
            raise Mismatch(f"{place} has an NMSE of {error:.1e}, above {bound:.0e}")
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
    if isinstance(part, QTensor):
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


def _nmse(found: np.ndarray, exact: np.ndarray) -> float:
    """Infinite unless both have the same NaNs and infinities in the same places."""
    wide = np.complex128 if "c" in (found.dtype.kind, exact.dtype.kind) else np.float64
    found, exact = found.reshape(-1), exact.reshape(-1)
    error = size = 0.0
    for start in range(0, len(exact), _CHUNK):
        a, b = (each[start : start + _CHUNK].astype(wide) for each in (found, exact))
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                return math.inf
            a, b = a[finite], b[finite]
        # Scaled first, so that the squares of huge or tiny values stay in range.
        if peak := float(max(np.abs(a).max(initial=0), np.abs(b).max(initial=0))):
            a, b = a / peak, b / peak
            error = math.hypot(error, peak * math.sqrt(np.square(np.abs(a - b)).sum()))
            size = math.hypot(size, peak * math.sqrt(np.square(np.abs(b)).sum()))
    ratio = error / size if size else math.inf if error else 0.0
    return ratio * ratio
