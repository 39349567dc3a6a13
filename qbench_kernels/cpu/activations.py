"""Activations in int8: one scale for each block of 256, whose few loud values stay float.

Trained models have channels that are tens or thousands of times as loud as the rest. Left in the block, one
would set its scale, and round the others to nothing. `loud.py` multiplies the values that are set apart.

For each block, the records of all tokens lie side by side. After them, each token lists its loud values.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.step import Step
from qbench_kernels.codegen.vector import CACHE_LINE, F32, I8, I16, I32, I64, Function, Value, Variable
from qbench_kernels.cpu import arithmetic
from qbench_kernels.planes import Scheme

BLOCK = 256  # a multiple of every scheme's block. A row's last one may be shorter
MOST_LOUD = 32  # in a block
# A list is the address of its end, and then its entries: a float32 and its column, as an int32.
ENTRY_BYTES = 8

_GROUP = 6  # blocks that go through each stage together, while the next so many are prefetched
_SAMPLES = 8  # in each half of a block
_DOUBLE, _LARGEST, _MAGNITUDE = 1 << 23, 0x7F7FFFFF, 0x7FFFFFFF  # in a float32's bits
# Below this peak, 127 / peak would overflow and the scale would be subnormal.
_SMALLEST_PEAK = 2.0**-119
# Adding this rounds to the nearest integer, ties to even, and leaves that integer in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2.0**23, 0x4B400000


@dataclass(frozen=True)
class Record:
    """A block of one token: its codes, its float32 scale, then the sums that the tile needs."""

    strip_size: int
    run: int
    zero_point: int  # if not zero, each run has its accumulator's first value: -zero_point * sum(codes)
    accumulator_bits: int
    sum_size: int  # if not zero, the codes of each group of this size have their sum, for the mins
    sums_are_floats: bool  # or else int16, which group mins take in pairs
    step: Step  # which places the codes

    scale_at = BLOCK
    sums_at = BLOCK + 4

    @property
    def sum_bytes(self) -> int:
        return 4 if self.sums_are_floats else 2

    @property
    def starts_at(self) -> int:
        return self.sums_at + (self.sum_bytes * BLOCK // self.sum_size if self.sum_size else 0)

    @property
    def nbytes(self) -> int:
        """Whole cache lines, so that threads which quantize different tokens share none."""
        end = self.starts_at + (4 * BLOCK // self.run if self.zero_point else 0)
        return end + -end % CACHE_LINE


@functools.cache
def record_for(scheme: Scheme, isa: Isa, plan: arithmetic.Arithmetic) -> Record:
    sum_size = scheme.group_size if scheme.min_sign else 0
    return Record(
        min(32, scheme.block_size),
        plan.run,
        plan.zero_point,
        isa.accumulator_bits,
        sum_size,
        bool(sum_size) and not scheme.group_mins,
        plan.step,
    )


def list_bytes(columns: Any) -> Any:
    """The room for a token's loud values. The odd line keeps the lists' starts in different cache sets."""
    return (columns + BLOCK - 1) // BLOCK * (MOST_LOUD * ENTRY_BYTES) + CACHE_LINE


def quantize_token(
    f: Function,
    isa: Isa,
    record: Record,
    *,
    row: Value,
    columns: Value,
    records: Value,
    token: Value,
    tokens: Value,
) -> None:
    """From a float32 `row` into place number `token` among the `records` of so many `tokens`."""
    stride = tokens * record.nbytes
    listed = records + (columns + BLOCK - 1) // BLOCK * stride + token * list_bytes(columns)
    end, room, width = Variable(listed + ENTRY_BYTES), f.stack(_GROUP * _Block.ROOM), record.strip_size

    @contextlib.contextmanager
    def blocks(group: Value) -> Iterator[tuple[_Block, Value, Value]]:
        """A loop that gives each block of a group, its first column, and its record."""
        with f.range((group + _GROUP * BLOCK).min(columns), start=group, step=BLOCK) as first:
            own = room + (first - group) // BLOCK * _Block.ROOM
            block = _Block(row + 4 * first, (columns - first).min(BLOCK) // width, width, own)
            yield block, first, records + first // BLOCK * stride + token * record.nbytes

    # Each stage is a long chain of dependent steps. In a loop of its own, those of several blocks overlap.
    with f.range(columns, step=_GROUP * BLOCK) as group:
        with blocks(group) as (block, _, out):
            for line in range(0, record.nbytes, CACHE_LINE):
                (out + line).prefetch()
            block.find_limit()
        with blocks(group) as (block, _, _):
            block.set_apart()
        with blocks(group) as (block, _, out):
            top = block.peak.load(I32)
            peak = top.max(f.constant(F32, _SMALLEST_PEAK).view(I32)).view(F32)
            (out + record.scale_at).store((top > 0).select(peak / arithmetic.ACTIVATION_PEAK, 0))
            inverse, quiet = (
                (peak.like(arithmetic.ACTIVATION_PEAK) / peak).splat(width),
                block.quiet.load(I64),
            )
            with f.when(block.strips < BLOCK // width):
                block.codes.store(f.constant(I8 * BLOCK, 0))
            with f.range(block.strips * width, step=width) as column:
                for line in range(0, 4 * width, CACHE_LINE):
                    (block.address + 4 * column + (4 * _GROUP * BLOCK + line)).prefetch()
                scaled = (quiet + 4 * column).load(F32 * width) * inverse
                # The clamp is for NaN alone, and lets x86 narrow with its saturating packs.
                codes = ((scaled + _ROUNDER).view(I32) - _ROUNDER_BITS).max(-128).min(127).to(I8)
                record.step.pack_activations(codes, out + column, token, tokens, record.nbytes)
                (block.codes + column).store(codes)
        with blocks(group) as (block, first, _):
            block.list_loud(first, end)
        with blocks(group) as (block, _, out):
            _store_sums(record, block.codes.load(I16 * (BLOCK // 2)), out)
    listed.store(end.get())


class _Block:
    """Some strips of float32. Their magnitudes order as integers do, with infinity and NaN on top.

    `room` holds what one stage leaves for the next.
    """

    ROOM = 5 * BLOCK + CACHE_LINE

    def __init__(self, address: Value, strips: Value, width: int, room: Value) -> None:
        self.address, self.strips, self.width = address, strips, width
        self._copy, self.codes, self._masks = room, room + 4 * BLOCK, room + 5 * BLOCK
        # `quiet` has the address of the block with zeros for its loud values, and `peak` is of that.
        self.quiet, self.peak, self._limit = (self._masks + BLOCK // 8 + at for at in (0, 8, 12))

    def find_limit(self) -> None:
        limit, top = self._limit_and_peak()
        self._limit.store(limit)
        self.peak.store(top)
        self.quiet.store(self.address)

    def set_apart(self) -> None:
        f, limit = self.address.f, Variable(self._limit.load(I32))
        is_unsettled = Variable(self.peak.load(I32) > limit.get())
        with f.repeat_while(is_unsettled.get):
            running, count = Variable(f.constant(I32 * self.width, 0)), Variable(self.address.like(0))
            self._masks.store(f.constant(I8 * (BLOCK // 8), 0))
            with f.range(self.strips) as strip:
                values = self._bits(strip)
                is_loud = (values & _MAGNITUDE) > limit.get().splat(self.width)
                (self._copy + strip * (4 * self.width)).store(kept := is_loud.select(values.like(0), values))
                running.set(running.get().max(kept & _MAGNITUDE))
                (self._masks + strip * (self.width // 8)).store(mask := is_loud.as_bits())
                count.set(count.get() + mask.to(I64, signed=False).count_ones())
            self.peak.store(running.get().fold(Value.max))
            self.quiet.store(self._copy)
            is_unsettled.set(count.get() > MOST_LOUD)
            limit.set(_doubled(limit.get()))

    def _bits(self, strip: Value) -> Value:
        return (self.address + strip * (4 * self.width)).load(I32 * self.width)

    def _limit_and_peak(self) -> tuple[Value, Value]:
        """A value is loud above twice the block's typical peak, which for Gaussian values is at 4 deviations.

        Each eighth column of each half of the block is a sample, and the typical peak is the geometric mean
        of the samples' peaks. Zeros are left out, and so are peaks far above the mean, which would hide the
        less loud. A float's bits serve as its logarithm, so the mean is exact and the same on every CPU.
        """
        f, half = self.address.f, BLOCK // 2 // self.width
        peaks = []
        for first in (0, half):
            running = Variable(f.constant(I32 * self.width, 0))
            with f.range(self.strips.min(first + half), start=first) as strip:
                running.set(running.get().max(self._bits(strip) & _MAGNITUDE))
            peaks.append(running.get().fold(Value.max, _SAMPLES))
        both = peaks[0].pick(range(2 * _SAMPLES), peaks[1])
        top = both.fold(Value.max)
        kept, limit, is_unsettled = Variable(both), Variable(top), Variable(top > -1)
        with f.repeat_while(is_unsettled.get):
            count = (kept.get() > 0).as_bits().to(I32, signed=False).count_ones()
            limit.set(_doubled((kept.get() >> 8).fold(operator.add) // count.max(1) << 8))
            is_far = kept.get() > _doubled(limit.get()).splat(2 * _SAMPLES)
            kept.set(is_far.select(both.like(0), kept.get()))
            is_unsettled.set(is_far.as_bits().differs(0))
        return limit.get(), top

    def list_loud(self, first_column: Value, end: Variable) -> None:
        f = self.address.f
        with f.when(self.quiet.load(I64).differs(self.address)), f.range(BLOCK, step=64) as first:
            left = Variable((self._masks + first // 8).load(I64))
            # An empty word writes an entry too, which the next one replaces. That spares a hard branch.
            with f.range(left.get().count_ones().max(1)):
                is_real = left.get().differs(0)
                column = is_real.select(first + (left.get() | -1 << 63).trailing_zeros(), 0)
                value = (self.address + 4 * column).load(I32).to(I64, signed=False)
                end.get().store(value | first_column + column << 32)
                end.set(end.get() + is_real.to(I64, signed=False) * ENTRY_BYTES)
                left.set(left.get() & left.get() - 1)


def _doubled(magnitude: Value) -> Value:
    """Twice a float32, as bits. Twice the largest is above every NaN, so loops that raise a limit end."""
    return magnitude.min(_LARGEST) + _DOUBLE


def _store_sums(record: Record, codes: Value, out: Value) -> None:
    """`codes` has a block's, two in each int16."""
    # For each size, a lane has the sums of the first and of the last two codes of its quads, as int16.
    halves = {4: ((codes << 8).shift_right_signed(8) + codes.shift_right_signed(8)).view(I32)}
    for size in (8, 16, 32):
        even, odd = (halves[size // 2].pick(range(first, 2 * BLOCK // size, 2)) for first in (0, 1))
        halves[size] = (even.view(I16) + odd.view(I16)).view(I32)

    def sums(size: int) -> Value:
        if size == BLOCK:
            return sums(32).fold(operator.add)
        return (halves[size] << 16).shift_right_signed(16) + halves[size].shift_right_signed(16)

    if record.zero_point:
        starts = halves[record.run].view(I16) if record.accumulator_bits == 16 else sums(record.run)
        (out + record.starts_at).store(starts * -record.zero_point)
    if record.sum_size:
        (out + record.sums_at).store(sums(record.sum_size).to(F32 if record.sums_are_floats else I16))
