"""Activations for float precision. For each strip, the records of all tokens lie side by side."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import F32, I32, Function, Value
from qbench_kernels.cpu.layout import Layout


def copy_token(
    f: Function,
    isa: Isa,
    strip_size: int,
    *,
    row: Value,
    columns: Value,
    records: Value,
    token: Value,
    tokens: Value,
) -> None:
    """For the unpacked tile, where a record is one strip's floats as they are."""
    strip = F32 * strip_size
    with f.range(columns // strip_size) as index:
        (records + (index * tokens + token) * strip.nbytes).store((row + index * strip.nbytes).load(strip))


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
    records: Value,
    token: Value,
    tokens: Value,
) -> None:
    """For the packed tile."""
    with f.range(columns // record.size) as index:
        values = (row + index * (4 * record.size)).load(F32 * record.size)
        out = records + (index * tokens + token) * record.record_bytes
        # Within these bounds both factors are normal numbers.
        exponent = ((values.view(I32) & 0x7F800000).fold(Value.max) >> 23).max(1).min(229)
        scaled = values * ((exponent.like(230) - exponent) << 23).view(F32).splat(record.size)
        out.store(scaled)
        (out + record.power_at).store((exponent << 23).view(F32))
        for group, first in enumerate(range(0, record.size, record.group_size)):
            total = scaled.pick(range(first, first + record.group_size)).fold(operator.add)
            (out + record.sums_at + 4 * group).store(total * 2.0**24)
