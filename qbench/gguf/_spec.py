"""What the reader and the writer agree on: GGUF's type numbers, and the limits on a file."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from qbench_kernels.formats import BY_NAME
from qbench_kernels.formats.format import Format

MAGIC = b"GGUF"
VERSIONS = (2, 3)
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32
# Vocabularies do hold bytes that are not UTF-8. As surrogates, they survive a round trip.
TEXT_ERRORS = "surrogateescape"
QUANTIZATION_VERSION = 2  # of ggml's block layouts

MAX_ENTRIES = 1 << 20  # tensors, and metadata keys
MAX_NAME_BYTES = (1 << 16) - 1
MAX_STRING_BYTES = 1 << 28
MAX_ARRAY_ITEMS = 1 << 24
MAX_NESTING = 16
MAX_DIMENSIONS = 5
MAX_ELEMENTS = 1 << 48
MAX_ALIGNMENT = 1 << 30

STRING, ARRAY = 8, 9
NUMBERS: dict[int, np.dtype] = {
    number: np.dtype(code)
    for number, code in zip(
        (0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12),
        ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?", "<u8", "<i8", "<f8"),
        strict=True,
    )
}


class EmptyArrayOfArrays(list[Any]):
    """An empty list that remembers its item type. A plain empty list is an array of strings."""


@dataclass(frozen=True)
class Plain:
    """A tensor type without blocks, which answers the same questions as a Format."""

    name: str
    type_id: int
    dtype_name: str
    block_size = 1

    @functools.cached_property
    def dtype(self) -> np.dtype:
        if self.name == "bf16":
            import ml_dtypes  # only here, since it can take half a second

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self.dtype_name)

    def row_bytes(self, cols: int) -> int:
        return cols * (2 if self.name == "bf16" else self.dtype.itemsize)


TensorType = Plain | Format

PLAIN = {
    name: Plain(name, type_id, dtype)
    for name, type_id, dtype in (
        ("f32", 0, "float32"),
        ("f16", 1, "float16"),
        ("i8", 24, "int8"),
        ("i16", 25, "int16"),
        ("i32", 26, "int32"),
        ("i64", 27, "int64"),
        ("f64", 28, "float64"),
        ("bf16", 30, "bfloat16"),
    )
}
FLOATS = ("f32", "f16", "bf16", "f64")
TYPES_BY_NAME: dict[str, TensorType] = {**PLAIN, **BY_NAME}
TENSOR_TYPES = {kind.type_id: kind for kind in TYPES_BY_NAME.values()}


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a tensor whose leading dimensions are flattened."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def size_in_bytes(kind: TensorType, shape: tuple[int, ...]) -> int:
    rows, cols = as_matrix(shape)
    return rows * kind.row_bytes(cols)


def alignment_of(metadata: dict[str, Any]) -> int:
    value = metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 < value <= MAX_ALIGNMENT:
        raise ValueError(f"{ALIGNMENT_KEY} must be an integer from 1 to {MAX_ALIGNMENT}, not {value!r:.40}")
    return int(value)
