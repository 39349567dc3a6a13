"""The paged cache. What a model has read of a sequence is a `Context`, which never changes.

A step gives a new context, which shares the old one's pages. So a fork is a second reference, and an
interrupted step leaves all as it was. A step writes only past the positions that a page has been filled to,
and copies a last page that another sequence has gone on in. Recurrent states go to a new buffer each time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qbench._decoding.pool import Page, Pool
from qbench._graph.nodes import Cached
from qbench._memory import available_memory
from qbench_kernels.attention.pages import KEY_BLOCK, PAGE, Attention
from qbench_kernels.codegen import memory
from qbench_kernels.codegen.tables import in_lines

_ASKING_BYTES = 64 << 20  # below this, asking the system for its free memory costs more than it is worth


class PageTable:
    """A sequence's pages for one size of window. The `first` ones have slid out of it."""

    __slots__ = ("_addresses", "address", "first", "pages")

    def __init__(self, first: int, pages: Sequence[Page]) -> None:
        self.first, self.pages = first, tuple(pages)
        self._addresses = np.array([page.address for page in pages], np.int64)
        self.address = memory.address(self._addresses) - 8 * first  # as if it had them all


class Context(NamedTuple):
    packed_ids: bytes  # int32, with -1 for one that is not known
    tables: tuple[PageTable, ...]
    states: Page | None = None  # of the recurrent layers
    has_long_rope: bool = False  # whether it was read with LongRoPE's long factors

    @property
    def length(self) -> int:
        return len(self.packed_ids) // 4

    @property
    def ids(self) -> np.ndarray:
        return np.frombuffer(self.packed_ids, np.int32)


class Cache:
    """One thread at a time may call the methods that take pages."""

    def __init__(self, cached: Sequence[Cached]) -> None:
        self.attention = [each for each in cached if isinstance(each.shape, Attention)]
        self.recurrent = [each for each in cached if each not in self.attention]
        last = {each.table: each for each in self.attention}.values()
        self.windows = [each.shape.window for each in last if isinstance(each.shape, Attention)]
        self.pools = [Pool(each.offset + each.nbytes) for each in last]
        self.states = Pool(sum(in_lines(each.nbytes) for each in self.recurrent))
        self.can_always_trim = not (self.recurrent or any(self.windows))
        self._zeros = Page(memory.zeros(self.states.page_bytes))
        self.empty = Context(b"", tuple(PageTable(0, ()) for _ in self.pools))

    def extended(self, context: Context, packed_ids: bytes, anchor: int, has_long_rope: bool) -> Context:
        """With room for a step to fill. Its windows keep what a token at position `anchor` would see."""
        past, tables = context.length, []
        offset, end = past % PAGE, past + len(packed_ids) // 4
        for window, pool, table in zip(self.windows, self.pools, context.tables, strict=True):
            first, pages = max(table.first, _first_page(window, anchor)), table.pages
            if offset and pages[-1].filled != offset:
                pages = (*pages[:-1], copy := pool.take())
                copy.data[:] = table.pages[-1].data
            if offset:
                pages[-1].filled = min(PAGE, offset + end - past)
            for start in range(past + -past % PAGE, end, PAGE):
                pages = (*pages, page := pool.take())
                page.filled = min(PAGE, end - start)
            is_same = pages is table.pages and first == table.first
            tables.append(table if is_same else PageTable(first, pages[first - table.first :]))
        states = self.states.take() if self.recurrent else None
        return Context(context.packed_ids + packed_ids, tuple(tables), states, has_long_rope)

    def addresses(self, old: Context, new: Context) -> list[int]:
        """For a step between them: the old recurrent states, the new ones, and the page tables."""
        states = [(old.states or self._zeros).address, new.states.address] if new.states else [0, 0]
        return states + [table.address for table in new.tables]

    def trimmed(self, context: Context, length: int) -> Context | None:
        """Its first tokens. None if that needs an earlier recurrent state, or what has left a window."""
        if length in (0, context.length):
            return context if length else self.empty
        pairs = zip(self.windows, context.tables, strict=True)
        if self.recurrent or any(table.first > _first_page(window, length) for window, table in pairs):
            return None
        count = -(-length // PAGE)
        tables = (PageTable(table.first, table.pages[: count - table.first]) for table in context.tables)
        return context._replace(packed_ids=context.packed_ids[: 4 * length], tables=tuple(tables))

    def rewound(self, context: Context, earlier: Context) -> Context:
        """Gives `earlier`, and takes back the room in its last pages, so that going on copies none.

        Nobody else may have seen the tokens that `context` has beyond it.
        """
        number, offset = divmod(earlier.length, PAGE)
        for table, kept in zip(context.tables, earlier.tables, strict=True):
            is_shared = (
                offset and number >= table.first and table.pages[number - table.first] is kept.pages[-1]
            )
            if is_shared and context.length > earlier.length:
                kept.pages[-1].filled = offset
        return earlier

    @property
    def nbytes(self) -> int:
        """Of the pages that are in use."""
        return sum(pool.nbytes for pool in (*self.pools, self.states))

    def nbytes_for(self, count: int) -> int:
        """What so many more tokens of a sequence may take."""
        nbytes = self.states.page_bytes
        for window, pool in zip(self.windows, self.pools, strict=True):
            nbytes += (min(count, window or count) + 2 * PAGE - 2) // PAGE * pool.page_bytes
        return nbytes

    def check_room(self, counts: Sequence[int], reclaimable: int = 0) -> None:
        """For the prompts of some sequences, of so many tokens each."""
        nbytes = sum(self.nbytes_for(max(1, count - PAGE + 1)) for count in counts)
        if nbytes < reclaimable + _ASKING_BYTES:
            return
        if nbytes > (free := available_memory() + reclaimable):
            raise MemoryError(
                f"the KV cache for {len(counts)} x {max(counts):,} tokens takes {nbytes / 1e9:,.1f} GB, "
                f"and {free / 1e9:,.1f} GB are free"
            )

    def blank(self, ids: np.ndarray, starts: Sequence[int], has_long_rope: bool) -> Context:
        """A context for `write` and `state` to fill. Each table has the positions from its start on."""
        if not len(ids):
            return self.empty
        tables = []
        for pool, start in zip(self.pools, starts, strict=True):
            first = min(start, len(ids) - 1) // PAGE
            tables.append(PageTable(first, [pool.take() for _ in range(first * PAGE, len(ids), PAGE)]))
            for number, page in enumerate(tables[-1].pages, first):
                page.filled = min(PAGE, len(ids) - number * PAGE)
        states = self.states.take() if self.recurrent else None
        return Context(ids.astype(np.int32).tobytes(), tuple(tables), states, has_long_rope)


def nbytes_of(contexts: Sequence[Context]) -> int:
    """With each shared page counted once."""
    pages = {page for each in contexts for table in each.tables for page in table.pages}
    return sum(page.data.nbytes for page in pages | {each.states for each in contexts if each.states})


def _first_page(window: int, position: int) -> int:
    """That a token at this position sees."""
    return max(0, position + 1 - window) // PAGE if window else 0


def _layer_in(page: Page, cached: Cached) -> tuple[np.ndarray, np.ndarray]:
    """Views of its keys and values as (heads, blocks, positions in a block, size), in unsigned integers."""
    shape = cached.shape
    assert isinstance(shape, Attention)
    both = page.data[cached.offset :][: cached.nbytes].view(f"u{shape.itemsize}")
    keys, values = both.reshape(shape.kv_heads, 2, PAGE // KEY_BLOCK, -1).swapaxes(0, 1)
    blocks = keys.shape[:2]
    return keys.reshape(*blocks, shape.size, KEY_BLOCK).swapaxes(2, 3), values.reshape(*blocks, KEY_BLOCK, -1)


def read(context: Context, cached: Cached, count: int) -> np.ndarray:
    """The bits of a layer's keys and values for the last `count` positions: (2, heads, count, size)."""
    shape = cached.shape
    assert isinstance(shape, Attention)
    table, (first, skipped) = context.tables[cached.table], divmod(context.length - count, PAGE)
    assert first >= table.first
    pages = table.pages[first - table.first :]
    blocks = (len(pages), PAGE // KEY_BLOCK, KEY_BLOCK, shape.size)
    whole = np.empty((2, shape.kv_heads, *blocks), f"u{shape.itemsize}")
    for number, page in enumerate(pages):
        whole[0, :, number], whole[1, :, number] = _layer_in(page, cached)
    return whole.reshape(2, shape.kv_heads, -1, shape.size)[:, :, skipped : skipped + count]


def write(context: Context, cached: Cached, both: np.ndarray) -> None:
    """The other way, into a blank context."""
    table, (_, heads, count, size) = context.tables[cached.table], both.shape
    whole = np.zeros((2, heads, len(table.pages), PAGE // KEY_BLOCK, KEY_BLOCK, size), both.dtype)
    stop = context.length - table.first * PAGE
    whole.reshape(2, heads, -1, size)[:, :, max(0, stop - count) : stop] = both[:, :, max(0, count - stop) :]
    for number, page in enumerate(table.pages):
        keys, values = _layer_in(page, cached)
        keys[...], values[...] = whole[:, :, number]


def state(context: Context, cached: Cached) -> np.ndarray:
    """A view of a layer's recurrent state, flat and in its kernel's order."""
    assert context.states
    return context.states.data[cached.offset :][: cached.nbytes].view(np.float32)
