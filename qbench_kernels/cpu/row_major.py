"""Products with weights of plain floats, such as F16 and BF16 ones, which are read where they lie."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager

from qbench_kernels.codegen import floats, native
from qbench_kernels.codegen.functions import LaneSums
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task, absolute
from qbench_kernels.codegen.vector import CACHE_LINE, F32, Function, Value, Variable
from qbench_kernels.cpu.loops import ceil_div

_TILE_ROWS = 4
_TOKEN_BLOCK_BYTES = 256 << 10  # of x, which stays in L2 while an item's rows go by
_ITEM_ROWS, _ITEM_PRODUCTS = 128, 1 << 19  # an item has at least one of these
_PREFETCH_BYTES = 8 << 10


def task(
    isa: Isa,
    dtype: str,
    shape: tuple[int, int, int],
    threads: int,
    operands: Sequence[Address],
    owner: object,
) -> Task:
    """`shape` is rows, columns and tokens. The operands are y, x and the weights, all contiguous."""
    rows, cols, tokens = shape
    most = 6 if isa.registers > 16 else 2
    tile = next(count for count in (1, 2, 4, most) if count >= min(tokens, most))
    block = max(1, _TOKEN_BLOCK_BYTES // (4 * cols * tile)) * tile
    row_items = -(-rows // (max(_ITEM_ROWS, _ITEM_PRODUCTS // (cols * tokens)) * threads)) * threads
    chunk = -(-rows // (row_items * _TILE_ROWS)) * _TILE_ROWS
    call = Call(
        native.address(_multiply, isa, dtype, tile), [*operands, *absolute(*shape, chunk, block)], owner=owner
    )
    return Task([call], -(-rows // chunk) * -(-tokens // block))


def _multiply(f: Function, isa: Isa, dtype: str, tile_tokens: int, *, item: Value) -> None:
    frame, size = Frame(item), floats.SIZES[dtype]
    given = frame.named("y x weights rows cols tokens chunk block")
    row_items, whole = ceil_div(given.rows, given.chunk), given.cols - given.cols % isa.lanes
    cells = list(itertools.product(range(tile_tokens), range(_TILE_ROWS)))
    with (
        f.range(frame.stop, start=frame.start) as unit,
        _part(unit % row_items, given.chunk, given.rows, _TILE_ROWS) as row,
        _part(unit // row_items, given.block, given.tokens, tile_tokens) as token,
    ):
        # Past the last row or token, a tile repeats it.
        w = [
            (given.weights + (row + r).min(given.rows - 1) * given.cols * size).opaque()
            for r in range(_TILE_ROWS)
        ]
        x = [
            (given.x + (token + t).min(given.tokens - 1) * given.cols * 4).opaque()
            for t in range(tile_tokens)
        ]
        ahead = w[0] + (given.cols * (size * _TILE_ROWS)).max(_PREFETCH_BYTES)
        sums = {cell: Variable(f.constant(isa.floats, 0)) for cell in cells}
        with f.range(whole, step=isa.lanes) as column:
            for line in range(0, _TILE_ROWS * size * isa.lanes, CACHE_LINE):
                (ahead + column * (_TILE_ROWS * size) + line).prefetch(level=2)
            weights = [floats.load(isa, start + column * size, dtype, isa.lanes) for start in w]
            for t, start in enumerate(x):
                values = (start + column * 4).load(isa.floats)
                for r, weight in enumerate(weights):
                    sums[t, r].set(isa.in_order(isa.fma(weight, values, sums[t, r].get())))
        totals = [LaneSums() for _ in range(tile_tokens)]
        for t, r in cells:
            totals[t].add(sums[t, r].get())
        for t, total in enumerate([each.result() for each in totals]):
            y = given.y + ((token + t) * given.rows + row) * 4
            with f.when(token + t < given.tokens):
                is_plain = (row + _TILE_ROWS - 1 < given.rows) & whole.equals(given.cols)
                with f.when(is_plain):
                    y.store(total)
                with f.when(is_plain ^ 1):
                    rows = (given.rows - row).min(_TILE_ROWS)
                    _finish_edge(isa, dtype, y, total, x[t], w[0], rows, whole, given.cols)


def _part(index: Value, size: Value, total: Value, step: int) -> AbstractContextManager[Value]:
    return index.f.range((index * size + size).min(total), start=index * size, step=step)


def _finish_edge(
    isa: Isa, dtype: str, y: Value, totals: Value, x: Value, w: Value, rows: Value, whole: Value, cols: Value
) -> None:
    """Add the columns that fill no vector, and write only the rows that exist."""
    f, spilled = y.f, y.f.stack(totals.type.nbytes)
    spilled.store(totals)
    with f.range(rows) as row:
        total = Variable((spilled + row * 4).load(F32))
        with f.range(cols, start=whole) as column:
            weight = floats.load(isa, w + (row * cols + column) * floats.SIZES[dtype], dtype, 1)
            total.set(total.get() + weight * (x + column * 4).load(F32))
        (y + row * 4).store(total.get())
