"""Pieces of memory of one size, which return to their pool when nothing refers to them any more."""

from __future__ import annotations

import functools
import weakref

import numpy as np

from qbench_kernels.codegen import memory

_SLAB_BYTES = 8 << 20  # enough for huge pages. The system supplies none until it is touched
_MOST_IN_SLAB = 256


class Page:
    """`filled` counts the positions that some sequence has claimed. Those never change again."""

    __slots__ = ("__weakref__", "_pool", "address", "data", "filled")

    def __init__(self, data: np.ndarray, pool: _Stock | None = None) -> None:
        self.data, self.address, self.filled, self._pool = data, memory.address(data), 0, pool


class _Stock:
    """Its pages keep it alive, so all memory goes back to the system with the last of them."""

    def __init__(self) -> None:
        self.pieces: list[np.ndarray] = []
        self.loans: dict[int, weakref.ref[Page]] = {}  # by the number of the piece
        self.free: dict[int, object] = {}


class Pool:
    """One thread at a time may take from it."""

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes, self._stock = page_bytes, weakref.ref(_Stock())

    def take(self) -> Page:
        """Its memory may hold anything."""
        if (stock := self._stock()) is None:
            self._stock = weakref.ref(stock := _Stock())
        if not stock.free:
            count, first = min(_MOST_IN_SLAB, -(-_SLAB_BYTES // self.page_bytes)), len(stock.pieces)
            slab = memory.zeros(
                (nbytes := count * self.page_bytes) + -nbytes % memory.HUGE_PAGE * (count < _MOST_IN_SLAB)
            )
            stock.pieces += list(slab[:nbytes].reshape(count, -1))
            stock.free |= dict.fromkeys(reversed(range(first, first + count)))
        number = stock.free.popitem()[0]
        page = Page(stock.pieces[number], stock)
        # The callback is no Python function, since Ctrl-C within one would be swallowed.
        stock.loans[number] = weakref.ref(page, functools.partial(stock.free.__setitem__, number))
        return page

    @property
    def in_use(self) -> int:
        return sum(loan() is not None for loan in stock.loans.values()) if (stock := self._stock()) else 0
