"""Parsing one file's metadata and table of tensors. No count is believed before it has been checked."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from qbench.gguf import _spec
from qbench.gguf._mapped import FileMap
from qbench.gguf._sniff import guess_kind

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the file
    file: FileMap

    @property
    def type(self) -> _spec.TensorType | None:
        return _spec.TENSOR_TYPES.get(self.type_id)

    @property
    def nbytes(self) -> int:
        """Zero if the type is unknown."""
        return _spec.size_in_bytes(self.type, self.shape) if self.type else 0


@dataclass(frozen=True)
class Header:
    version: int
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def parse(file: FileMap) -> Header:
    cursor = _Cursor(file)
    version = _version(cursor)
    tensor_count = cursor.count("tensors", _spec.MAX_ENTRIES)
    key_count = cursor.count("metadata keys", _spec.MAX_ENTRIES)

    metadata: dict[str, Any] = {}
    for index in range(key_count):
        cursor.place = f"metadata key {index + 1} of {key_count}"
        key = cursor.string(_spec.MAX_NAME_BYTES)
        if key in metadata:
            raise ValueError(f"the metadata key {key!r} appears twice")
        cursor.place = f"the metadata value {key!r}"
        metadata[key] = cursor.value(cursor.integer(_U32))

    table = [_table_row(cursor, f"{index + 1} of {tensor_count}") for index in range(tensor_count)]
    alignment = _spec.alignment_of(metadata)
    data_start = cursor.at + -cursor.at % alignment
    tensors = [TensorInfo(name, shape, kind, data_start + at, file) for name, shape, kind, at in table]
    _check_extents(tensors, alignment, len(file))
    file.release(0, cursor.at)
    return Header(version, metadata, tensors)


def _version(cursor: _Cursor) -> int:
    start = cursor.file[:256]
    if not _spec.MAGIC.startswith(start[:4]) and start[:4] != _spec.MAGIC[::-1]:
        raise ValueError(f"this is not a GGUF file: {guess_kind(start)}")
    cursor.skip(4)
    version = cursor.integer(_U32)
    if int.from_bytes(start[4:8], "big") in (1, *_spec.VERSIONS) or start[:4] != _spec.MAGIC:
        raise ValueError("this is a big-endian GGUF file, and qbench reads only little-endian ones")
    if version not in _spec.VERSIONS:
        raise ValueError(f"this is GGUF version {version}, and qbench reads versions 2 and 3")
    return version


def _table_row(cursor: _Cursor, position: str) -> tuple[str, tuple[int, ...], int, int]:
    cursor.place = f"the name of tensor {position}"
    name = cursor.string(_spec.MAX_NAME_BYTES)
    cursor.place = f"the description of tensor {name!r}"
    dimensions = cursor.count("dimensions", _spec.MAX_DIMENSIONS, _U32)
    shape = tuple(cursor.integer(_U64) for _ in range(dimensions))[::-1]
    if math.prod(size or 1 for size in shape) > _spec.MAX_ELEMENTS:
        raise ValueError(f"tensor {name!r} claims the shape {shape}, past the limit of 2^48 elements")
    return name, shape, cursor.integer(_U32), cursor.integer(_U64)


def _check_extents(tensors: list[TensorInfo], alignment: int, file_size: int) -> None:
    previous = None
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        kind, (_, cols) = tensor.type, _spec.as_matrix(tensor.shape)
        if kind and cols % kind.block_size:
            raise ValueError(
                f"tensor {tensor.name!r} has rows of {cols} weights, "
                f"which is no multiple of {kind.name}'s block of {kind.block_size}"
            )
        if 0 in tensor.shape:
            continue
        if previous and tensor.offset < previous.offset + previous.nbytes:
            raise ValueError(f"the tensors {previous.name!r} and {tensor.name!r} overlap")
        if tensor.offset % alignment:
            raise ValueError(
                f"tensor {tensor.name!r} does not start at a multiple of the alignment, {alignment}"
            )
        if (end := tensor.offset + max(1, tensor.nbytes)) > file_size:
            raise ValueError(
                f"the file is truncated: tensor {tensor.name!r} is the first that is cut. "
                f"It needs {end:,} bytes, and the file has {file_size:,}"
            )
        previous = tensor


class _Cursor:
    def __init__(self, file: FileMap) -> None:
        self.file, self.at = file, 0
        self.place = "the header"  # for errors

    def skip(self, size: int) -> int:
        """Step over some bytes, and say where they start."""
        self._require(size)
        self.at += size
        return self.at - size

    def _require(self, size: int) -> None:
        if self.at + size > len(self.file):
            raise ValueError(
                f"the file is truncated: it ends after {len(self.file):,} bytes, in {self.place}"
            )

    def integer(self, layout: struct.Struct) -> int:
        return layout.unpack_from(self.file, self.skip(layout.size))[0]

    def count(self, things: str, limit: int, layout: struct.Struct = _U64) -> int:
        count = self.integer(layout)
        if count > limit:
            raise ValueError(f"{self.place} claims {count:,} {things}, past the limit of {limit:,}")
        return count

    def string(self, limit: int = _spec.MAX_STRING_BYTES) -> str:
        start = self.skip(self.count("bytes of text", limit))
        return self.file[start : self.at].decode("utf-8", _spec.TEXT_ERRORS)

    def value(self, kind: int) -> Any:
        if kind == _spec.STRING:
            return self.string()
        if kind == _spec.ARRAY:
            return self._array(1)
        number = self._numbers(kind, 1)[0]
        return bool(number) if isinstance(number, np.bool_) else number

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if (dtype := _spec.NUMBERS.get(kind)) is None:
            raise ValueError(f"{self.place} has the unknown value type {kind}")
        start = self.skip(count * dtype.itemsize)
        stored = np.frombuffer(self.file, np.uint8 if dtype == np.bool_ else dtype, count, start)
        return stored.astype(dtype)

    def _array(self, depth: int) -> Any:
        if depth > _spec.MAX_NESTING:
            raise ValueError(f"{self.place} nests arrays past the limit of {_spec.MAX_NESTING} levels")
        kind, count = self.integer(_U32), self.count("items", _spec.MAX_ARRAY_ITEMS)
        if kind not in (_spec.STRING, _spec.ARRAY):
            return self._numbers(kind, count)
        self._require(count * _U64.size)
        if kind == _spec.STRING:
            return self._strings(count)
        return [self._array(depth + 1) for _ in range(count)] or _spec.EmptyArrayOfArrays()

    def _strings(self, count: int) -> list[str]:
        """`string`, many times over. Opening a model spends nearly all its time in this loop."""
        file, at, size, unpack = self.file, self.at, len(self.file), _U64.unpack_from
        limit, errors = _spec.MAX_STRING_BYTES, _spec.TEXT_ERRORS
        strings = []
        for _ in range(count):
            start = at + 8
            if start > size or (length := unpack(file, at)[0]) > limit or start + length > size:
                break
            at = start + length
            strings.append(file[start:at].decode("utf-8", errors))
        self.at = at
        # Only a fault leaves any, and `string` names it.
        strings.extend(self.string() for _ in range(count - len(strings)))
        return strings
