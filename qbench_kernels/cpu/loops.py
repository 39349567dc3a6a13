"""The one loop nest around the microkernels. It knows them only by address, so it is compiled once.

for each token, in parallel:              quantize or copy it into its tile's records
for each item, in parallel:               some bands of rows by some tiles of tokens
    for each span of columns:             the item's activations for a span stay in L2
        for each band:                    a tile's panels; unpacked, a span of them stays in L1
            for each tile of tokens:      add to the totals
    write the totals out, with the bias

A band's panels lie far apart, each just after one of the band before. So an item reads a few long streams,
which the core's prefetcher follows better than one, or than many short ones.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Frame, int64_fields
from qbench_kernels.codegen.vector import CACHE_LINE, F32, Function, Type, Value


class Nest(ctypes.Structure):
    """What is the same in every call of one shape."""

    _fields_ = (
        # Functions: `last_kernel` takes the tokens that are left over, and `unpack` may be zero.
        *int64_fields("prepare kernel last_kernel unpack"),
        *int64_fields("rows columns tokens panels blocks block_size strips"),
        # Bytes of a block: of a packed panel, an unpacked one, and a token.
        *int64_fields("packed_bytes unpacked_bytes token_bytes"),
        *int64_fields("tile_panels tile_tokens span_blocks item_bands item_tokens row_items"),
        # A thread's scratch holds its unpacked weights, and then its totals.
        *int64_fields("totals_at"),
    )


@dataclass(frozen=True)
class Part:
    """Some tokens' product with one matrix, of which an item takes some rows."""

    weights: Value  # the panel that holds the matrix's first row
    skipped: Value | int  # rows of that panel that belong to another matrix
    records: Value
    tokens: Value  # that the microkernels run on
    results: Value  # how many of those count
    y: Callable[[Value], Value]  # where a token's result goes
    bias: Value  # or zero


def ceil_div(a: Value, b: Value | int) -> Value:
    return (a + b - 1) // b


def prepare_token(
    nest: SimpleNamespace,
    row: Value,
    records: Value,
    token: Value,
    tokens: Value,
    start: Value | int,
    stop: Value,
) -> None:
    """The blocks from `start` to `stop`."""
    first = token - token % nest.tile_tokens
    count = (tokens - first).min(nest.tile_tokens)
    tile = records + (first * nest.blocks + count * start) * nest.token_bytes
    columns = (stop - start) * nest.block_size
    nest.prepare.call(row + nest.block_size * start * 4, columns, tile, token - first, count)


def prepare(f: Function, isa: Isa, *, item: Value) -> None:
    """Its units are tokens. `x` is float32, and `x_stride` is in bytes."""
    frame = Frame(item)
    given = frame.named("nest start stop x x_stride records")
    nest = given.nest.fields(Nest)
    with f.range(frame.stop, start=frame.start) as token:
        row = given.x + token * given.x_stride
        prepare_token(nest, row, given.records, token, nest.tokens, given.start, given.stop)


def multiply(f: Function, isa: Isa, *, item: Value) -> None:
    """Its units are the nest's items. `y` is contiguous float32, and `bias` may be zero."""
    frame = Frame(item)
    given = frame.named("nest weights records y bias")
    nest = given.nest.fields(Nest)
    with f.range(frame.stop, start=frame.start) as unit:
        first = unit // nest.row_items * nest.item_tokens
        tokens = (nest.tokens - first).min(nest.item_tokens)
        records = given.records + first * nest.blocks * nest.token_bytes
        part = Part(
            given.weights,
            0,
            records,
            tokens,
            tokens,
            lambda token: given.y + (first + token) * nest.rows * 4,
            given.bias,
        )
        multiply_rows(f, isa, nest, part, unit % nest.row_items, frame.scratch)


def multiply_rows(
    f: Function, isa: Isa, nest: SimpleNamespace, part: Part, row_item: Value, buffer: Value
) -> None:
    blocks, tokens = nest.blocks, part.tokens
    panel_stride = blocks * nest.packed_bytes
    first_panel = row_item * nest.item_bands * nest.tile_panels
    panels = ceil_div(nest.rows + part.skipped, isa.lanes) - first_panel
    panels = panels.max(0).min(nest.item_bands * nest.tile_panels)
    bands, band_bytes = ceil_div(panels, nest.tile_panels), nest.tile_panels * isa.vector_bytes
    totals = buffer + nest.totals_at  # [band][token][panel][lane]
    weights = part.weights + first_panel * panel_stride
    stream_stride = bands * panel_stride
    shortest, longer = panels // bands.max(1), panels % bands.max(1)  # that many bands have one panel more
    unpacks, tiles = nest.unpack.differs(0), ceil_div(tokens, nest.tile_tokens)

    with f.range(bands * tokens * band_bytes, step=isa.vector_bytes) as offset:
        (totals + offset).store(f.constant(isa.floats, 0))
    with f.range(blocks, step=nest.span_blocks) as first_block:
        span = (blocks - first_block).min(nest.span_blocks)
        columns, span_start = span * nest.block_size, weights + first_block * nest.packed_bytes
        share = span * nest.strips * CACHE_LINE  # what one tile prefetches
        with f.range(bands) as band:
            packed = span_start + band * panel_stride
            live = (band < longer).select(shortest + 1, shortest)
            with f.when(unpacks), f.range(live) as panel:
                nest.unpack.call(
                    packed + panel * stream_stride, columns, buffer + panel * span * nest.unpacked_bytes
                )
            source = unpacks.select(buffer, packed)
            stride = unpacks.select(span * nest.unpacked_bytes, stream_stride)
            following = (band + 1 < bands).select(
                packed + panel_stride, span_start + span * nest.packed_bytes
            )
            with f.range(tiles) as index:
                token = index * nest.tile_tokens
                count = (tokens - token).min(nest.tile_tokens)
                x = part.records + (token * blocks + first_block * count) * nest.token_bytes
                # The tiles take turns to fetch the weights that are unpacked next.
                done = index // nest.tile_panels * share
                upcoming = following + index % nest.tile_panels * stream_stride + done
                upcoming = (done < span * nest.packed_bytes).select(upcoming, buffer)
                kernel = count.equals(nest.tile_tokens).select(nest.kernel, nest.last_kernel)
                kernel.call(
                    source, stride, live, x, columns, totals + (band * tokens + token) * band_bytes, upcoming
                )

    with f.range(part.results) as token:
        y = part.y(token)
        with f.range(nest.tile_panels) as stream, f.range((panels - stream * bands).min(bands)) as band:
            row = (first_panel + stream * bands + band) * isa.lanes - part.skipped
            source = totals + (band * tokens + token) * band_bytes + stream * isa.vector_bytes
            is_whole = (row > -1) & (row + isa.lanes - 1 < nest.rows)
            with f.when(is_whole):
                _write(isa.floats, source, part.bias, y, row)
            with (
                f.when(is_whole ^ 1),
                f.range((nest.rows - row).min(isa.lanes), start=(row * -1).max(0)) as lane,
            ):
                _write(F32, source + lane * 4, part.bias, y, row + lane)


def _write(unit: Type, source: Value, bias: Value, y: Value, row: Value) -> None:
    (y + row * 4).store(total := source.load(unit))
    with y.f.when(bias.differs(0)):
        (y + row * 4).store(total + (bias + row * 4).load(unit))
