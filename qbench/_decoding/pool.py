"""Pieces of memory of one size, which return to their pool when nothing refers to them any more."""

from __future__ import annotations

import collections
import functools
import weakref

import numpy as np

from qbench_kernels.codegen import memory

_SLAB_BYTES = 8 << 20  # enough for huge pages. The system supplies none until it is touched
_MOST_IN_SLAB, _SPARE_SLABS = 256, 2


class Page:
    """`filled` counts the positions that some sequence has claimed. Those never change again."""

    __slots__ = ("__weakref__", "_pool", "address", "data", "filled")

    def __init__(self, data: np.ndarray, pool: _Stock | None = None) -> None:
        self.data, self.address, self.filled, self._pool = data, memory.address(data), 0, pool


class _Stock:
    """Its pages keep it alive, so all memory goes back to the system with the last of them."""

    def __init__(self) -> None:
        self.slabs: dict[int, np.ndarray] = {}  # each is (pieces, bytes)
        self.loans: dict[tuple[int, int], weakref.ref[Page]] = {}  # by slab and piece
        self.free: dict[tuple[int, int], object] = {}


class Pool:
    """One thread at a time may take from it."""

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes, self._stock = page_bytes, weakref.ref(_Stock())

    def take(self) -> Page:
        """Its memory may hold anything."""
        if (stock := self._stock()) is None:
            self._stock = weakref.ref(stock := _Stock())
        if not stock.free:
            number = max(stock.slabs, default=0) + 1
            count = min(_MOST_IN_SLAB, -(-_SLAB_BYTES // self.page_bytes))
            nbytes = count * self.page_bytes
            whole = nbytes + -nbytes % memory.HUGE_PAGE if nbytes >= _SLAB_BYTES else nbytes
            stock.slabs[number] = memory.zeros(whole)[:nbytes].reshape(count, -1)
            stock.free |= dict.fromkeys([(number, piece) for piece in reversed(range(count))])
        number, piece = place = stock.free.popitem()[0]
        page = Page(stock.slabs[number][piece], stock)
        # The callback is no Python function, since Ctrl-C within one would be swallowed.
        stock.loans[place] = weakref.ref(page, functools.partial(stock.free.__setitem__, place))
        return page

    def shrink(self) -> None:
        """Give the slabs that nothing uses back to the system, but for a few that the next call will want."""
        if (stock := self._stock()) is None:
            return
        counts = collections.Counter(number for number, _ in list(stock.free))
        idle = [number for number, count in counts.items() if count == len(stock.slabs[number])]
        for number in idle[_SPARE_SLABS:]:
            for piece in range(counts[number]):
                del stock.free[number, piece]
                stock.loans.pop((number, piece), None)
            del stock.slabs[number]

    @property
    def nbytes(self) -> int:
        """Of the pieces that are not free."""
        stock = self._stock()
        return (sum(map(len, stock.slabs.values())) - len(stock.free)) * self.page_bytes if stock else 0

    @property
    def in_use(self) -> int:
        return sum(loan() is not None for loan in stock.loans.values()) if (stock := self._stock()) else 0
