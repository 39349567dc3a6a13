"""Tensors that lie in a mapped file, and that give their pages back once they have been read."""

from __future__ import annotations

import contextlib
import mmap
import stat
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qbench._backends.cpu import CpuStorage
from qbench._backends.storage import Rows
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.planes import Planes

# On a fault the kernel maps the neighbouring pages too, up to a huge page of them.
_FAULT_REACH = 1 << 21


class FileMap(mmap.mmap):
    """A whole file, read-only. It is unmapped when the last array that looks into it is gone."""

    path: Path
    address: int

    @classmethod
    def open(cls, path: Path) -> FileMap:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"it is {'a folder' if path.is_dir() else 'a pipe or a device'}, not a file")
        if not status.st_size:
            raise ValueError("the file is empty")
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.path, mapped.address = path, np.frombuffer(mapped, np.uint8).ctypes.data
        return mapped

    def array(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        # Unlike np.ndarray's, frombuffer's arrays hold the buffer, so nothing can unmap it under them.
        return np.frombuffer(self, dtype, int(np.prod(shape, dtype=np.int64)), offset).reshape(shape)

    def release(self, start: int, stop: int) -> None:
        """Take these bytes out of the process's memory. They are read again if they are needed."""
        start, stop = max(0, start - _FAULT_REACH), stop + _FAULT_REACH
        start -= start % mmap.PAGESIZE
        with contextlib.suppress(AttributeError, OSError):  # Windows has no madvise; locked pages refuse it
            self.madvise(mmap.MADV_DONTNEED, start, stop - start)


def release(array: np.ndarray) -> None:
    """Give back the pages of an array that looks into a FileMap. Any other array is left alone."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, FileMap) and array.size and array.flags.c_contiguous:
        start = array.ctypes.data - owner.address
        owner.release(start, start + array.nbytes)


class MappedStorage(CpuStorage):
    """GGUF bytes in a FileMap. No read leaves pages behind, so repacking never holds a tensor twice."""

    def _repack(self, layout: Layout, rows: slice, panels: np.ndarray) -> None:
        super()._repack(layout, rows, panels)
        _release_rows(self._held, rows)

    def planes(self, rows: Rows) -> Planes:
        held = self._held
        planes = super().planes(rows)
        _release_rows(held, rows)
        return planes

    def raw(self, rows: Rows) -> np.ndarray:
        held = self._held
        raw = np.require(super().raw(rows), requirements="O")
        _release_rows(held, rows)
        return raw

    def select(self, rows: Rows) -> CpuStorage:
        held = self._held
        if not isinstance(held, np.ndarray):
            return super().select(rows)
        if isinstance(rows, slice):
            return MappedStorage(self.format, rows.stop - rows.start, self.cols, held[rows])
        return CpuStorage(self.format, len(rows), self.cols, _PickedRows(held, rows))


@dataclass(frozen=True)
class _PickedRows:
    """Rows of a mapped matrix in another order, which stay in the file until they are read."""

    mapped: np.ndarray
    order: np.ndarray

    def __getitem__(self, rows: Rows) -> np.ndarray:
        wanted = self.order[rows]
        copy = self.mapped[wanted]
        if len(wanted):
            release(self.mapped[wanted.min() : wanted.max() + 1])
        return copy


def _release_rows(held: object, rows: Rows) -> None:
    if isinstance(held, np.ndarray):
        release(held[rows] if isinstance(rows, slice) else held)
