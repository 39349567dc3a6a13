"""Reading one packed block record of a panel into vectors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import F32, I8, I16, I32, Value
from qbench_kernels.cpu.layout import Layout, Piece
from qbench_kernels.planes import Levels, ScaleType

EVERY_BYTE = 0x01010101


def byte_of(quad: Value, index: int, *, signed: bool) -> Value:
    """One byte of each lane, as an int32."""
    if signed:
        return (quad << 24 - 8 * index).shift_right_signed(24)
    if index in (0, 3):
        return quad >> 24 if index else quad & 0xFF
    lanes = range(quad.type.count)
    return quad.view(I8).pick([i for lane in lanes for i in (4 * lane + index, None, None, None)]).view(I32)


def top_byte(quad: Value, index: int) -> Value:
    """One signed byte of each lane times 2**24, which takes one operation where `byte_of` takes two."""
    if index in (0, 3):
        return quad & 0xFF000000 if index else quad << 24
    lanes = range(quad.type.count)
    return quad.view(I8).pick([i for lane in lanes for i in (None, None, None, 4 * lane + index)]).view(I32)


class PackedRecord:
    def __init__(self, isa: Isa, layout: Layout, address: Value) -> None:
        self._isa, self._layout, self._address = isa, layout, address
        self.f = address.f

    def stored_codes(self, strip: Value, step: int) -> Value:
        layout = self._layout
        return self._quad(
            self._address + layout.codes_at + strip * layout.strip_bytes, layout.code_pieces[step]
        )

    def values(self, stored: Value, levels: Levels, zero_point: int = 0) -> Value:
        """The bytes that a quad of stored integers stands for, plus `zero_point`."""
        if levels.table:
            return self._isa.lookup([value + zero_point for value in levels.table], stored)
        return (stored.view(I8) + (zero_point - levels.offset)).view(I32)

    def group_factors(self, plane: str) -> list[Value]:
        """Each group's scale or min, as an int32."""
        levels = getattr(self._layout.scheme, plane)
        quads = [self.values(self._quad(self._address, q), levels) for q in self._layout.group_pieces[plane]]
        return [byte_of(quad, index, signed=min(levels.values) < 0) for quad in quads for index in range(4)]

    def scale(self) -> Value:
        return self._float(self._layout.scale_at, self._layout.scheme.exponent)

    def min(self) -> Value:
        """The block min, with its sign."""
        return self._float(self._layout.min_at, 0) * self._layout.scheme.min_sign

    def _quad(self, words: Value, pieces: Sequence[Piece]) -> Value:
        def part(piece: Piece) -> Value:
            word = (words + piece.word * self._isa.vector_bytes).load(self._isa.ints)
            word = word.view(I8) if self._isa.shifts_bytes else word
            moved = (
                word >> piece.shift - piece.low
                if piece.shift >= piece.low
                else word << piece.low - piece.shift
            )
            mask = (1 << piece.bits) - 1 << piece.low
            return (moved & mask * (1 if self._isa.shifts_bytes else EVERY_BYTE)).view(I32)

        return functools.reduce(operator.or_, map(part, pieces))

    def _float(self, at: int, exponent: int) -> Value:
        isa, scale_type = self._isa, self._layout.scheme.scale_type
        if scale_type is ScaleType.FP16:
            return isa.half_to_float((self._address + at).load(I16 * isa.lanes)) * 2.0**exponent
        stored = (self._address + at).load(I8 * isa.lanes)
        if scale_type is ScaleType.UE4M3:  # an fp16 with a shorter fraction and a bias that is 8 less
            halves = stored.differs(0x7F).select(stored & 0x7F, 0).to(I16) << 7
            return isa.half_to_float(halves) * 2.0 ** (8 + exponent)
        power = stored.to(I32, signed=False) + exponent
        subnormal = power.like(1 << 22) >> (power.like(0) - power).max(0)
        return (power << 23).max(subnormal).view(F32)
