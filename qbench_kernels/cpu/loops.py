"""The one loop nest around the tiles. It knows them only by address, so it is compiled once.

for each block of tokens:                 bounds the scratch memory
    for each token, in parallel:          round or copy it into its tile's records
    for each item, in parallel:           some bands of rows by some tiles of tokens
        for each span of columns:         the item's activations for a span stay in L2
            for each band:                a tile's panels; unpacked, a span of them stays in L1
                for each tile of tokens:  add to the totals
        write the totals out, with the bias
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.parallel import int64_fields
from qbench_kernels.codegen.vector import CACHE_LINE, F32, Function, Type, Value


class Nest(ctypes.Structure):
    """What is the same in every call of one shape."""

    _fields_ = (
        # Functions: `last_tile` takes the tokens that are left over, and `prepare` and `unpack` may be zero.
        *int64_fields("parallel_for team work prepare_task multiply_task prepare tile last_tile unpack"),
        *int64_fields("rows columns tokens panels block_size strip_size threads prepare_threads"),
        # Bytes of a block: of a packed panel, an unpacked one, and a token.
        *int64_fields("packed_bytes unpacked_bytes token_bytes"),
        *int64_fields("tile_panels tile_tokens span_blocks item_bands item_tokens block_tokens"),
        # Scratch holds the activations, then for each thread its unpacked weights and its totals.
        *int64_fields("slots_at slot_bytes totals_at"),
    )


class _TokenBlock(ctypes.Structure):
    _fields_ = int64_fields("nest weights x x_stride y bias scratch tokens")


def _ceil_div(a: Value, b: Value) -> Value:
    return (a + b - 1) // b


def _row_items(nest: SimpleNamespace) -> Value:
    return _ceil_div(nest.panels, nest.item_bands * nest.tile_panels)


def multiply(
    f: Function,
    isa: Isa,
    *,
    nest_at: Value,
    weights: Value,
    x: Value,
    x_stride: Value,
    y: Value,
    bias: Value,
    scratch: Value,
) -> None:
    """`x` and `y` are float32, and `y` is contiguous. `x_stride` is in bytes, and `bias` may be zero."""
    nest = nest_at.fields(Nest)
    with f.range(nest.tokens, step=nest.block_tokens) as first:
        tokens = (nest.tokens - first).min(nest.block_tokens)
        job = f.record(
            _TokenBlock,
            nest=nest_at,
            weights=weights,
            x=x + first * x_stride,
            x_stride=x_stride,
            y=y + first * nest.rows * 4,
            bias=bias,
            scratch=scratch,
            tokens=tokens,
        )
        tiles, items = (
            _ceil_div(tokens, nest.tile_tokens),
            _row_items(nest) * _ceil_div(tokens, nest.item_tokens),
        )
        with f.when(nest.prepare.differs(0)):
            nest.parallel_for.call(nest.prepare_task, job, tiles, nest.prepare_threads, nest.team, nest.work)
        nest.parallel_for.call(nest.multiply_task, job, items, nest.threads, nest.team, nest.work)


def prepare_task(f: Function, isa: Isa, *, job_at: Value, tile: Value, slot: Value) -> None:
    job = job_at.fields(_TokenBlock)
    nest = job.nest.fields(Nest)
    first = tile * nest.tile_tokens
    count = (job.tokens - first).min(nest.tile_tokens)
    records = job.scratch + first * (nest.columns // nest.block_size) * nest.token_bytes
    with f.range(count) as token:
        nest.prepare.call(job.x + (first + token) * job.x_stride, nest.columns, records, token, count)


def multiply_task(f: Function, isa: Isa, *, job_at: Value, item: Value, slot: Value) -> None:
    job = job_at.fields(_TokenBlock)
    nest = job.nest.fields(Nest)
    blocks = nest.columns // nest.block_size
    panel_stride = blocks * nest.packed_bytes
    first_panel = item % _row_items(nest) * nest.item_bands * nest.tile_panels
    first_token = item // _row_items(nest) * nest.item_tokens
    panels = (nest.panels - first_panel).min(nest.item_bands * nest.tile_panels)
    tokens = (job.tokens - first_token).min(nest.item_tokens)
    bands, band_bytes = _ceil_div(panels, nest.tile_panels), nest.tile_panels * isa.vector_bytes
    buffer = job.scratch + nest.slots_at + slot * nest.slot_bytes
    totals = buffer + nest.totals_at  # [band][token][panel][lane]
    weights = job.weights + first_panel * panel_stride
    unpacks = nest.unpack.differs(0)

    with f.range(bands * tokens * band_bytes, step=isa.vector_bytes) as offset:
        (totals + offset).store(f.constant(isa.floats, 0))
    with f.range(blocks, step=nest.span_blocks) as first_block:
        span = (blocks - first_block).min(nest.span_blocks)
        columns, span_start = span * nest.block_size, weights + first_block * nest.packed_bytes
        share = columns // nest.strip_size * CACHE_LINE  # what one tile prefetches
        with f.range(bands) as band:
            packed = span_start + band * nest.tile_panels * panel_stride
            live = (panels - band * nest.tile_panels).min(nest.tile_panels)
            with f.when(unpacks), f.range(live) as panel:
                nest.unpack.call(
                    packed + panel * panel_stride, columns, buffer + panel * span * nest.unpacked_bytes
                )
            source, stride = (
                unpacks.select(buffer, packed),
                unpacks.select(span * nest.unpacked_bytes, panel_stride),
            )
            following = (band + 1 < bands).select(
                packed + nest.tile_panels * panel_stride, span_start + span * nest.packed_bytes
            )
            with f.range(_ceil_div(tokens, nest.tile_tokens)) as index:
                token = index * nest.tile_tokens
                count = (tokens - token).min(nest.tile_tokens)
                x = job.scratch + ((first_token + token) * blocks + first_block * count) * nest.token_bytes
                # The tiles take turns to fetch the weights that are unpacked next.
                done = index // nest.tile_panels * share
                upcoming = following + index % nest.tile_panels * panel_stride + done
                upcoming = (done < span * nest.packed_bytes).select(upcoming, buffer)
                tile = count.equals(nest.tile_tokens).select(nest.tile, nest.last_tile)
                tile.call(
                    source, stride, live, x, columns, totals + (band * tokens + token) * band_bytes, upcoming
                )

    with f.range(tokens) as token, f.range(bands) as band:
        row = (first_panel + band * nest.tile_panels) * isa.lanes
        y = job.y + ((first_token + token) * nest.rows + row) * 4
        bias = job.bias.differs(0).select(job.bias + row * 4, 0)
        count = (nest.rows - row).min(nest.tile_panels * isa.lanes)
        whole = count - count % isa.lanes
        source = totals + (band * tokens + token) * band_bytes
        _write(f, isa.floats, source, bias, y, 0, whole)
        _write(f, F32, source, bias, y, whole, count)


def _write(
    f: Function, unit: Type, totals: Value, bias: Value, y: Value, start: Value | int, stop: Value
) -> None:
    with f.range(stop * 4, start=start * 4, step=unit.nbytes) as offset:
        total = (totals + offset).load(unit)
        (y + offset).store(total)
        with f.when(bias.differs(0)):
            (y + offset).store(total + (bias + offset).load(unit))
