"""Products with weights of plain floats, such as F16 and BF16 ones, which are read where they lie."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from qbench_kernels.codegen import floats, native
from qbench_kernels.codegen.functions import LaneSums
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task, absolute
from qbench_kernels.codegen.vector import F32, I64, Function, Value, Variable
from qbench_kernels.cpu.loops import ceil_div

TILE_ROWS = 4
_TOKEN_BLOCK_BYTES = 256 << 10  # of x, which stays in L2 while an item's rows go by
_ITEM_ROWS, _ITEM_PRODUCTS = 128, 1 << 19  # an item has at least one of these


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
    tile = tile_size(isa, tokens)
    block = max(1, _TOKEN_BLOCK_BYTES // (4 * cols * tile)) * tile
    row_items = -(-rows // (max(_ITEM_ROWS, _ITEM_PRODUCTS // (cols * tokens)) * threads)) * threads
    chunk = -(-rows // (row_items * TILE_ROWS)) * TILE_ROWS
    call = Call(
        native.address(_multiply, isa, dtype, tile), [*operands, *absolute(*shape, chunk, block)], owner=owner
    )
    return Task([call], -(-rows // chunk) * -(-tokens // block))


def tile_size(isa: Isa, tokens: int) -> int:
    most = 6 if isa.registers > 16 else 2
    return next(count for count in (1, 2, 4, most) if count >= min(tokens, most))


def experts_task(
    isa: Isa, dtype: str, shape: tuple[int, int, int], pairs: int, k: int, operands: Sequence[Address]
) -> Task:
    """`shape` is experts, rows and columns. The operands are y, x, the weights, and k ids for each token."""
    experts, rows, cols = shape
    chunk = max(1, _TOKEN_BLOCK_BYTES // (4 * cols * TILE_ROWS)) * TILE_ROWS
    call = Call(
        native.address(_multiply_experts, isa, dtype), [*operands, *absolute(rows, cols, chunk, pairs, k)]
    )
    return Task([call], experts * -(-rows // chunk))


def _multiply(f: Function, isa: Isa, dtype: str, tile_tokens: int, *, item: Value) -> None:
    frame = Frame(item)
    given = frame.named("y x weights rows cols tokens chunk block")
    row_items = ceil_div(given.rows, given.chunk)
    with (
        f.range(frame.stop, start=frame.start) as unit,
        _part(unit % row_items * given.chunk, given.chunk // TILE_ROWS, given.rows, 1) as first_row,
        _part(unit // row_items * given.block, given.block, given.tokens, tile_tokens) as token,
    ):
        places = (given.y + token * given.rows * 4, given.x + token * given.cols * 4, given.weights)
        multiply_tile(
            isa, dtype, given, first_row, *places, (given.tokens - token).min(tile_tokens), tile_tokens
        )


def _multiply_experts(f: Function, isa: Isa, dtype: str, *, item: Value) -> None:
    """Its units are (expert, chunk of rows). A chunk stays in the cache for all of its tokens."""
    frame = Frame(item)
    given = frame.named("y x weights ids rows cols chunk pairs k")
    row_items = ceil_div(given.rows, given.chunk)
    with (
        f.range(frame.stop, start=frame.start) as unit,
        f.range(given.pairs) as pair,
        f.when((given.ids + pair * 4).load(F32).to(I64).equals(unit // row_items)),
        _part(unit % row_items * given.chunk, given.chunk // TILE_ROWS, given.rows, 1) as first_row,
    ):
        weights = given.weights + unit // row_items * given.rows * given.cols * floats.SIZES[dtype]
        places = (given.y + pair * given.rows * 4, given.x + pair // given.k * given.cols * 4, weights)
        multiply_tile(isa, dtype, given, first_row, *places, pair.like(1), 1)


def multiply_tile(
    isa: Isa,
    dtype: str,
    given: Any,
    first_row: Value,
    y: Value,
    xs: Value,
    matrix: Value,
    count: Value,
    tile_tokens: int,
) -> None:
    """A tile's rows lie a quarter of the chunk apart, so that they are read as four long streams."""
    f, size, whole = y.f, floats.SIZES[dtype], given.cols - given.cols % isa.lanes
    cells = list(itertools.product(range(tile_tokens), range(TILE_ROWS)))
    rows = [first_row + given.chunk // TILE_ROWS * r for r in range(TILE_ROWS)]
    # Past the last row or token, a tile repeats it.
    w = [(matrix + row.min(given.rows - 1) * given.cols * size).opaque() for row in rows]
    x = [(xs + (count - 1).min(t) * given.cols * 4).opaque() for t in range(tile_tokens)]
    sums = {cell: Variable(f.constant(isa.floats, 0)) for cell in cells}
    with f.range(whole, step=isa.lanes) as column:
        weights = [floats.load(isa, start + column * size, dtype, isa.lanes) for start in w]
        for t, start in enumerate(x):
            values = (start + column * 4).load(isa.floats)
            for r, weight in enumerate(weights):
                sums[t, r].set(isa.in_order(isa.fma(weight, values, sums[t, r].get())))
    totals = [LaneSums() for _ in range(tile_tokens)]
    for t, r in cells:
        totals[t].add(sums[t, r].get())
    spilled = f.stack(4 * len(cells))
    for t, lanes in enumerate(totals):
        (spilled + 4 * TILE_ROWS * t).store(lanes.result())
    with f.range(count) as offset:
        for r, row in enumerate(rows):
            with f.when(row < given.rows):
                rest = _dot(isa, dtype, w[r], x[0] + offset * given.cols * 4, whole, given.cols)
                total = (spilled + (offset * TILE_ROWS + r) * 4).load(F32) + rest
                (y + (offset * given.rows + row) * 4).store(total)


def _part(start: Value, size: Value, total: Value, step: int) -> AbstractContextManager[Value]:
    return start.f.range((start + size).min(total), start=start, step=step)


def _dot(isa: Isa, dtype: str, w: Value, x: Value, start: Value, stop: Value) -> Value:
    """For the columns that fill no vector."""
    total = Variable(w.f.constant(F32, 0))
    with w.f.range(stop, start=start) as column:
        weight = floats.load(isa, w + column * floats.SIZES[dtype], dtype, 1)
        total.set(total.get() + weight * (x + column * 4).load(F32))
    return total.get()
