"""An adapter's change to a product, y = (x @ a.T * scales) @ b, where the rank between `a` and `b` is small.

An item takes its tokens through both factors. So threads need not meet between the two, and the task joins
the phase of the product that it changes. Each token is summed on its own, in one order, whatever the tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import SimpleNamespace

from qbench_kernels.codegen import floats, native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task, absolute
from qbench_kernels.codegen.vector import CACHE_LINE, F32, Function, Value, Variable
from qbench_kernels.cpu import row_major
from qbench_kernels.cpu.loops import ceil_div

PANEL = 64  # of the result's rows, which lie together in `b` so that it is read as one stream
_TILE_VECTORS = 4
_PREFETCH_BYTES = 2048
_ITEM_TILES = 8


def task(
    isa: Isa, dtype: str, shape: tuple[int, int, int, int], threads: int, operands: Sequence[Address]
) -> Task:
    """`shape` is rows, columns, rank and tokens. The operands are y, x, a, b and the scales.

    `a` is (rank, columns) and `b` is (panels, rank, PANEL), both of `dtype`.
    """
    rows, cols, rank, tokens = shape
    tile = row_major.tile_size(isa, tokens)
    block = tile * min(_ITEM_TILES, -(-tokens // (tile * threads)))
    token_items = -(-tokens // block)
    # Each part of the rows repeats the first product, which pays only where that is the smaller one.
    row_items = max(1, min(threads // token_items, rows // (2 * cols)))
    chunk = -(-rows // (row_items * PANEL)) * PANEL
    function = native.address(_multiply, isa, dtype, tile)
    call = Call(function, [*operands, *absolute(*shape, chunk, block)], 1, 4 * tile * rank)
    return Task([call], -(-rows // chunk) * token_items)


def _multiply(f: Function, isa: Isa, dtype: str, tile: int, *, item: Value) -> None:
    frame = Frame(item)
    given = frame.named("y x a b scales rows cols rank tokens chunk block")
    row_items = ceil_div(given.rows, given.chunk)
    with f.range(frame.stop, start=frame.start) as unit:
        first_row, first_token = unit % row_items * given.chunk, unit // row_items * given.block
        with f.range((first_token + given.block).min(given.tokens), start=first_token, step=tile) as token:
            count = (given.tokens - token).min(tile)
            _reduce(isa, dtype, given, given.x + token * given.cols * 4, frame.scratch, count, tile)
            places = [(count - 1).min(t) for t in range(tile)]  # past the last token, a tile repeats it
            ys = [given.y + (token + place) * given.rows * 4 for place in places]
            reduced = [frame.scratch + place * given.rank * 4 for place in places]
            row, stop = first_row, (first_row + given.chunk).min(given.rows)
            for vectors, lanes in ((_TILE_VECTORS, isa.lanes), (1, 1)):
                end = stop - (stop - row) % (vectors * lanes)
                with f.range(end, start=row, step=vectors * lanes) as at:
                    _expand(isa, dtype, given, reduced, ys, at, vectors, lanes)
                row = end


def _reduce(
    isa: Isa, dtype: str, given: SimpleNamespace, x: Value, reduced: Value, count: Value, tile: int
) -> None:
    """reduced = x @ a.T * scales, for `count` tokens."""
    f, tiles = x.f, ceil_div(given.rank, row_major.TILE_ROWS)
    a = SimpleNamespace(rows=given.rank, cols=given.cols, chunk=tiles * row_major.TILE_ROWS)
    with f.range(tiles) as first:
        row_major.multiply_tile(isa, dtype, a, first, reduced, x, given.a, count, tile)
    with f.range(count) as token, f.range(given.rank) as index:
        at = reduced + (token * given.rank + index) * 4
        at.store(at.load(F32) * (given.scales + index * 4).load(F32))


def _expand(
    isa: Isa,
    dtype: str,
    given: SimpleNamespace,
    reduced: list[Value],
    ys: list[Value],
    row: Value,
    vectors: int,
    lanes: int,
) -> None:
    """Some vectors of rows of y = reduced @ b, for a tile's tokens."""
    f, size = row.f, floats.SIZES[dtype]
    cells = list(itertools.product(range(len(ys)), range(vectors)))
    sums = {cell: Variable(f.constant(F32 * lanes, 0)) for cell in cells}
    panel = given.b + (row // PANEL * PANEL * given.rank + row % PANEL) * size
    with f.range(given.rank) as index:
        start = panel + index * (PANEL * size)
        for ahead in range(0, vectors * lanes * size, CACHE_LINE):
            (start + _PREFETCH_BYTES + ahead).prefetch()
        weights = [floats.load(isa, start + v * lanes * size, dtype, lanes) for v in range(vectors)]
        for t, own in enumerate(reduced):
            factor = (own + index * 4).load(F32).splat(lanes)
            for v, weight in enumerate(weights):
                sums[t, v].set(isa.fma(weight, factor, sums[t, v].get()))
    for t, v in cells:
        (ys[t] + (row + v * lanes) * 4).store(sums[t, v].get())
