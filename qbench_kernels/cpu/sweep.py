"""What every microkernel is asked to do, and the loop over its tiles with their prefetching."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.step import Cell, Step
from qbench_kernels.codegen.tables import int64_fields
from qbench_kernels.codegen.vector import CACHE_LINE, I64, Value, Variable
from qbench_kernels.cpu import arithmetic
from qbench_kernels.cpu.activations import BLOCK


class Tile(NamedTuple):
    panels: int
    tokens: int
    unpacked: bool  # whether it reads what `unpack_ints` or `unpack_floats` wrote
    strip_lines: int = 0  # of each panel, that it prefetches for a strip; if none, it does so for a block
    folds: bool = False  # see `Arithmetic`
    step: Step = arithmetic.DOT_PRODUCT
    fetches_records: bool = False  # of the next tile, where those of all tiles outgrow the first-level cache
    scatters: bool = False  # whether `Sweep.order` says where each token's results go

    @property
    def label(self) -> str:
        return f"{self.panels}x{self.tokens}_{'unpacked' if self.unpacked else 'packed'}"

    @property
    def cells(self) -> list[Cell]:
        return list(itertools.product(range(self.tokens), range(self.panels)))


class Sweep(ctypes.Structure):
    """Some tiles of tokens, one after another, on the same weights."""

    _fields_ = (
        # The first panel's records, the distance to the next panel's, and how many panels exist.
        # The last of those stands in for the rest.
        *int64_fields("weights panel_stride live columns"),
        # The first token's first record, and the distance to its next.
        *int64_fields("x x_stride tiles"),
        *int64_fields("totals"),  # float32 [token][panel][lane], which it adds to
        # Packed weights to prefetch, the distance to the next panel's, and each panel's bytes for a strip.
        # The sweep moves `upcoming` on.
        *int64_fields("upcoming upcoming_stride pace"),
        # Where the first token's totals go after this sweep, or zero, and the distance to the next token's.
        *int64_fields("results results_stride"),
        # Where the first token's totals of the band before go, or zero, and that band's bias. Each tile then
        # starts by writing its totals out and clearing them, so that the stores overlap with its arithmetic.
        *int64_fields("owed owed_bias"),
        # If the tile scatters, `results` and `owed` are of row zero, and here is each token's row, as int64.
        *int64_fields("order"),
    )


class Cursor:
    """A microkernel's way through its sweep. Its tiles share the prefetching, so memory is never idle."""

    def __init__(self, isa: Isa, tile: Tile, sweep: Value) -> None:
        self._isa, self._tile, self._sweep, self._f = isa, tile, sweep, sweep.f
        self._upcoming = Pointer((sweep + Sweep.upcoming.offset).load(I64))
        self.given = given = sweep.fields(Sweep)
        offsets = [(given.live - 1).min(panel) * given.panel_stride for panel in range(1, tile.panels)]
        self.streams = [given.weights, *(given.weights + offset for offset in offsets)]

    @contextlib.contextmanager
    def tiles(self, record_bytes: int) -> Iterator[tuple[Value, dict[Cell, Value]]]:
        """A loop that gives each tile's first record, and where each of its totals is."""
        given, tile, size = self.given, self._tile, self._isa.vector_bytes
        with self._f.range(given.tiles) as index:
            with self._f.when(given.results.differs(0)):
                for _, row in self._rows(given.results, index):
                    for at in range(0, tile.panels * size + 1, CACHE_LINE):
                        (row + at).prefetch(level=2)
            totals = given.totals + index * (len(tile.cells) * size)
            places = {cell: totals + number * size for number, cell in enumerate(tile.cells)}
            with self._f.when(given.owed.differs(0)):
                self._write_owed(index, places)
            yield given.x + index * (tile.tokens * record_bytes), places
        self._sweep.store_fields(Sweep, upcoming=self._upcoming.get())

    def _rows(self, first: Value, index: Value) -> Iterator[tuple[int, Value]]:
        """Each token of a tile, and where its results go."""
        given, count = self.given, self._tile.tokens
        if self._tile.scatters:  # backwards, since padding repeats a token's row, and must not write last
            order = given.order + index * (8 * count)
            for token in reversed(range(count)):
                yield token, first + (order + 8 * token).load(I64) * given.results_stride
            return
        row = first + index * count * given.results_stride
        for token in range(count):
            yield token, row
            row = (row + given.results_stride).opaque()

    def _write_owed(self, index: Value, totals: dict[Cell, Value]) -> None:
        isa, given, offsets = (
            self._isa,
            self.given,
            [n * self._isa.vector_bytes for n in range(self._tile.panels)],
        )
        biases = [(given.owed_bias + at).load(isa.floats) for at in offsets]
        for token, row in self._rows(given.owed, index):
            for panel, (at, bias) in enumerate(zip(offsets, biases, strict=True)):
                (row + at).store(totals[token, panel].load(isa.floats) + bias)
                totals[token, panel].store(bias.like(0))

    def prefetch_records(self, record: Value, record_bytes: int, block: Value, blocks: int) -> None:
        """During one of so many blocks of weights, that share of the next tile's records."""
        if self._tile.fetches_records:
            nbytes = self._tile.tokens * record_bytes
            share = -(-nbytes // (blocks * CACHE_LINE)) * CACHE_LINE
            first = (record + block * share).opaque()
            for at in range(nbytes, nbytes + share, CACHE_LINE):
                (first + at).prefetch()

    def prefetch_for_strip(self) -> None:
        if self._tile.strip_lines:
            first = self._upcoming.get()
            prefetch_panels(first, self.given.upcoming_stride, self._tile.panels, self._tile.strip_lines)
            self._upcoming.advance(self.given.pace)

    def prefetch_for_block(self, strip_size: int) -> None:
        """Where a strip's share is a small part of a line, those of a block of activations go together."""
        if not self._tile.strip_lines:
            first = self._upcoming.get()
            self._upcoming.advance(self.given.pace * (BLOCK // strip_size))
            with self._f.range(self._upcoming.get(), start=first, step=CACHE_LINE) as line:
                prefetch_panels(line, self.given.upcoming_stride, self._tile.panels)


def prefetch_panels(address: Value, stride: Value, panels: int, lines: int = 1) -> None:
    """Into the second level, which can wait for many more lines at once than the first."""
    for panel in range(panels):
        if panel:  # an odd one is reached with the stride as an index
            address = address + stride if panel % 2 else (address + stride).opaque()
        for line in range(lines):
            (address + line * CACHE_LINE).prefetch(level=2)


class Pointer(Variable):
    """An address that moves on by itself, which spares a loop from working it out of its index."""

    def advance(self, nbytes: Value | int) -> None:
        """After its last use, so that LLVM needs no copy of it."""
        self.set((self.get() + nbytes).opaque())
