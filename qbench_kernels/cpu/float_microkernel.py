"""The microkernel for float precision. It takes the same arguments, with activations as floats."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.step import Cell
from qbench_kernels.codegen.vector import F32, Function, Value, Variable
from qbench_kernels.cpu.float_activations import normalizing
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.operands import FloatOperands
from qbench_kernels.cpu.records import PackedRecord, top_byte
from qbench_kernels.cpu.sweep import Cursor, Tile

# Independent sums that hide a multiply-add's latency, while decoding keeps the other pipes busy.
_CHAINS = 4

_Records = Callable[[Value], list[Value]]  # where each token's record for a strip is


def float_microkernel(f: Function, isa: Isa, layout: Layout, tile: Tile, *, sweep: Value) -> None:
    """Short stretches of columns are summed on their own first, which keeps rounding errors small."""
    cursor = Cursor(isa, tile, sweep)
    record_bytes = 4 * layout.strip_size if tile.unpacked else normalizing(layout).record_bytes
    with cursor.tiles(record_bytes) as (x, totals):

        def tokens_at(strip: Value) -> list[Value]:
            first = (x + strip * cursor.given.x_stride).opaque()
            return [first + record_bytes * t for t in range(tile.tokens)]

        (_add_unpacked if tile.unpacked else _add_packed)(f, isa, layout, cursor, totals, tokens_at)


def _add_unpacked(
    f: Function, isa: Isa, layout: Layout, cursor: Cursor, totals: dict[Cell, Value], tokens_at: _Records
) -> None:
    size = layout.strip_size
    sums = {cell: Variable(f.constant(isa.floats, 0)) for cell in totals}
    with f.range(cursor.given.columns // size) as strip:
        cursor.prefetch_for_strip()
        starts, tokens = (
            [stream + strip * (size * isa.vector_bytes) for stream in cursor.streams],
            tokens_at(strip),
        )
        partial = {cell: variable.get() for cell, variable in sums.items()}
        for column in range(size):
            weights = [(start + column * isa.vector_bytes).load(isa.floats) for start in starts]
            _add_column(isa, partial, weights, tokens, column)
        for cell, variable in sums.items():
            variable.set(partial[cell])
    for cell, total in totals.items():
        total.store(total.load(isa.floats) + sums[cell].get())


def _add_packed(
    f: Function, isa: Isa, layout: Layout, cursor: Cursor, totals: dict[Cell, Value], tokens_at: _Records
) -> None:
    """With few tokens it is cheaper to multiply by the codes, and to scale each group's sum."""
    scheme, record = layout.scheme, normalizing(layout)
    with f.range(cursor.given.columns // scheme.block_size) as block:
        packed = [
            PackedRecord(isa, layout, (stream + block * layout.record_bytes).opaque())
            for stream in cursor.streams
        ]
        panels = [FloatOperands(isa, layout, source) for source in packed]
        with f.range(layout.strips) as strip:
            cursor.prefetch_for_strip()
            tokens = tokens_at(block * layout.strips + strip)
            for index, first in enumerate(range(0, layout.strip_size, scheme.group_size)):
                group = (strip * layout.strip_size + first) // scheme.group_size * isa.vector_bytes
                sums = _sum_codes(isa, panels, tokens, strip, range(first, first + scheme.group_size))
                for p, panel in enumerate(panels):
                    scale, low = panel.scale(group), panel.min(group) if scheme.min_sign else None
                    for t, token in enumerate(tokens):
                        part = sums[t, p] * scale
                        if low is not None:
                            part = isa.fma(
                                low, isa.broadcast_one(token + record.sums_at + 4 * index, F32), part
                            )
                        power = isa.broadcast_one(token + record.power_at, F32)
                        totals[t, p].store(isa.fma(part, power, totals[t, p].load(isa.floats)))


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


def _add_column(
    isa: Isa, sums: dict[Cell, Value], weights: Sequence[Value], tokens: Iterable[Value], column: int
) -> None:
    for t, token in enumerate(tokens):
        value = isa.broadcast(token, column, F32)
        for p, weight in enumerate(weights):
            sums[t, p] = isa.in_order(
                isa.fma(weight, value, sums[t, p]) if (t, p) in sums else weight * value
            )
