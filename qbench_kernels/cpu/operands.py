"""A block's weights as the tiles multiply them: made from the packed record, or read back ready-made.

With many tokens it pays to make them once, into a buffer that stays in the first-level cache.
"""

from __future__ import annotations

import functools

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import F32, I16, I32, Function, Value
from qbench_kernels.cpu.arithmetic import Arithmetic
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.records import PackedRecord, byte_of


class _Slots:
    """Where each vector of an unpacked int8 block lies. The group multipliers come first."""

    def __init__(self, layout: Layout, has_multipliers: bool) -> None:
        scheme = layout.scheme
        self.per_strip = layout.strip_size // 4
        self.min_pairs = scheme.groups if scheme.group_scales and has_multipliers else 0
        self.codes = self.min_pairs + (scheme.groups // 2 if scheme.group_mins else 0)
        self.scale = self.codes + layout.strips * self.per_strip
        self.min = self.scale + 1
        self.count = self.min + abs(scheme.min_sign)

    def of_quad(self, strip: Value, quad: int) -> Value:
        return strip * self.per_strip + (self.codes + quad)


@functools.cache
def unpacked_int_bytes(isa: Isa, layout: Layout, plan: Arithmetic) -> int:
    return _Slots(layout, not plan.folds).count * isa.vector_bytes


class UnpackedInts:
    """The int8 operands that `unpack_ints` wrote at `address`."""

    def __init__(self, isa: Isa, layout: Layout, plan: Arithmetic, address: Value) -> None:
        self._isa, self._scheme, self._address = isa, layout.scheme, address
        self._plan, self._slots = plan, _Slots(layout, not plan.folds)

    def slot(self, index: Value | int) -> Value:
        return self._address + index * self._isa.vector_bytes

    def vectors(self, strip: Value, step: int) -> list[Value]:
        """The weights of one of the plan's steps."""
        return [self.slot(self._slots.of_quad(strip, quad)).load(self._isa.ints) for quad in self.quads(step)]

    def quads(self, step: int) -> range:
        count = self._plan.step.columns // 4
        return range(count * step, count * (step + 1))

    def min_pairs(self) -> list[Value]:
        """The group mins as int16, two to a lane."""
        return [
            self.slot(slot).load(self._isa.ints) for slot in range(self._slots.min_pairs, self._slots.codes)
        ]

    def scale(self) -> Value:
        return self.slot(self._slots.scale).load(self._isa.floats)

    def min(self) -> Value:
        return self.slot(self._slots.min).load(self._isa.floats)

    def multiplier(self, group: Value) -> Value:
        isa = self._isa
        if self._scheme.group_scales:
            return self.slot(group).load(isa.floats if self._plan.in_floats else isa.ints)
        return isa.multiplier(group.f.constant(isa.ints, 1), fits_int16=self._plan.fits_int16)

    def add_scaled(self, total: Value, acc: Value, group: Value) -> Value:
        """A block's sum so far, plus a run's accumulator times its group's scale."""
        isa = self._isa
        if self._plan.in_floats:
            return isa.fma(acc.to(F32), self.multiplier(group), total)
        if not self._scheme.group_scales and isa.accumulator_bits == 32:
            return total + acc
        return total + isa.scale_sum(acc, self.multiplier(group), fits_int16=self._plan.fits_int16)


class IntOperands(UnpackedInts):
    """The same from a packed record. Only the group factors go through memory: `address`, or the stack."""

    def __init__(
        self, isa: Isa, layout: Layout, plan: Arithmetic, record: PackedRecord, address: Value | None = None
    ) -> None:
        if address is None:
            address = record.f.stack(_Slots(layout, not plan.folds).codes * isa.vector_bytes)
        super().__init__(isa, layout, plan, address)
        self._record, self._strip_size = record, layout.strip_size
        scales = record.group_factors("group_scales") if layout.scheme.group_scales else []
        if plan.folds:
            self._folded = record.f.stack(len(scales) * isa.vector_bytes)
        for group, scale in enumerate(scales):
            if plan.folds:
                twice = scale.view(I16).pick([index & ~1 for index in range(2 * isa.lanes)])
                (self._folded + group * isa.vector_bytes).store(twice)
            else:
                self.slot(group).store(
                    scale.to(F32) if plan.in_floats else isa.multiplier(scale, fits_int16=plan.fits_int16)
                )
        if layout.scheme.group_mins:
            mins = record.group_factors("group_mins")
            for index, (even, odd) in enumerate(zip(mins[::2], mins[1::2], strict=True)):
                self.slot(self._slots.min_pairs + index).store(even & 0xFFFF | odd << 16)

    def vectors(self, strip: Value, step: int) -> list[Value]:
        return self._plan.step.pack_weights([self._quad(strip, quad) for quad in self.quads(step)])

    def _quad(self, strip: Value, quad: int) -> Value:
        stored, scheme = self._record.stored_codes(strip, quad), self._scheme
        if not self._plan.folds:
            return self._record.values(stored, scheme.codes, self._plan.zero_point)
        group = strip * (self._strip_size // scheme.group_size) + 4 * quad // scheme.group_size
        scale = (self._folded + group * self._isa.vector_bytes).load(I16 * (2 * self._isa.lanes))
        # Two bytes in each 16-bit product. Whatever one borrows from the other, the sum gives back.
        shift = scale * (-0x0101 * scheme.codes.offset) + 0x0101 * self._plan.zero_point
        return (stored.view(I16) * scale + shift).view(I32)

    def scale(self) -> Value:
        return self._record.scale()

    def min(self) -> Value:
        return self._record.min()


def unpack_ints(
    f: Function, isa: Isa, layout: Layout, plan: Arithmetic, *, stream: Value, columns: Value, buffer: Value
) -> None:
    """From one panel's records into the slots that `UnpackedInts` reads."""
    slots = _Slots(layout, not plan.folds)
    with f.range(columns // layout.scheme.block_size) as block:
        record = PackedRecord(isa, layout, (stream + block * layout.record_bytes).opaque())
        operands = IntOperands(
            isa, layout, plan, record, buffer + block * unpacked_int_bytes(isa, layout, plan)
        )
        with f.range(layout.strips) as strip:
            for step in range(layout.strip_size // plan.step.columns):
                places = [operands.slot(slots.of_quad(strip, quad)) for quad in operands.quads(step)]
                for place, vector in zip(places, operands.vectors(strip, step), strict=True):
                    place.store(vector)
        operands.slot(slots.scale).store(operands.scale())
        if layout.scheme.min_sign:
            operands.slot(slots.min).store(operands.min())


class FloatOperands:
    """A packed record as signed codes, and each group's scale and min as float32."""

    def __init__(self, isa: Isa, layout: Layout, record: PackedRecord) -> None:
        self._isa, self._scheme, self._record = isa, layout.scheme, record
        self._tables: dict[str, Value] = {}
        for plane, factor in (("group_scales", record.scale), ("group_mins", record.min)):
            if getattr(layout.scheme, plane):
                table = self._tables[plane] = record.f.stack(layout.scheme.groups * isa.vector_bytes)
                block_factor = factor()
                for group, group_factor in enumerate(record.group_factors(plane)):
                    (table + group * isa.vector_bytes).store(block_factor * group_factor.to(F32))

    def quad(self, strip: Value, step: int) -> Value:
        return self._record.values(self._record.stored_codes(strip, step), self._scheme.codes)

    def scale(self, group: Value) -> Value:
        """`group` is in bytes: its number times the size of a vector."""
        return self._stored("group_scales", group) if self._scheme.group_scales else self._record.scale()

    def min(self, group: Value) -> Value:
        return self._stored("group_mins", group) if self._scheme.group_mins else self._record.min()

    def _stored(self, plane: str, group: Value) -> Value:
        return (self._tables[plane] + group).load(self._isa.floats)


def unpack_floats(
    f: Function, isa: Isa, layout: Layout, *, stream: Value, columns: Value, buffer: Value
) -> None:
    """From one panel's records to a vector for each column, exactly as the decoder gives it."""
    scheme = layout.scheme
    with f.range(columns // scheme.block_size) as block:
        operands = FloatOperands(
            isa, layout, PackedRecord(isa, layout, (stream + block * layout.record_bytes).opaque())
        )
        with f.range(layout.strips) as strip:
            target = buffer + (block * layout.strips + strip) * (layout.strip_size * isa.vector_bytes)
            for first in range(0, layout.strip_size, scheme.group_size):
                group = (strip * layout.strip_size + first) // scheme.group_size * isa.vector_bytes
                scale, low = operands.scale(group), operands.min(group) if scheme.min_sign else None
                for step in range(first // 4, (first + scheme.group_size) // 4):
                    quad = operands.quad(strip, step)
                    for index in range(4):
                        code = byte_of(quad, index, signed=min(scheme.codes.values) < 0).to(F32)
                        weights = code * scale if low is None else isa.fma(code, scale, low)
                        (target + (4 * step + index) * isa.vector_bytes).store(weights)
