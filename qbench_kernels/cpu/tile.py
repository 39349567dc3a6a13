"""The tile: the micro-kernel that adds (panels x lanes) rows by a few tokens to their running totals.

At run time a tile takes
    weights, panel_stride   the first panel's records, and the distance to the next panel's
    live                    how many of its panels exist; it repeats the last one in place of the rest
    activations, columns    the tokens' records, and how many columns to go through
    totals                  float32 [token][panel][lane], which it adds to
    upcoming                an address from which a tile of unpacked weights prefetches, a line a strip
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from qbench_kernels.cpu import activations, arithmetic
from qbench_kernels.cpu.isa.base import Isa
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.native import takes
from qbench_kernels.cpu.operands import IntOperands, UnpackedInts, unpacked_int_bytes
from qbench_kernels.cpu.records import PackedRecord
from qbench_kernels.cpu.vector import CACHE_LINE, F32, I32, Function, Value, Variable

Cell = tuple[int, int]  # token, panel


@dataclass(frozen=True)
class Tile:
    panels: int
    tokens: int
    unpacked: bool  # whether it reads what `unpack_ints` or `unpack_floats` wrote
    prefetch: int  # how many bytes ahead of a packed stream; 0 for not at all

    @property
    def cells(self) -> list[Cell]:
        return list(itertools.product(range(self.tokens), range(self.panels)))


class Running:
    """A vector for each cell that outlives a loop: in registers if there is room, else in memory."""

    def __init__(self, isa: Isa, tile: Tile, memory: Value, kind: Value, *, in_registers: bool) -> None:
        self._type = kind.type
        self._places = {cell: memory + index * isa.vector_bytes for index, cell in enumerate(tile.cells)}
        self._held = {cell: Variable(self._load(cell)) for cell in tile.cells} if in_registers else {}

    def _load(self, cell: Cell) -> Value:
        return self._places[cell].load(self._type)

    def __getitem__(self, cell: Cell) -> Value:
        return self._held[cell].get() if self._held else self._load(cell)

    def __setitem__(self, cell: Cell, value: Value) -> None:
        (self._held[cell].set if self._held else self._places[cell].store)(value)

    def write_back(self) -> None:
        for cell, variable in self._held.items():
            self._places[cell].store(variable.get())


def panel_streams(f: Function, tile: Tile) -> list[Value]:
    weights, panel_stride, live = f.arguments[:3]
    return [weights] + [weights + (live - 1).min(panel) * panel_stride for panel in range(1, tile.panels)]


@takes(7)
def int8_tile(f: Function, isa: Isa, layout: Layout, tile: Tile) -> None:
    """Integer sums are exact and become floats once a block, so every tile gives the same bits."""
    x, columns, totals_at, upcoming = f.arguments[3:]
    scheme, streams = layout.scheme, panel_streams(f, tile)
    plan, record = arithmetic.derive(scheme, isa), activations.rounding(scheme, isa)
    # Beside the accumulators, a step needs its weights, two broadcasts or products, and a mask.
    spare = isa.registers - len(plan.digits) * (len(tile.cells) + tile.panels) - 4
    sums_fit = layout.strips == 1 or spare >= len(tile.cells)
    totals_fit = spare >= len(tile.cells) * min(2, layout.strips)
    totals = Running(isa, tile, totals_at, f.constant(isa.floats, 0), in_registers=totals_fit)
    zero = f.constant(isa.ints, 0)
    sums = Running(isa, tile, f.stack(len(tile.cells) * isa.vector_bytes), zero, in_registers=sums_fit)

    with f.range(columns // scheme.block_size) as block:
        tokens = [
            x + block * (tile.tokens * record.record_bytes) + t * record.record_bytes
            for t in range(tile.tokens)
        ]
        panels: Sequence[UnpackedInts]
        if tile.unpacked:
            panels = [UnpackedInts(isa, layout, s + block * unpacked_int_bytes(isa, layout)) for s in streams]
        else:
            packed = [PackedRecord(isa, layout, s + block * layout.record_bytes) for s in streams]
            panels = [IntOperands(isa, layout, source) for source in packed]
        for cell in tile.cells:
            sums[cell] = zero

        with f.range(layout.strips) as strip:
            if tile.unpacked:
                (upcoming + (block * layout.strips + strip) * CACHE_LINE).prefetch(level=2)
            else:
                for source in packed:
                    source.prefetch(strip, tile.prefetch)
            for first in range(0, layout.strip_size, plan.run):
                accumulators = _sum_run(isa, layout, panels, tokens, strip, first)
                group = strip * (layout.strip_size // scheme.group_size) + first // scheme.group_size
                for (t, p, digit), acc in accumulators.items():
                    sums[t, p] += panels[p].scaled(acc, group, digit)

        for p, panel in enumerate(panels):
            scale = panel.scale()
            for t, token in enumerate(tokens):
                x_scale = isa.broadcast_one(token + record.scale_at, F32)
                if scheme.group_mins:
                    mins = _sum_of_mins(isa, panel, token + record.sums_at).to(F32) * panel.min()
                    totals[t, p] = isa.fma(isa.fma(sums[t, p].to(F32), scale, mins), x_scale, totals[t, p])
                    continue
                total = isa.fma(sums[t, p].to(F32), scale * x_scale, totals[t, p])
                if scheme.min_sign:
                    total = isa.fma(panel.min(), isa.broadcast_one(token + record.sums_at, F32), total)
                totals[t, p] = total
    totals.write_back()


def _sum_run(
    isa: Isa,
    layout: Layout,
    panels: Sequence[UnpackedInts],
    tokens: list[Value],
    strip: Value,
    first: int,
) -> dict[tuple[int, int, int], Value]:
    """The dot products of one run of a strip, by token, panel and digit."""
    plan, record = arithmetic.derive(layout.scheme, isa), activations.rounding(layout.scheme, isa)
    keys = list(itertools.product(range(len(tokens)), range(len(panels)), range(len(plan.digits))))
    start_at = record.starts_at + strip * (4 * layout.strip_size // plan.run) + 4 * first // plan.run
    starts = [isa.broadcast_one(token + start_at, I32) for token in tokens] if record.lift else []
    accumulators = {(t, p, d): starts[t] if plan.digits[d].lift else None for t, p, d in keys}
    for step in range(first // 4, (first + plan.run) // 4):
        weights = [panel.digits(strip, step) for panel in panels]
        x = [isa.broadcast(token + strip * layout.strip_size, step, I32) for token in tokens]
        results = dict(
            zip(
                keys,
                isa.dots([(accumulators[t, p, d], weights[p][d], x[t]) for t, p, d in keys]),
                strict=True,
            )
        )
        accumulators.update(results)
    return results


def _sum_of_mins(isa: Isa, panel: UnpackedInts, group_sums: Value) -> Value:
    terms = [
        isa.dot_pairs(pair, isa.broadcast_one(group_sums + 4 * index, I32))
        for index, pair in enumerate(panel.min_pairs())
    ]
    return sum(terms[1:], terms[0])
