"""One query's running softmax: its weighted values, the sum of its weights, and the score that counts as one.

A query's positions are taken in segments, by absolute position. Each segment starts afresh, and the segments
are then merged in order. So a result has the same bits whether one thread takes them all or several share
them.
"""

from __future__ import annotations

import math
import operator

from qbench_kernels.attention.pages import PAGE, Attention
from qbench_kernels.codegen.functions import LOG2_E, power_of_two
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import CACHE_LINE, F32, Value

SEGMENT = 8 * PAGE
_LOWEST = -1e38  # where a maximum starts: finite, so that a masked score less it is no NaN


def record_bytes(shape: Attention) -> int:
    return _sums_bytes(shape) + 2 * CACHE_LINE


def _sums_bytes(shape: Attention) -> int:
    return -(-4 * shape.size // CACHE_LINE) * CACHE_LINE


class Softmax:
    """The record at an address. `totals` is a vector of partial sums, and `peak` fills a vector."""

    def __init__(self, isa: Isa, shape: Attention, address: Value) -> None:
        self._f, self._isa, self._shape, self._vector = address.f, isa, shape, F32 * shape.width(isa)
        self.sums, self.totals = address, address + _sums_bytes(shape)
        self.peak = self.totals + CACHE_LINE

    def clear(self) -> None:
        f = self._f
        with f.range(4 * self._shape.size, step=self._vector.nbytes) as at:
            (self.sums + at).store(f.constant(self._vector, 0))
        self.totals.store(f.constant(self._isa.floats, 0))
        self.peak.store(f.constant(self._isa.floats, _LOWEST))

    def copy_from(self, other: Softmax) -> None:
        with self._f.range(record_bytes(self._shape), step=self._isa.vector_bytes) as at:
            (self.sums + at).store((other.sums + at).load(self._isa.floats))

    def raise_peak(self, peak: Value) -> None:
        """What has been summed shrinks to match."""
        isa, vector = self._isa, self._vector
        shrink = power_of_two(isa, self.peak.load(F32) - peak)
        self.peak.store(peak.splat(isa.lanes))
        self.totals.store(self.totals.load(isa.floats) * shrink.splat(isa.lanes))
        with self._f.range(4 * self._shape.size, step=vector.nbytes) as at:
            (self.sums + at).store((self.sums + at).load(vector) * shrink.splat(vector.count))

    def merge(self, later: Softmax) -> None:
        """A segment in which the query sees nothing changes no bit."""
        isa, vector = self._isa, self._vector
        peaks = [each.peak.load(isa.floats) for each in (self, later)]
        self.peak.store(peak := peaks[0].max(peaks[1]))
        factors = [power_of_two(isa, each - peak) for each in peaks]

        def add(target: Value, source: Value, own: Value, other: Value) -> None:
            target.store(isa.fma(source.load(own.type), other, target.load(own.type) * own))

        add(self.totals, later.totals, *factors)
        narrow = [each.pick(range(vector.count)) for each in factors]
        with self._f.range(4 * self._shape.size, step=vector.nbytes) as at:
            add(self.sums + at, later.sums + at, *narrow)

    def finish(self, y: Value, sinks: Value, head: Value) -> None:
        """Write the result. `sinks` is the address of a further score for each head, or null."""
        f, isa, vector, no_sink = self._f, self._isa, self._vector, self._f.stack(4)
        no_sink.store(f.constant(F32, -math.inf))
        sink = sinks.differs(0).select(sinks + head * 4, no_sink).load(F32) * LOG2_E
        peak = self.peak.load(F32)
        top = sink.max(peak)
        shrink = power_of_two(isa, peak - top)
        total = self.totals.load(isa.floats).fold(operator.add) * shrink + power_of_two(isa, sink - top)
        factor = (shrink / total).splat(vector.count)
        with f.range(4 * self._shape.size, step=vector.nbytes) as at:
            (y + at).store((self.sums + at).load(vector) * factor)
