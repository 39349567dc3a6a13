"""Metadata values to bytes. NumPy's values keep their type, and Python's get llama.cpp's usual one."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from qbench.gguf import _spec

_NUMBER_KINDS = {dtype: kind for kind, dtype in _spec.NUMBERS.items()}
_SCALAR_INTEGERS = (np.uint32, np.int32, np.uint64, np.int64)
_ARRAY_INTEGERS = (np.int32, np.uint32, np.int64, np.uint64)


def encode_string(text: str | bytes, limit: int = _spec.MAX_STRING_BYTES) -> bytes:
    data = text.encode("utf-8", _spec.TEXT_ERRORS) if isinstance(text, str) else text
    if len(data) > limit:
        raise ValueError(f"{len(data):,} bytes of text are past the limit of {limit:,}")
    return struct.pack("<Q", len(data)) + data


def encode_value(value: Any) -> bytes:
    """The type's number, then the value."""
    if isinstance(value, str | bytes):
        return struct.pack("<I", _spec.STRING) + encode_string(value)
    if _is_array(value):
        return struct.pack("<I", _spec.ARRAY) + _encode_array(value, 1)
    kind, data = _encode_numbers(
        _typed([value[()] if isinstance(value, np.ndarray) else value], _SCALAR_INTEGERS)
    )
    return struct.pack("<I", kind) + data


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _encode_array(items: Any, depth: int) -> bytes:
    if depth > _spec.MAX_NESTING:
        raise ValueError(f"arrays nest past the limit of {_spec.MAX_NESTING} levels")
    if len(items) > _spec.MAX_ARRAY_ITEMS:
        raise ValueError(f"{len(items):,} items are past the limit of {_spec.MAX_ARRAY_ITEMS:,}")
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind not in "OSTU":
        kind, data = _encode_numbers(items)
    elif isinstance(items, _spec.EmptyArrayOfArrays) and not items:
        kind, data = _spec.ARRAY, b""
    elif all(isinstance(item, str | bytes) for item in items):
        kind, data = _spec.STRING, b"".join(map(encode_string, items))
    elif all(map(_is_array, items)):
        kind, data = _spec.ARRAY, b"".join(_encode_array(item, depth + 1) for item in items)
    else:
        kind, data = _encode_numbers(_typed(list(items), _ARRAY_INTEGERS))
    return struct.pack("<IQ", kind, len(items)) + data


def _encode_numbers(numbers: np.ndarray) -> tuple[int, bytes]:
    dtype = numbers.dtype.newbyteorder("<")
    if dtype not in _NUMBER_KINDS:
        raise TypeError(f"GGUF metadata has no type {numbers.dtype}")
    return _NUMBER_KINDS[dtype], numbers.astype(dtype).tobytes()


def _typed(items: list[Any], integer_types: tuple[type[np.integer], ...]) -> np.ndarray:
    types = set(map(type, items))
    if len(types) == 1 and isinstance(items[0], bool | np.generic):
        return np.array(items)
    if all(issubclass(kind, int) and kind is not bool for kind in types):
        for dtype in integer_types:
            if np.iinfo(dtype).min <= min(items) and max(items) <= np.iinfo(dtype).max:
                return np.array(items, dtype)
        raise ValueError("an integer does not fit in 64 bits")
    if types <= {int, float}:
        wide = np.array(items, np.float64)
        with np.errstate(over="ignore"):
            narrow = wide.astype(np.float32)
        vanishes = (np.isinf(narrow) != np.isinf(wide)) | ((narrow == 0) != (wide == 0))
        return wide if vanishes.any() else narrow
    names = " and ".join(sorted(kind.__name__ for kind in types))
    raise TypeError(f"a value is text, a number, a bool, or a list of one kind of those, not {names}")
