"""A model to quantize, whatever it is stored in: GGUF's metadata, and tensors that are read by rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qbench.gguf import _spec
from qbench.gguf._mapped import release
from qbench.gguf._reader import open_gguf
from qbench.tensor import QTensor


@dataclass(frozen=True)
class SourceTensor:
    name: str
    type: _spec.TensorType
    shape: tuple[int, ...]
    # Some rows of the flattened matrix, as they are stored: numbers, or the bytes of blocks.
    read: Callable[[slice], np.ndarray]


@dataclass(frozen=True)
class Source:
    metadata: dict[str, Any]
    tensors: list[SourceTensor]
    files: list[Path]


def from_gguf(path: Path) -> Source:
    file = open_gguf(path)
    tensors = []
    for name, info in file.tensors.infos.items():
        tensor = file.tensors[name]
        assert info.type  # or the line above has named the unknown type
        read = tensor._storage.raw if isinstance(tensor, QTensor) else functools.partial(_copy_rows, tensor)
        tensors.append(SourceTensor(name, info.type, info.shape, read))
    return Source(file.metadata, tensors, list({info.file.path for info in file.tensors.infos.values()}))


def _copy_rows(array: np.ndarray, rows: slice) -> np.ndarray:
    mapped = array.reshape(_spec.as_matrix(array.shape))[rows]
    copy = mapped.copy()
    release(mapped)
    return copy
