"""The int8 microkernel, which adds tiles of (panels x lanes) rows by a few tokens to their running totals.

A run of columns has an accumulator. That goes into the sum of a block of weights, that into the part of a
block of activations, and that into the total. Integer sums are exact, and become floats at the same columns
in every tile. So every tile gives the same bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.step import Cell, StepWeights
from qbench_kernels.codegen.vector import F32, I32, Function, Value, Variable
from qbench_kernels.cpu import activations, arithmetic
from qbench_kernels.cpu.activations import BLOCK
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.operands import IntOperands, UnpackedInts, unpacked_int_bytes
from qbench_kernels.cpu.records import PackedRecord
from qbench_kernels.cpu.sweep import Cursor, Pointer, Tile


def int8_microkernel(f: Function, isa: Isa, layout: Layout, tile: Tile, *, sweep: Value) -> None:
    kernel, cursor = _Kernel(f, isa, layout, tile), Cursor(isa, tile, sweep)
    given, block_size = cursor.given, layout.scheme.block_size
    with cursor.tiles(kernel.record.nbytes) as (x, totals):
        streams, records = [Pointer(stream) for stream in cursor.streams], Pointer(x)
        with f.range(given.columns, step=BLOCK) as column:
            cursor.prefetch_for_block(layout.strip_size)
            record = records.get()
            if block_size == BLOCK:
                kernel.add_to_totals(
                    totals, record, kernel.multiply(cursor, streams, record, column.like(0), None)
                )
            else:
                parts = kernel.new_parts()
                with f.range((given.columns - column).min(BLOCK) // block_size) as block:
                    cursor.prefetch_records(record, kernel.record.nbytes, block, BLOCK // block_size)
                    for cell, part in kernel.multiply(cursor, streams, record, block, parts):
                        parts[cell] = part
                kernel.add_to_totals(totals, record, ((cell, parts[cell]) for cell in tile.cells))
            records.advance(given.x_stride)


class _Running:
    """A vector for each cell that outlives a loop: in so many registers, and the rest in memory."""

    def __init__(self, isa: Isa, firsts: dict[Cell, Value], registers: int) -> None:
        cells, held = list(firsts), max(0, registers)
        first = firsts[cells[0]]
        self._type, memory = first.type, first.f.stack(len(cells[held:]) * isa.vector_bytes)
        self._held = {cell: Variable(firsts[cell]) for cell in cells[:held]}
        self._places = {cell: memory + index * isa.vector_bytes for index, cell in enumerate(cells[held:])}
        for cell, place in self._places.items():
            place.store(firsts[cell])

    def __getitem__(self, cell: Cell) -> Value:
        return self._held[cell].get() if cell in self._held else self._places[cell].load(self._type)

    def __setitem__(self, cell: Cell, value: Value) -> None:
        (self._held[cell].set if cell in self._held else self._places[cell].store)(value)


class _Kernel:
    def __init__(self, f: Function, isa: Isa, layout: Layout, tile: Tile) -> None:
        self._f, self._isa, self._layout, self._scheme, self._tile = f, isa, layout, layout.scheme, tile
        self._plan = plan = arithmetic.derive(layout.scheme, isa, tile.folds, tile.step)
        self.record = activations.record_for(layout.scheme, isa, plan)
        # Beside the accumulators, a step needs its weights, two broadcasts or products, and a mask.
        self._spare = isa.registers - len(tile.cells) - tile.panels * tile.step.columns // 4 - 4
        self._spare -= tile.tokens * isa.holds_activations
        self._spare -= 2 * (isa.accumulator_bits == 16)  # a factor of one to widen by, and another product
        # Whether a block's sums need room of their own, or the products go straight into them.
        self._sums_apart = layout.strips > 1 and not (plan.moves_sign or plan.folds)

    def new_parts(self) -> _Running:
        zeros = dict.fromkeys(self._tile.cells, self._f.constant(self._isa.floats, 0))
        return _Running(self._isa, zeros, self._spare - len(zeros) * self._sums_apart)

    def multiply(
        self, cursor: Cursor, streams: list[Pointer], record: Value, block: Value, parts: _Running | None
    ) -> Iterator[tuple[Cell, Value]]:
        """Each cell's part, plus its product with the next block of weights, number `block` in `record`."""
        isa, layout, plan, cells = self._isa, self._layout, self._plan, self._tile.cells
        panels: Sequence[UnpackedInts]
        if self._tile.unpacked:
            panels = [UnpackedInts(isa, layout, plan, stream.get()) for stream in streams]
        else:
            panels = [IntOperands(isa, layout, plan, PackedRecord(isa, layout, s.get())) for s in streams]
        zero = self._f.constant(isa.floats if plan.in_floats else isa.ints, 0)
        starts = self._starts(record, block.like(0)) if plan.folds else {}
        firsts = {cell: starts.get(cell[0], zero) for cell in cells}
        sums = _Running(isa, firsts, self._spare if self._sums_apart else len(cells))
        with self._f.range(layout.strips) as strip:
            cursor.prefetch_for_strip()
            for first in range(0, layout.strip_size, plan.run):
                self._add_run(sums, panels, record, block * layout.strips + strip, strip, first)
        yield from self._scaled(sums, panels, record, block, parts)
        for stream in streams:
            stream.advance(
                unpacked_int_bytes(isa, layout, plan) if self._tile.unpacked else layout.record_bytes
            )

    def add_to_totals(
        self, totals: dict[Cell, Value], record: Value, parts: Iterator[tuple[Cell, Value]]
    ) -> None:
        isa, last, scale = self._isa, -1, record
        for cell, part in parts:
            if cell[0] != last:
                last, scale = (
                    cell[0],
                    isa.broadcast_one(self._of(record, cell[0]) + self.record.scale_at, F32),
                )
            totals[cell].store(isa.fma(part, scale, totals[cell].load(isa.floats)))

    def _of(self, record: Value, token: int) -> Value:
        return record + token * self.record.nbytes

    def _starts(self, record: Value, run: Value) -> dict[int, Value]:
        """Each token's first value for an accumulator, unless that is zero."""
        if not self.record.zero_point:
            return {}
        at = (record + run * 4).opaque() + self.record.starts_at
        return {t: self._isa.broadcast_one(self._of(at, t), I32) for t in range(self._tile.tokens)}

    def _add_run(
        self,
        sums: _Running,
        panels: Sequence[UnpackedInts],
        record: Value,
        x_strip: Value,
        strip: Value,
        first: int,
    ) -> None:
        """The columns of a strip, from `first` on, that an accumulator takes in one go."""
        isa, plan, cells, size = self._isa, self._plan, self._tile.cells, self._layout.strip_size
        group = strip * (size // self._scheme.group_size) + first // self._scheme.group_size
        room_of = functools.partial(self._of, (record + x_strip * size).opaque())
        # Each step's weights are loaded only when it is taken, to spare registers.
        numbers = range(first // plan.step.columns, (first + min(plan.run, size)) // plan.step.columns)
        steps: Iterator[StepWeights] = ((n, [panel.vectors(strip, n) for panel in panels]) for n in numbers)
        if plan.moves_sign:
            scales = [panel.multiplier(group) for panel in panels]
            for step, weights in steps:
                x = functools.cache(lambda token, step=step: isa.broadcast(room_of(token), step, I32))
                terms = ((sums[t, p], weights[p][0], x(t), scales[p]) for t, p in cells)
                for cell, total in zip(cells, isa.signed_dots(terms), strict=True):
                    sums[cell] = total
            return
        starts = {} if plan.folds else self._starts(record, x_strip * (size // plan.run) + first // plan.run)
        firsts = {(t, p): sums[t, p] if plan.folds else starts.get(t) for t, p in cells}
        for (t, p), acc in plan.step.accumulate(isa, firsts, steps, room_of).items():
            sums[t, p] = acc if plan.folds else panels[p].add_scaled(sums[t, p], acc, group)

    def _scaled(
        self,
        sums: _Running,
        panels: Sequence[UnpackedInts],
        record: Value,
        block: Value,
        parts: _Running | None,
    ) -> Iterator[tuple[Cell, Value]]:
        isa, scheme, tile = self._isa, self._scheme, self._tile
        # The accumulators' registers are free now, for the factors of as many panels as they hold.
        factors = 1 + abs(scheme.min_sign) + scheme.groups // 2 * bool(scheme.group_mins)
        together = max(1, (len(tile.cells) + tile.panels) // factors)
        sums_bytes = scheme.groups * self.record.sum_bytes * abs(scheme.min_sign)
        for first in range(0, tile.panels, together):
            held = {
                p: (panel.scale(), panel.min() if scheme.min_sign else None, panel.min_pairs())
                for p, panel in list(enumerate(panels))[first : first + together]
            }
            # Or LLVM keeps every token's sums of codes from the panels before, and spills them.
            sums_at = (record + block * sums_bytes).opaque() if sums_bytes else record
            for t in range(tile.tokens):
                kind = F32 if self.record.sums_are_floats else I32
                x_sums = [
                    isa.broadcast_one(self._of(sums_at, t) + self.record.sums_at + at, kind)
                    for at in range(0, sums_bytes, 4)
                ]
                for p, (scale, low, pairs) in held.items():
                    whole = sums[t, p] if self._plan.in_floats else sums[t, p].to(F32)
                    part = whole * scale if parts is None else isa.fma(whole, scale, parts[t, p])
                    if low is not None:
                        mins = functools.reduce(
                            operator.add, map(isa.dot_pairs, pairs, x_sums) if pairs else x_sums
                        )
                        part = isa.fma(mins.to(F32) if pairs else mins, low, part)
                    yield (t, p), part
