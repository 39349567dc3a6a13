"""save_gguf, and the streaming writer under it.

The `gguf` package's writer refuses empty arrays and loses the item types of nested ones.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import shutil
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qbench import _arrays
from qbench._errors import blaming
from qbench.gguf import _spec
from qbench.gguf._mapped import release
from qbench.gguf._values import encode_string, encode_value
from qbench.tensor import QTensor
from qbench_kernels.files import atomic_write, remove_abandoned

_CHUNK_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Entry:
    """A tensor to write. `chunks` is not iterated before its turn, and gives the bytes in order."""

    name: str
    type: _spec.TensorType
    shape: tuple[int, ...]
    chunks: Iterable[np.ndarray]

    @property
    def nbytes(self) -> int:
        return _spec.size_in_bytes(self.type, self.shape)


def save_gguf(
    path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
) -> None:
    """Write QTensors, NumPy arrays or torch tensors, a chunk at a time.

    The file appears only once it is complete. It may replace the one that the tensors are mapped from,
    except on Windows, where that raises PermissionError.
    """
    metadata = {} if metadata is None else metadata
    for name, given in (("tensors", tensors), ("metadata", metadata)):
        if not isinstance(given, Mapping):
            raise TypeError(f"{name} must be a mapping from names to values, not {type(given).__name__}")
    entries = []
    for name in tensors:
        tensor = tensors[name]
        with blaming(f"tensor {name!r}"):
            entries.append(Entry(name, type_of(tensor), tuple(tensor.shape), _chunks(tensors, name)))
    write(Path(os.fsdecode(path)), entries, dict(metadata))


def write(
    path: Path,
    entries: Sequence[Entry],
    metadata: dict[str, Any],
    check: Callable[[Path], object] | None = None,
) -> None:
    """`check` gets the finished file under another name. If it raises, `path` stays as it was."""
    alignment = _spec.alignment_of(metadata)
    header = _header(entries, metadata, alignment)
    target = checked_target(path)
    remove_abandoned(target)
    with atomic_write(target) as file:
        file.write(header)
        for entry in entries:
            start = file.seek(-file.tell() % alignment, os.SEEK_CUR)
            for chunk in entry.chunks:
                file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
                release(chunk)
            if file.tell() - start != entry.nbytes:
                raise ValueError(f"tensor {entry.name!r} changed its size while the file was being written")
        file.truncate(padded(file.tell(), alignment))
        if check:
            file.flush()
            check(Path(file.name))
            if sys.platform == "win32":  # which cannot rename a file that anything still maps
                gc.collect()
        with contextlib.suppress(OSError):  # there may be no file to take the permissions from
            shutil.copymode(target, file.name)


def file_size(entries: Sequence[Entry], metadata: dict[str, Any]) -> int:
    """The bytes that `write` would write. It takes no chunk."""
    alignment = _spec.alignment_of(metadata)
    sizes = len(_header(entries, metadata, alignment)), *(entry.nbytes for entry in entries)
    return sum(padded(size, alignment) for size in sizes)


def padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def checked_target(path: Path) -> Path:
    """The file that writing to `path` replaces: a link is followed, as `open` would follow it."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'no regular file'}")
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(target.parent))
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, "Cannot write in the folder", str(target.parent))
    if sys.platform == "win32" and target.exists():
        try:
            target.replace(target)  # changes nothing, and fails now where the real one would fail at the end
        except PermissionError:
            reason = (
                "Windows cannot replace a file that is open. Save under another name, "
                "or close the file and drop the tensors that were read from it"
            )
            raise PermissionError(errno.EACCES, reason, str(target)) from None
    return target


def row_chunks(rows: int, cols: int) -> Iterator[slice]:
    step = max(1, _CHUNK_ELEMENTS // max(1, cols))
    return (slice(start, min(start + step, rows)) for start in range(0, rows if cols else 0, step))


def _header(entries: Sequence[Entry], metadata: dict[str, Any], alignment: int) -> bytes:
    if max(len(entries), len(metadata)) > _spec.MAX_ENTRIES:
        raise ValueError(f"a file holds at most {_spec.MAX_ENTRIES:,} tensors, and as many metadata keys")
    parts = [_spec.MAGIC, struct.pack("<IQQ", _spec.VERSIONS[-1], len(entries), len(metadata))]
    for key, value in metadata.items():
        with blaming(f"metadata {key!r}"):
            # llama.cpp takes the alignment in no other type.
            parts += _name(key), encode_value(np.uint32(alignment) if key == _spec.ALIGNMENT_KEY else value)
    offset = 0
    for entry in entries:
        with blaming(f"tensor {entry.name!r}"):
            if (count := len(entry.shape)) > _spec.MAX_DIMENSIONS:
                raise ValueError(f"{count} dimensions are past the limit of {_spec.MAX_DIMENSIONS}")
            description = struct.pack(f"<I{count}QIQ", count, *entry.shape[::-1], entry.type.type_id, offset)
            parts += _name(entry.name), description
        offset += padded(entry.nbytes, alignment)
    return b"".join(parts)


def _name(name: object) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a str, not {type(name).__name__}")
    return encode_string(name, _spec.MAX_NAME_BYTES)


def type_of(tensor: Any) -> _spec.TensorType:
    if isinstance(tensor, QTensor):
        return tensor._storage.format
    if _arrays.is_torch(tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
    elif isinstance(tensor, np.ndarray | np.generic) and not isinstance(tensor, np.ma.MaskedArray):
        dtype = tensor.dtype.name
    else:
        raise TypeError(f"expected a QTensor, a NumPy array or a torch tensor, not {type(tensor).__name__}")
    by_dtype = {kind.dtype_name: kind for kind in _spec.PLAIN.values()}
    if dtype not in by_dtype:
        hint = ". QTensor.from_bytes takes block bytes" if dtype == "uint8" else ""
        raise TypeError(f"GGUF has no tensors of {dtype}, only of {', '.join(by_dtype)}{hint}")
    return by_dtype[dtype]


def _chunks(tensors: Mapping[str, Any], name: str) -> Iterator[np.ndarray]:
    # Looked up again, so that a mapping which makes its tensors on demand never has them all alive.
    tensor = tensors[name]
    rows, cols = _spec.as_matrix(tuple(tensor.shape))
    if isinstance(tensor, QTensor):
        yield from map(tensor._storage.raw, row_chunks(rows, cols))
        return
    with blaming(f"tensor {name!r}"):
        matrix = _arrays.as_numpy(tensor).reshape(rows, cols)
    for chunk in row_chunks(rows, cols):
        yield matrix[chunk] if matrix.dtype.isnative else matrix[chunk].astype(matrix.dtype.newbyteorder("="))
