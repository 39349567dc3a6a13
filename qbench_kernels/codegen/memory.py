"""Memory as generated code needs it: aligned, by address, and with an arena for each calling thread."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading

import numpy as np

from qbench_kernels.codegen.vector import CACHE_LINE

HUGE_PAGE = 2 << 20
# An array's data pointer follows its object header. That is part of NumPy's stable binary interface.
_DATA_POINTER_AT = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, without the microsecond that it costs."""
    return _pointer_at(id(array) + _DATA_POINTER_AT).value


def trim_heap() -> None:
    """Give freed pages back to the system. Only glibc has such a call."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def zeros(nbytes: int) -> np.ndarray:
    """Zeroed bytes that start at a cache line, on huge pages where there are enough to fill one."""
    if nbytes < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        spare = np.zeros(nbytes + CACHE_LINE, np.uint8)
        return spare[-address(spare) % CACHE_LINE :][:nbytes]
    # The slack is never touched, and the advice stops at the last whole huge page: neither costs memory.
    try:
        mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    spare = np.frombuffer(mapping, np.uint8)
    start = -address(spare) % HUGE_PAGE
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE)
    return spare[start : start + nbytes]


Arena = tuple[int, int, np.ndarray | None]  # size, address, and the array that owns the memory


class _Arenas(threading.local):
    """Each thread has one arena, for all its products and graphs: it is then in cache, whichever runs."""

    arena: Arena = (0, 0, None)


arenas = _Arenas()


def arena(nbytes: int) -> Arena:
    """At least `nbytes` that are this thread's own until it asks again."""
    if (found := arenas.arena)[0] < nbytes:
        block = zeros(nbytes)
        found = arenas.arena = nbytes, address(block), block
    return found


class ReservedArena:
    """Gives the address of this thread's arena, which nothing that runs within the block will get."""

    def __init__(self, nbytes: int) -> None:
        self._taken = arena(nbytes)

    def __enter__(self) -> int:
        arenas.arena = _Arenas.arena
        return self._taken[1]

    def __exit__(self, *_: object) -> None:
        arenas.arena = self._taken
