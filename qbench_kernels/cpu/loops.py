"""The one loop nest around the microkernels. It knows them only by address, so it is compiled once.

for each token, in parallel:              quantize or copy it into its records
for each item, in parallel:               some bands of rows by some tiles of tokens
    for each chunk of columns:            the item's activations for a chunk stay in L2
        for each band:                    a tile's panels
            for each span of the chunk:   the band's weights for a span stay in L1, packed or unpacked
                for each tile of tokens:  add to the totals, and prefetch a share of the next span
                add the loud activations
            after the last chunk, write the totals out, with the bias

With one chunk, a band leaves that to the next one's first tiles, whose arithmetic hides the stores' misses.

If one tile takes all the tokens and reads packed weights, there is one pass, which memory bounds. A band's
panels then lie far apart, each just after one of the band before. So an item reads a few long streams, which
the core's prefetcher follows better than one, or than many short ones.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Frame, int64_fields
from qbench_kernels.codegen.vector import F32, I64, Function, Type, Value, Variable
from qbench_kernels.cpu import loud
from qbench_kernels.cpu.activations import BLOCK, list_bytes
from qbench_kernels.cpu.sweep import Sweep

MOST_PANELS = 16  # of a tile


class Nest(ctypes.Structure):
    """What is the same in every call of one shape."""

    _fields_ = (
        # Functions, and the rows of `loud.directory`. `unpack`, `loud` and `sort` may be zero.
        *int64_fields("prepare unpack loud sort directory directory_stride"),
        *int64_fields("rows columns tokens panels panel_bytes"),
        # Shifts from columns to blocks of weights and to records, and the bytes of each.
        *int64_fields("block_shift record_shift packed_bytes unpacked_bytes record_bytes"),
        # Tiles are as even as they can be: wide ones, then narrow ones, and then perhaps a short one.
        *int64_fields("wide_kernel wide_tokens wide_tiles narrow_kernel narrow_tokens narrow_tiles"),
        *int64_fields("short_kernel short_tokens"),
        *int64_fields("tile_panels chunk span item_bands item_tiles row_items"),
        # Bytes: how far ahead one pass prefetches, if at all, and a strip's share of a stream.
        *int64_fields("prefetch strip_bytes"),
        # A thread's scratch holds its unpacked weights, and then these.
        *int64_fields("totals_at buckets_at"),
    )


@dataclass(frozen=True)
class Part:
    """Some tiles' product with one matrix, of which an item takes some rows."""

    weights: Value  # the panel that holds the matrix's first row
    skipped: Value | int  # rows of that panel that belong to another matrix
    records: Value
    places: Value  # how many tokens have records there
    first: Value  # the place of its first token
    tiles: tuple[Value, ...]  # how many are wide, narrow and short
    results: Value  # how many of their tokens count
    y: Value  # the first row of results
    bias: Value  # or zero
    order: Value | None = None  # each token's row of results, as int64, if they do not follow one another


@dataclass(frozen=True)
class _Band:
    panel: Value  # its first
    live: Value  # how many of its panels exist
    totals: Value  # float32 [token][panel][lane]


def ceil_div(a: Value, b: Value | int) -> Value:
    return (a + b - 1) // b


def prepare(f: Function, isa: Isa, *, item: Value) -> None:
    """Its units are tokens. `x` is float32, and `x_stride` is in bytes."""
    frame = Frame(item)
    given = frame.named("nest x x_stride records")
    nest = given.nest.fields(Nest)
    with f.range(frame.stop, start=frame.start) as token:
        nest.prepare.call(given.x + token * given.x_stride, nest.columns, given.records, token, nest.tokens)


def multiply(f: Function, isa: Isa, *, item: Value) -> None:
    """Its units are the nest's items. `y` is contiguous float32, and `bias` may be zero."""
    frame = Frame(item)
    given = frame.named("nest weights records y bias")
    nest = given.nest.fields(Nest)

    def tiles_before(tile: Value) -> tuple[Value, Value, Value]:
        wide = tile.min(nest.wide_tiles)
        narrow = (tile - wide).min(nest.narrow_tiles)
        return wide, narrow, (tile - wide - narrow).min(nest.short_tokens.min(1))

    with f.range(frame.stop, start=frame.start) as unit:
        first_tile = unit // nest.row_items * nest.item_tiles
        before, after = tiles_before(first_tile), tiles_before(first_tile + nest.item_tiles)
        first, tiles = _tokens_in(nest, before), tuple(b - a for a, b in zip(before, after, strict=True))
        part = Part(
            given.weights,
            0,
            given.records,
            nest.tokens,
            first,
            tiles,
            _tokens_in(nest, tiles),
            given.y + first * nest.rows * 4,
            given.bias,
        )
        Item(isa, nest, part, unit % nest.row_items, frame.scratch).multiply()


def _kernels(nest: SimpleNamespace) -> list[tuple[Value, Value]]:
    return [
        (getattr(nest, f"{size}_kernel"), getattr(nest, f"{size}_tokens"))
        for size in ("wide", "narrow", "short")
    ]


def _tokens_in(nest: SimpleNamespace, tiles: tuple[Value, ...]) -> Value:
    first, *others = (count * tokens for count, (_, tokens) in zip(tiles, _kernels(nest), strict=False))
    return sum(others, first)


class Item:
    """Emits the loops of one item: number `row_item` of a part's rows, by all its tiles."""

    def __init__(self, isa: Isa, nest: SimpleNamespace, part: Part, row_item: Value, scratch: Value) -> None:
        self._f, self._isa, self._nest, self._part, self._scratch = scratch.f, isa, nest, part, scratch
        most = nest.item_bands * nest.tile_panels
        self._first_panel = row_item * most
        self._panels = (ceil_div(nest.rows + part.skipped, isa.lanes) - self._first_panel).max(0).min(most)
        self._bands = bands = ceil_div(self._panels, nest.tile_panels)
        self._token_bytes = nest.tile_panels * isa.vector_bytes  # of a band's totals
        self._x_stride, self._unpacks = part.places * nest.record_bytes, nest.unpack.differs(0)
        tiles = sum(part.tiles[1:], part.tiles[0])
        self._is_one_pass = is_one_pass = tiles.equals(1) & (self._unpacks ^ 1)
        # In panels: from a band to the next, and from a panel of a band to the next.
        self._band_step = is_one_pass.select(bands.like(1), nest.tile_panels)
        self._panel_step = is_one_pass.select(bands, 1)
        self._stream_stride = self._panel_step * nest.panel_bytes

        pace = ceil_div(nest.strip_bytes, tiles.max(1))
        pace = (is_one_pass & nest.prefetch.equals(0)).select(pace.like(0), pace)
        self._sweep = self._f.record(
            Sweep,
            x_stride=self._x_stride,
            upcoming_stride=self._stream_stride,
            pace=pace,
            results_stride=nest.rows * 4,
        )
        # Of an item's bands only the last may have fewer rows, and that one writes its own totals.
        self._defers = (
            (nest.chunk + 1 > nest.columns) & (is_one_pass ^ 1) & tiles.like(part.skipped).equals(0)
        )
        self._zeros = self._f.stack(MOST_PANELS * isa.vector_bytes)
        with self._f.when(self._defers):
            _clear(isa, self._zeros, self._token_bytes)

    def multiply(self) -> None:
        f, nest, loud_segments = self._f, self._nest, self._sort_loud()
        totals_bytes = _tokens_in(nest, self._part.tiles) * self._token_bytes
        with f.range(nest.columns, step=nest.chunk) as chunk, f.range(self._bands) as number:
            end = (chunk + nest.chunk).min(nest.columns)
            # With one chunk, the bands take turns on the same memory.
            place = (nest.chunk < nest.columns).select(number, 0)
            band = self._band(number, self._scratch + nest.totals_at + place * totals_bytes)
            inherits = self._defers & (number > 0)
            with f.when(chunk.equals(0) & (inherits ^ 1)):
                _clear(self._isa, band.totals, totals_bytes)
            after_chunk = (number + 1 < self._bands).select(
                self._packed_at(band.panel + self._band_step, chunk), self._packed_at(self._first_panel, end)
            )
            position = Variable(chunk)
            with f.repeat_while(lambda: position.get() < end):
                column = position.get()
                loud_stop = loud.next_stop(loud_segments, column).min(nest.columns)
                position.set(stop := (column + nest.span).min(end).min(loud_stop))
                following = (stop < end).select(self._packed_at(band.panel, stop), after_chunk)
                self._multiply_span(band, column, stop, following, inherits & column.equals(0))
                first = (stop - 1) // loud.SEGMENT * loud.SEGMENT
                with f.when(stop.equals(loud_stop) & (loud_segments & loud.segment_bit(first)).differs(0)):
                    self._add_loud(band, first, stop)
            with f.when(end.equals(nest.columns) & ((self._defers & (number + 1 < self._bands)) ^ 1)):
                self._write_out(band)

    def _band(self, number: Value, totals: Value) -> _Band:
        before = number * self._band_step
        live = ceil_div(self._panels - before, self._panel_step).min(self._nest.tile_panels)
        return _Band(self._first_panel + before, live, totals)

    def _packed_at(self, panel: Value, column: Value) -> Value:
        nest = self._nest
        return (
            self._part.weights + panel * nest.panel_bytes + (column >> nest.block_shift) * nest.packed_bytes
        )

    def _multiply_span(self, band: _Band, column: Value, stop: Value, following: Value, owes: Value) -> None:
        """`following` is where the next span's weights are. If it `owes`, the totals are the last band's."""
        f, nest, part, sweep, unpacks = self._f, self._nest, self._part, self._sweep, self._unpacks
        columns, packed = stop - column, self._packed_at(band.panel, column)
        unpacked_stride = (columns >> nest.block_shift) * nest.unpacked_bytes
        with f.when(unpacks), f.range(band.live) as panel:
            nest.unpack.call(
                packed + panel * self._stream_stride, columns, self._scratch + panel * unpacked_stride
            )
        before = (band.panel - nest.tile_panels) * self._isa.vector_bytes
        sweep.store_fields(
            Sweep,
            owed_bias=part.bias.differs(0).select(part.bias + before, self._zeros),
            weights=unpacks.select(self._scratch, packed),
            panel_stride=unpacks.select(unpacked_stride, self._stream_stride),
            live=band.live,
            columns=columns,
            upcoming=self._is_one_pass.select(packed + nest.prefetch, following),
        )
        x, token = part.records + (column >> nest.record_shift) * self._x_stride, column.like(0)
        for count, (kernel, width) in zip(part.tiles, _kernels(nest), strict=False):
            with f.when(count > 0):
                y = part.y + token * nest.rows * 4
                if part.order is not None:
                    y = part.y
                    sweep.store_fields(Sweep, order=part.order + 8 * token)
                sweep.store_fields(
                    Sweep,
                    x=x + (part.first + token) * nest.record_bytes,
                    tiles=count,
                    totals=band.totals + token * self._token_bytes,
                    results=stop.equals(nest.columns).select(y + band.panel * self._isa.vector_bytes, 0),
                    owed=owes.select(y + before, 0),
                )
                kernel.call(sweep)
            token += count * width

    def _sort_loud(self) -> Value:
        """Give the bits of the segments in which these tokens have loud values."""
        nest, part = self._nest, self._part
        segments = Variable(nest.loud.like(0))
        with self._f.when(nest.loud.differs(0)):
            lists = part.records + ceil_div(nest.columns, BLOCK) * self._x_stride
            segments.set(
                loud.sort_by_block(
                    lists + part.first * list_bytes(nest.columns),
                    nest.columns,
                    part.results,
                    self._token_bytes,
                    nest.directory_stride,
                    self._scratch + nest.buckets_at,
                )
            )
        with self._f.when(nest.sort.differs(0)):
            first, size = self._scratch + nest.buckets_at, loud.bucket_bytes(part.results)
            spare = first + ceil_div(nest.columns, BLOCK) * size
            with self._f.range(spare, start=first, step=size) as bucket:
                nest.sort.call(bucket, spare)
        return segments.get()

    def _add_loud(self, band: _Band, column: Value, stop: Value) -> None:
        nest, size = self._nest, loud.bucket_bytes(self._part.results)
        weights = (self._packed_at(band.panel, column), self._stream_stride, band.live)
        buckets = (
            self._scratch + nest.buckets_at + column // BLOCK * size,
            size,
            ceil_div(stop - column, BLOCK),
        )
        nest.loud.call(*weights, *buckets, band.totals, nest.directory, self._sweep.fields(Sweep).upcoming)

    def _write_out(self, band: _Band) -> None:
        f, isa, rows, part = self._f, self._isa, self._nest.rows, self._part
        with f.range(band.live) as panel:
            row = (band.panel + panel * self._panel_step) * isa.lanes - part.skipped
            totals, is_whole = (
                band.totals + panel * isa.vector_bytes,
                (row > -1) & (row + isa.lanes - 1 < rows),
            )
            with f.when(is_whole):
                _write(isa.floats, part, rows, row, totals, self._token_bytes)
            with f.when(is_whole ^ 1), f.range((rows - row).min(isa.lanes), start=(row * -1).max(0)) as lane:
                _write(F32, part, rows, row + lane, totals + lane * 4, self._token_bytes)


def _clear(isa: Isa, address: Value, nbytes: Value) -> None:
    with address.f.range(nbytes, step=isa.vector_bytes) as at:
        (address + at).store(address.f.constant(isa.floats, 0))


def _write(unit: Type, part: Part, rows: Value, row: Value, totals: Value, stride: Value) -> None:
    """Some rows' results, for each token."""
    f, bias = row.f, Variable(row.f.constant(unit, 0))
    with f.when(part.bias.differs(0)):
        bias.set((part.bias + row * 4).load(unit))
    with f.range(part.results) as token:
        place = token if part.order is None else (part.order + 8 * token).load(I64)
        (part.y + (place * rows + row) * 4).store((totals + token * stride).load(unit) + bias.get())
