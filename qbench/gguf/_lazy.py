"""Tensors that are read a few rows at a time, and rearranged without being read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qbench import _arrays
from qbench.gguf import _spec
from qbench.gguf._mapped import release
from qbench.gguf._writer import type_of
from qbench.tensor import QTensor, quantize


@dataclass(frozen=True)
class LazyTensor:
    name: str
    type: _spec.TensorType
    shape: tuple[int, ...]
    # Some rows of the flattened matrix, as they are stored: numbers, or the bytes of blocks.
    read: Callable[[slice], np.ndarray]

    @classmethod
    def of(cls, name: str, tensor: Any) -> LazyTensor:
        """A QTensor, a NumPy array or a torch tensor."""
        read = tensor._storage.raw if isinstance(tensor, QTensor) else functools.partial(_copy_rows, tensor)
        return cls(name, type_of(tensor), tuple(tensor.shape), read)

    @property
    def rows(self) -> int:
        return _spec.as_matrix(self.shape)[0]

    def floats(self, stored: np.ndarray) -> np.ndarray:
        """What `read` has given, as float32."""
        if isinstance(self.type, _spec.Plain):
            return stored.astype(np.float32, copy=False)
        return QTensor.from_bytes(stored, self.type.name, (len(stored), self.shape[-1])).dequantize()

    def converted(self, stored: np.ndarray, kind: _spec.TensorType, importance: Any = None) -> np.ndarray:
        """What `read` has given, as this type stores it."""
        if kind is self.type:
            if kind.name in _spec.FLOATS and not np.isfinite(stored).all():
                raise ValueError("it holds NaN or infinity")
            return stored
        with np.errstate(over="ignore", invalid="ignore"):  # reported below
            weights = self.floats(stored)
            if not isinstance(kind, _spec.Plain):
                return quantize(weights, kind.name, importance=importance)._storage.raw(
                    slice(0, len(weights))
                )
            numbers = weights.astype(kind.dtype)
            if not (finite := np.isfinite(numbers)).all():
                raise ValueError(f"{kind.name} cannot hold its weight {weights[~finite][0]:g}")
        return numbers

    def whole(self) -> np.ndarray:
        return self.floats(self.read(slice(0, self.rows))).reshape(self.shape)

    def picked(self, numbers: np.ndarray) -> LazyTensor:
        """These rows of the flattened matrix, in the shape of `numbers`."""

        def read(rows: slice) -> np.ndarray:
            wanted = numbers.reshape(-1)[rows]
            return self.read(slice(int(wanted.min()), int(wanted.max()) + 1))[wanted - wanted.min()]

        return LazyTensor(self.name, self.type, (*numbers.shape, self.shape[-1]), read)

    def numbered_rows(self) -> np.ndarray:
        return np.arange(self.rows).reshape(self.shape[:-1])


def by_first_axis(
    shape: tuple[int, ...], read: Callable[[slice], np.ndarray]
) -> Callable[[slice], np.ndarray]:
    """A reader of rows, from one that takes a slice of the first dimension."""
    if len(shape) < 2:
        return lambda rows: read(slice(None)).reshape(1, -1)
    each = math.prod(shape[1:-1])

    def read_rows(rows: slice) -> np.ndarray:
        first = rows.start // each
        found = read(slice(first, -(-rows.stop // each)))
        return found.reshape(-1, found.shape[-1])[rows.start - first * each : rows.stop - first * each]

    return read_rows


def transposed(stack: LazyTensor) -> LazyTensor:
    """A stack of float matrices, with each one transposed."""
    count, rows, cols = stack.shape

    def read(some: slice) -> np.ndarray:
        return stack.read(slice(some.start * rows, some.stop * rows)).reshape(-1, rows, cols).swapaxes(1, 2)

    return LazyTensor(stack.name, stack.type, (count, cols, rows), by_first_axis((count, cols, rows), read))


def joined(tensors: Sequence[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    """The rows of each after those of the last. They have one type."""
    starts = np.cumsum([0, *(tensor.rows for tensor in tensors)]).tolist()

    def read(rows: slice) -> np.ndarray:
        pieces = [
            tensor.read(slice(max(rows.start - start, 0), min(rows.stop - start, tensor.rows)))
            for tensor, start in zip(tensors, starts, strict=False)
            if start < rows.stop and rows.start < start + tensor.rows
        ]
        return np.concatenate(pieces)

    return LazyTensor(tensors[0].name, tensors[0].type, shape, read)


def regrouped(stored: np.ndarray, groups: tuple[int, int]) -> np.ndarray:
    """Rows of a x b groups, as b x a. Where they are bytes, each group is whole blocks."""
    return stored.reshape(len(stored), *groups, -1).swapaxes(1, 2).reshape(stored.shape)


def can_regroup(kind: _spec.TensorType, cols: int, groups: tuple[int, int]) -> bool:
    return cols // math.prod(groups) % kind.block_size == 0


def _copy_rows(tensor: Any, rows: slice) -> np.ndarray:
    mapped = _arrays.as_numpy(tensor.reshape(_spec.as_matrix(tuple(tensor.shape)))[rows])
    copy = mapped.copy()
    release(mapped)
    return copy
