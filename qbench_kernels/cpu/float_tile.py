"""The tile for float precision. It takes what `tile` describes, and multiplies by exactly decoded weights."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from qbench_kernels.cpu.isa.base import Isa
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.native import takes
from qbench_kernels.cpu.operands import FloatOperands
from qbench_kernels.cpu.records import PackedRecord
from qbench_kernels.cpu.tile import Cell, Running, Tile, panel_streams
from qbench_kernels.cpu.vector import CACHE_LINE, F32, Function, Value, Variable

# Independent sums that hide a multiply-add's latency, while decoding keeps the other pipes busy.
_CHAINS = 4


@takes(7)
def float_tile(f: Function, isa: Isa, layout: Layout, tile: Tile) -> None:
    """Short stretches of columns are summed on their own first, which keeps rounding errors small."""
    totals = Running(isa, tile, f.arguments[5], f.constant(isa.floats, 0), in_registers=False)
    (_add_unpacked if tile.unpacked else _add_packed)(f, isa, layout, tile, totals)


def _add_unpacked(f: Function, isa: Isa, layout: Layout, tile: Tile, totals: Running) -> None:
    x, columns, _, upcoming = f.arguments[3:]
    streams, size = panel_streams(f, tile), layout.strip_size
    sums = {cell: Variable(f.constant(isa.floats, 0)) for cell in tile.cells}
    with f.range(columns // size) as strip:
        (upcoming + strip * CACHE_LINE).prefetch(level=2)
        starts = [stream + strip * (size * isa.vector_bytes) for stream in streams]
        partial = {cell: variable.get() for cell, variable in sums.items()}
        for column in range(size):
            weights = [(start + column * isa.vector_bytes).load(isa.floats) for start in starts]
            _add_column(isa, partial, weights, _tokens(x, strip, size, tile), column)
        for cell, variable in sums.items():
            variable.set(partial[cell])
    for cell, variable in sums.items():
        totals[cell] += variable.get()


def _add_packed(f: Function, isa: Isa, layout: Layout, tile: Tile, totals: Running) -> None:
    (x, columns), streams = f.arguments[3:5], panel_streams(f, tile)
    with f.range(columns // layout.scheme.block_size) as block:
        packed = [PackedRecord(isa, layout, stream + block * layout.record_bytes) for stream in streams]
        panels = [FloatOperands(isa, layout, source) for source in packed]
        for source in packed:
            source.prefetch_factors(tile.prefetch)
        with f.range(layout.strips) as strip:
            for source in packed:
                source.prefetch(strip, tile.prefetch)
            tokens = _tokens(x, block * layout.strips + strip, layout.strip_size, tile)
            chains: list[dict[Cell, Value]] = [{} for _ in range(-(-_CHAINS // len(tile.cells)))]
            for column, weights in enumerate(zip(*(panel.columns(strip) for panel in panels), strict=True)):
                _add_column(isa, chains[column % len(chains)], weights, tokens, column)
            for cell in tile.cells:
                totals[cell] += reduce(operator.add, (chain[cell] for chain in chains))


def _tokens(x: Value, strip: Value, size: int, tile: Tile) -> list[Value]:
    """Where each token's floats for a strip are."""
    first = x + strip * (4 * size * tile.tokens)
    return [first + 4 * size * t for t in range(tile.tokens)]


def _add_column(
    isa: Isa, sums: dict[Cell, Value], weights: Sequence[Value], tokens: Iterable[Value], column: int
) -> None:
    for t, token in enumerate(tokens):
        value = isa.broadcast(token, column, F32)
        for p, weight in enumerate(weights):
            sums[t, p] = isa.in_order(
                isa.fma(weight, value, sums[t, p]) if (t, p) in sums else weight * value
            )
