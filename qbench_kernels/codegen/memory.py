"""Memory as generated code needs it: aligned, by address, and with scratch for each calling thread."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading

import numpy as np

from qbench_kernels.codegen.vector import CACHE_LINE

_HUGE_PAGE = 2 << 20
# An array's data pointer follows its object header. That is part of NumPy's stable binary interface.
_DATA_POINTER_AT = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, without the microsecond that it costs."""
    return _pointer_at(id(array) + _DATA_POINTER_AT).value


def zeros(nbytes: int) -> np.ndarray:
    """Zeroed bytes that start at a cache line, on huge pages where there are enough to fill one."""
    if nbytes < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        spare = np.zeros(nbytes + CACHE_LINE, np.uint8)
        return spare[-address(spare) % CACHE_LINE :][:nbytes]
    # The slack is never touched, and the advice stops at the last whole huge page: neither costs memory.
    try:
        mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    spare = np.frombuffer(mapping, np.uint8)
    start = -address(spare) % _HUGE_PAGE
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return spare[start : start + nbytes]


class _Scratch(threading.local):
    size = 0
    address = 0


_scratch = _Scratch()


def scratch(nbytes: int) -> int:
    """The address of at least `nbytes` that are this thread's own until it asks again."""
    if _scratch.size < nbytes:
        block = zeros(nbytes)
        _scratch.__dict__.update(block=block, address=address(block), size=nbytes)
    return _scratch.address
