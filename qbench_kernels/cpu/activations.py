"""Activations as the tiles read them: for each block, the records of a tile's tokens side by side."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.step import Step
from qbench_kernels.codegen.vector import F32, I8, I16, I32, Function, Value, Variable
from qbench_kernels.cpu import arithmetic
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.planes import Scheme

# Below this peak, 127 / peak would overflow and the scale would be subnormal.
_SMALLEST_PEAK = 2.0**-119
# Adding this rounds to the nearest integer, ties to even, and leaves that integer in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2.0**23, 0x4B400000


@dataclass(frozen=True)
class QuantizedBlock:
    """A block of one token in int8: its codes, its float32 scale, then the sums that the tile needs."""

    size: int
    run: int
    zero_point: int  # if not zero, each run has its accumulator's first value: -zero_point * sum(codes)
    accumulator_bits: int
    group_size: int  # if not zero, each group has its sum as an int16, for the group mins
    has_sum: bool  # the block's sum, scaled, as a float32, for a lone block min
    step: Step  # which places the codes

    @property
    def scale_at(self) -> int:
        return self.size

    @property
    def sums_at(self) -> int:
        return self.scale_at + 4

    @property
    def starts_at(self) -> int:
        return self.sums_at + (2 * self.size // self.group_size if self.group_size else 4 * self.has_sum)

    @property
    def record_bytes(self) -> int:
        return self.starts_at + (4 * self.size // self.run if self.zero_point else 0)


@functools.cache
def quantized_block(scheme: Scheme, isa: Isa, plan: arithmetic.Arithmetic) -> QuantizedBlock:
    group_size = scheme.group_size if scheme.group_mins else 0
    has_sum = bool(scheme.min_sign) and not group_size
    return QuantizedBlock(
        scheme.block_size, plan.run, plan.zero_point, isa.accumulator_bits, group_size, has_sum, plan.step
    )


def quantize_token(
    f: Function,
    isa: Isa,
    record: QuantizedBlock,
    *,
    row: Value,
    columns: Value,
    target: Value,
    token: Value,
    tokens: Value,
) -> None:
    """From a float32 `row` into place number `token` among the records of a tile of `tokens`."""
    width = min(32, record.size)
    strips = record.size // width
    with f.range(columns // record.size) as block:
        source = row + block * (4 * record.size)
        out = target + (block * tokens + token) * record.record_bytes
        # Magnitudes order as integers do, with infinity and NaN on top: those reach the scale.
        magnitudes = [(source + 4 * width * s).load(I32 * width) & 0x7FFFFFFF for s in range(strips)]
        top = functools.reduce(Value.max, magnitudes).fold(Value.max)
        peak = top.max(f.constant(F32, _SMALLEST_PEAK).view(I32)).view(F32)
        scale = (top > 0).select(peak / arithmetic.ACTIVATION_PEAK, 0)
        inverse = (peak.like(arithmetic.ACTIVATION_PEAK) / peak).splat(width)
        (out + record.scale_at).store(scale)
        block_sum = Variable(f.constant(I32, 0))
        with f.range(strips) as strip:
            scaled = (source + strip * (4 * width)).load(F32 * width) * inverse
            codes = (scaled + _ROUNDER).view(I32) - _ROUNDER_BITS
            # The clamp is for NaN alone, and lets x86 narrow with its saturating packs.
            room, narrow = out + strip * width, codes.max(-128).min(127).to(I8)
            record.step.pack_activations(narrow, room, token, tokens, record.record_bytes)
            _store_sums(record, codes, out, strip)
            block_sum.set(block_sum.get() + codes.fold(operator.add))
        if record.zero_point and record.run > width:
            (out + record.starts_at).store(block_sum.get() * -record.zero_point)
        if record.has_sum:
            (out + record.sums_at).store(block_sum.get().to(F32) * scale)


def _store_sums(record: QuantizedBlock, codes: Value, out: Value, strip: Value) -> None:
    width = codes.type.count
    for first in range(0, width, record.run) if record.zero_point and record.run <= width else ():
        quad = codes.pick(range(first, first + record.run)).fold(operator.add, 4)
        if record.accumulator_bits == 16:
            start = ((quad.pick([0, 2]) + quad.pick([1, 3])) * -record.zero_point).to(I16)
        else:
            start = quad.fold(operator.add) * -record.zero_point
        (out + record.starts_at + (strip * width + first) // record.run * 4).store(start)
    for first in range(0, width, record.group_size) if record.group_size else ():
        total = codes.pick(range(first, first + record.group_size)).fold(operator.add)
        (out + record.sums_at + (strip * width + first) // record.group_size * 2).store(total.to(I16))


def copy_token(
    f: Function,
    isa: Isa,
    strip_size: int,
    *,
    row: Value,
    columns: Value,
    target: Value,
    token: Value,
    tokens: Value,
) -> None:
    """`quantize_token` for the unpacked float tile, where a record is one strip's floats as they are."""
    strip = F32 * strip_size
    with f.range(columns // strip_size) as index:
        (target + (index * tokens + token) * strip.nbytes).store((row + index * strip.nbytes).load(strip))


@dataclass(frozen=True)
class Normalizing:
    """A strip of one token for the packed float tile, which takes each code as `code * 2**24`.

    Its floats are divided by that and by a power of two near their peak, which is exact and keeps the
    products in range. That power follows them, and then each group's sum, divided by the power alone.
    """

    size: int
    group_size: int

    @property
    def power_at(self) -> int:
        return 4 * self.size

    @property
    def sums_at(self) -> int:
        return self.power_at + 4

    @property
    def record_bytes(self) -> int:
        return self.power_at + 16


def normalizing(layout: Layout) -> Normalizing:
    return Normalizing(layout.strip_size, layout.scheme.group_size)


def normalize_token(
    f: Function,
    isa: Isa,
    record: Normalizing,
    *,
    row: Value,
    columns: Value,
    target: Value,
    token: Value,
    tokens: Value,
) -> None:
    """`quantize_token` for `Normalizing`."""
    with f.range(columns // record.size) as index:
        values = (row + index * (4 * record.size)).load(F32 * record.size)
        out = target + (index * tokens + token) * record.record_bytes
        # Within these bounds both factors are normal numbers.
        exponent = ((values.view(I32) & 0x7F800000).fold(Value.max) >> 23).max(1).min(229)
        scaled = values * ((exponent.like(230) - exponent) << 23).view(F32).splat(record.size)
        out.store(scaled)
        (out + record.power_at).store((exponent << 23).view(F32))
        for group, first in enumerate(range(0, record.size, record.group_size)):
            total = scaled.pick(range(first, first + record.group_size)).fold(operator.add)
            (out + record.sums_at + 4 * group).store(total * 2.0**24)
