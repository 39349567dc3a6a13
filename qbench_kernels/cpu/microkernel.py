"""The microkernel, which adds a tile of (panels x lanes) rows by a few tokens to their running totals.

At run time it takes
    weights, panel_stride   the first panel's records, and the distance to the next panel's
    live                    how many of its panels exist; it repeats the last one in place of the rest
    x, columns              the tokens' records, and how many columns to go through
    totals_at               float32 [token][panel][lane], which it adds to
    upcoming                an address from which a tile of unpacked weights prefetches, a line a strip
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.step import Cell, Step, StepWeights
from qbench_kernels.codegen.vector import CACHE_LINE, F32, I32, Function, Value, Variable
from qbench_kernels.cpu import activations, arithmetic
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.operands import IntOperands, UnpackedInts, unpacked_int_bytes
from qbench_kernels.cpu.records import PackedRecord


@dataclass(frozen=True)
class Tile:
    panels: int
    tokens: int
    unpacked: bool  # whether it reads what `unpack_ints` or `unpack_floats` wrote
    prefetch: int  # how many bytes ahead of a packed stream; 0 for not at all
    folds: bool = False  # see `Arithmetic`
    step: Step = arithmetic.DOT_PRODUCT

    @property
    def label(self) -> str:
        return f"{self.panels}x{self.tokens}_{'unpacked' if self.unpacked else 'packed'}"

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


def panel_streams(tile: Tile, weights: Value, panel_stride: Value, live: Value) -> list[Value]:
    return [weights] + [weights + (live - 1).min(panel) * panel_stride for panel in range(1, tile.panels)]


def int8_microkernel(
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
    """Integer sums are exact and become floats once a block, so every tile gives the same bits."""
    scheme, streams = layout.scheme, panel_streams(tile, weights, panel_stride, live)
    plan = arithmetic.derive(scheme, isa, tile.folds, tile.step)
    record = activations.quantized_block(scheme, isa, plan)
    # Beside the accumulators, a step needs its weights, two broadcasts or products, and a mask.
    spare = isa.registers - len(tile.cells) - tile.panels * tile.step.columns // 4 - 4
    spare -= tile.tokens * isa.holds_activations
    # Otherwise the sums are the accumulators.
    sums_apart = layout.strips > 1 and not (plan.moves_sign or plan.folds)
    sums_fit = not sums_apart or spare >= len(tile.cells)
    totals_fit = spare >= len(tile.cells) * (1 + sums_apart)
    totals = Running(isa, tile, totals_at, f.constant(isa.floats, 0), in_registers=totals_fit)
    zero = f.constant(isa.floats if plan.in_floats else isa.ints, 0)
    sums = Running(isa, tile, f.stack(len(tile.cells) * isa.vector_bytes), zero, in_registers=sums_fit)

    with f.range(columns // scheme.block_size) as block:
        first_token = (x + block * (tile.tokens * record.record_bytes)).opaque()
        tokens = [first_token + t * record.record_bytes for t in range(tile.tokens)]
        panels: Sequence[UnpackedInts]
        if tile.unpacked:
            offset = block * unpacked_int_bytes(isa, layout, plan)
            panels = [UnpackedInts(isa, layout, plan, (stream + offset).opaque()) for stream in streams]
        else:
            packed = [PackedRecord(isa, layout, s + block * layout.record_bytes) for s in streams]
            panels = [IntOperands(isa, layout, plan, source) for source in packed]
        for t, p in tile.cells:
            has_start = plan.folds and plan.zero_point
            sums[t, p] = isa.broadcast_one(tokens[t] + record.starts_at, I32) if has_start else zero

        with f.range(layout.strips) as strip:
            if tile.unpacked:
                (upcoming + (block * layout.strips + strip) * CACHE_LINE).prefetch(level=2)
            else:
                for source in packed:
                    source.prefetch(strip, tile.prefetch)
            for first in range(0, layout.strip_size, plan.run):
                _Run(isa, layout, plan, panels, tokens, strip, first).add_to(sums, tile.cells)

        for p, panel in enumerate(panels):
            scale = panel.scale()
            if p and scheme.group_mins and totals_fit and isa.registers > 16:
                # Or LLVM keeps every token's group sums from the panel before, and spills them.
                tokens = [token.opaque() for token in tokens]
            for t, token in enumerate(tokens):
                x_scale = isa.broadcast_one(token + record.scale_at, F32)
                whole = sums[t, p] if plan.in_floats else sums[t, p].to(F32)
                if scheme.group_mins:
                    mins = _sum_of_mins(isa, panel, token + record.sums_at).to(F32) * panel.min()
                    totals[t, p] = isa.fma(isa.fma(whole, scale, mins), x_scale, totals[t, p])
                    continue
                total = isa.fma(whole, scale * x_scale, totals[t, p])
                if scheme.min_sign:
                    total = isa.fma(panel.min(), isa.broadcast_one(token + record.sums_at, F32), total)
                totals[t, p] = total
    totals.write_back()


@dataclass(frozen=True)
class _Run:
    """The columns of a strip, from `first` on, that an accumulator takes in one go."""

    isa: Isa
    layout: Layout
    plan: arithmetic.Arithmetic
    panels: Sequence[UnpackedInts]
    tokens: list[Value]
    strip: Value
    first: int

    def add_to(self, sums: Running, cells: list[Cell]) -> None:
        isa, scheme = self.isa, self.layout.scheme
        group = self.strip * (self.layout.strip_size // scheme.group_size) + self.first // scheme.group_size
        if self.plan.moves_sign:
            scales = [panel.multiplier(group) for panel in self.panels]
            for step, weights in self._steps():
                x = functools.cache(functools.partial(self._activations, step))
                terms = ((sums[t, p], weights[p][0], x(t), scales[p]) for t, p in cells)
                for cell, total in zip(cells, isa.signed_dots(terms), strict=True):
                    sums[cell] = total
            return
        starts = [None if self.plan.folds else self._start(token) for token in self.tokens]
        firsts = {(t, p): sums[t, p] if self.plan.folds else starts[t] for t, p in cells}
        for (t, p), acc in self.plan.step.accumulate(isa, firsts, self._steps(), self._room_of).items():
            sums[t, p] = acc if self.plan.folds else self.panels[p].add_scaled(sums[t, p], acc, group)

    def _start(self, token: Value) -> Value | None:
        record = activations.quantized_block(self.layout.scheme, self.isa, self.plan)
        index = self.strip * (self.layout.strip_size // record.run) + self.first // record.run
        return (
            self.isa.broadcast_one(token + record.starts_at + index * 4, I32) if record.zero_point else None
        )

    def _steps(self) -> Iterator[StepWeights]:
        """Each step's weights are loaded only when it is taken, to spare registers."""
        run, columns = min(self.plan.run, self.layout.strip_size), self.plan.step.columns
        for step in range(self.first // columns, (self.first + run) // columns):
            yield step, [panel.vectors(self.strip, step) for panel in self.panels]

    def _room_of(self, token: int) -> Value:
        return self.tokens[token] + self.strip * self.layout.strip_size

    def _activations(self, step: int, token: int) -> Value:
        return self.isa.broadcast(self._room_of(token), step, I32)


def _sum_of_mins(isa: Isa, panel: UnpackedInts, group_sums: Value) -> Value:
    terms = [
        isa.dot_pairs(pair, isa.broadcast_one(group_sums + 4 * index, I32))
        for index, pair in enumerate(panel.min_pairs())
    ]
    return sum(terms[1:], terms[0])
