"""open_gguf: one file or all its splits, whose tensors are made when they are asked for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qbench.gguf import _spec
from qbench.gguf._header import Header, TensorInfo, parse
from qbench.gguf._mapped import FileMap, MappedStorage
from qbench.tensor import QTensor

_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)
_SPLIT_NUMBER, _SPLIT_COUNT, _SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"


class _Tensors(Mapping[str, Any]):
    """Each tensor is made once, so that a QTensor is repacked once."""

    def __init__(self, infos: dict[str, TensorInfo]) -> None:
        self.infos = infos
        self._made: dict[str, QTensor | np.ndarray] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._made:
            self._made.setdefault(name, _make(self.infos[name]))
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self.infos

    def __iter__(self) -> Iterator[str]:
        return iter(self.infos)

    def __len__(self) -> int:
        return len(self.infos)

    def __repr__(self) -> str:
        return f"<{len(self)} GGUF tensors>"


class GGUFFile:
    """What `open_gguf` returns. `metadata` is a dict of its own, which never changes the file."""

    def __init__(self, path: Path, header: Header) -> None:
        self.metadata = header.metadata
        self._path, self._version = path, header.version
        infos: dict[str, TensorInfo] = {}
        for info in header.tensors:
            if infos.setdefault(info.name, info) is not info:
                raise ValueError(f"{path}: the tensor {info.name!r} appears twice")
        self._tensors: _Tensors | None = _Tensors(infos)

    @property
    def tensors(self) -> _Tensors:
        """By name, in the file's order: a QTensor, or a read-only array if the type has no blocks."""
        if self._tensors is None:
            raise ValueError(f"{self._path} is closed; take its tensors before closing it")
        return self._tensors

    def close(self) -> None:
        """Let go of the file. Tensors taken from it stay valid, and keep it mapped while they live."""
        self._tensors = None

    def __enter__(self) -> GGUFFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._tensors is None else f"{len(self._tensors)} tensors"
        return f"<GGUFFile {str(self._path)!r}, {state}>"


def open_gguf(path: str | os.PathLike[str]) -> GGUFFile:
    """Map a GGUF file, and read its metadata. Any part of a split model opens the whole model."""
    path = Path(os.fsdecode(path))
    header = _read(path)
    if _split_value(path, header, _SPLIT_COUNT, 1) > 1:
        header = _join_splits(path, header)
    return GGUFFile(path, header)


def _read(path: Path) -> Header:
    try:
        return parse(FileMap.open(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _split_value(path: Path, header: Header, key: str, default: int) -> int:
    value = header.metadata.get(key, default)
    if not isinstance(value, int | np.integer):
        raise ValueError(f"{path}: {key} must be an integer, not {value!r:.40}")
    return int(value)


def _join_splits(path: Path, opened: Header) -> Header:
    count = _split_value(path, opened, _SPLIT_COUNT, 1)
    if not (name := _SPLIT_NAME.fullmatch(path.name)):
        raise ValueError(
            f"{path} is one of {count} splits, and the others cannot be found: "
            f"their names must end as in -00001-of-{count:05}.gguf"
        )
    parts = []
    for index in range(count):
        part_path = path.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}{name[2]}")
        if not part_path.exists():
            raise ValueError(f"split {index + 1} of {count} is missing: there is no {part_path}")
        part = opened if part_path == path else _read(part_path)
        number = _split_value(part_path, part, _SPLIT_NUMBER, index)
        total = _split_value(part_path, part, _SPLIT_COUNT, 1)
        if (number, total) != (index, count):
            raise ValueError(f"{part_path} says that it is split {number + 1} of {total}, unlike its name")
        parts.append(part)
    tensors = [tensor for part in parts for tensor in part.tensors]
    if (expected := _split_value(path, parts[0], _SPLIT_TENSORS, len(tensors))) != len(tensors):
        raise ValueError(f"{path}: the splits hold {len(tensors)} tensors, but should hold {expected}")
    # Without these keys, what is saved from here is a whole model, and no first split.
    split_keys = (_SPLIT_NUMBER, _SPLIT_COUNT, _SPLIT_TENSORS)
    metadata = {key: value for key, value in parts[0].metadata.items() if key not in split_keys}
    return Header(parts[0].version, metadata, tensors)


def _make(info: TensorInfo) -> QTensor | np.ndarray:
    kind, (rows, cols) = info.type, _spec.as_matrix(info.shape)
    if kind is None:
        raise ValueError(f"tensor {info.name!r} has the unknown type id {info.type_id}")
    offset = info.offset if info.nbytes else 0  # an empty tensor may lie past the end
    if isinstance(kind, _spec.Plain):
        array = info.file.array(offset, info.shape, kind.dtype)
        if not array.flags.aligned:
            array = array.copy()
            array.flags.writeable = False
        return array
    if not cols:
        raise ValueError(f"tensor {info.name!r} is {kind.name} weights without any columns")
    raw = info.file.array(offset, (rows, kind.row_bytes(cols)), np.dtype(np.uint8))
    return QTensor._wrap(MappedStorage(kind, rows, cols, raw), info.shape)
