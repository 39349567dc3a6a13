"""The microkernel for float precision. It takes the same arguments, with activations as floats."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.step import Cell
from qbench_kernels.codegen.vector import CACHE_LINE, F32, Function, Value, Variable
from qbench_kernels.cpu import activations
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.microkernel import Running, Tile, panel_streams
from qbench_kernels.cpu.operands import FloatOperands
from qbench_kernels.cpu.records import PackedRecord, top_byte

# Independent sums that hide a multiply-add's latency, while decoding keeps the other pipes busy.
_CHAINS = 4


def float_microkernel(
    f: Function,
    isa: Isa,
    layout: Layout,
    tile: Tile,
    *,
    weights: Value,
    panel_stride: Value,
    live: Value,
    x: Value,
    columns: Value,
    totals_at: Value,
    upcoming: Value,
) -> None:
    """Short stretches of columns are summed on their own first, which keeps rounding errors small."""
    totals = Running(isa, tile, totals_at, f.constant(isa.floats, 0), in_registers=False)
    streams = panel_streams(tile, weights, panel_stride, live)
    if tile.unpacked:
        _add_unpacked(f, isa, layout, tile, totals, streams, x, columns, upcoming)
    else:
        _add_packed(f, isa, layout, tile, totals, streams, x, columns)


def _add_unpacked(
    f: Function,
    isa: Isa,
    layout: Layout,
    tile: Tile,
    totals: Running,
    streams: list[Value],
    x: Value,
    columns: Value,
    upcoming: Value,
) -> None:
    size = layout.strip_size
    sums = {cell: Variable(f.constant(isa.floats, 0)) for cell in tile.cells}
    with f.range(columns // size) as strip:
        (upcoming + strip * CACHE_LINE).prefetch(level=2)
        starts = [stream + strip * (size * isa.vector_bytes) for stream in streams]
        partial = {cell: variable.get() for cell, variable in sums.items()}
        for column in range(size):
            weights = [(start + column * isa.vector_bytes).load(isa.floats) for start in starts]
            _add_column(isa, partial, weights, _tokens(x, strip, 4 * size, tile), column)
        for cell, variable in sums.items():
            variable.set(partial[cell])
    for cell, variable in sums.items():
        totals[cell] += variable.get()


def _add_packed(
    f: Function,
    isa: Isa,
    layout: Layout,
    tile: Tile,
    totals: Running,
    streams: list[Value],
    x: Value,
    columns: Value,
) -> None:
    """With few tokens it is cheaper to multiply by the codes, and to scale each group's sum."""
    scheme, record = layout.scheme, activations.normalizing(layout)
    with f.range(columns // scheme.block_size) as block:
        packed = [PackedRecord(isa, layout, stream + block * layout.record_bytes) for stream in streams]
        panels = [FloatOperands(isa, layout, source) for source in packed]
        with f.range(layout.strips) as strip:
            for source in packed:
                source.prefetch(strip, tile.prefetch)
            tokens = _tokens(x, block * layout.strips + strip, record.record_bytes, tile)
            for index, first in enumerate(range(0, layout.strip_size, scheme.group_size)):
                group = (strip * layout.strip_size + first) // scheme.group_size
                sums = _sum_codes(isa, panels, tokens, strip, range(first, first + scheme.group_size))
                for p, panel in enumerate(panels):
                    scale, low = panel.scale(group), panel.min(group) if scheme.min_sign else None
                    for t, token in enumerate(tokens):
                        part = sums[t, p] * scale
                        if low is not None:
                            part = isa.fma(
                                low, isa.broadcast_one(token + record.sums_at + 4 * index, F32), part
                            )
                        totals[t, p] = isa.fma(
                            part, isa.broadcast_one(token + record.power_at, F32), totals[t, p]
                        )


def _sum_codes(
    isa: Isa, panels: Sequence[FloatOperands], tokens: Sequence[Value], strip: Value, columns: range
) -> dict[Cell, Value]:
    chains: list[dict[Cell, Value]] = [{} for _ in range(-(-_CHAINS // (len(panels) * len(tokens))))]
    for first in columns[::4]:
        quads = [panel.quad(strip, first // 4) for panel in panels]
        for column in range(first, first + 4):
            codes = [top_byte(quad, column % 4).to(F32) for quad in quads]
            _add_column(isa, chains[column % len(chains)], codes, tokens, column)
    return {cell: reduce(operator.add, (chain[cell] for chain in chains)) for cell in chains[0]}


def _tokens(x: Value, strip: Value, record_bytes: int, tile: Tile) -> list[Value]:
    """Where each token's record for a strip is."""
    first = x + strip * (record_bytes * tile.tokens)
    return [first + record_bytes * t for t in range(tile.tokens)]


def _add_column(
    isa: Isa, sums: dict[Cell, Value], weights: Sequence[Value], tokens: Iterable[Value], column: int
) -> None:
    for t, token in enumerate(tokens):
        value = isa.broadcast(token, column, F32)
        for p, weight in enumerate(weights):
            sums[t, p] = isa.in_order(
                isa.fma(weight, value, sums[t, p]) if (t, p) in sums else weight * value
            )
