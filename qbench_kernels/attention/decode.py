"""Attention for a few tokens, where reading the cache is what takes the time.

The query heads that share a key-value head go through it together. A long cache is split among threads, each
of which leaves a partial result for `combine`: the weighted values, the largest score and the weights' sum.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator

from qbench_kernels.attention.cache import LOWEST, Attention, Layer, inverse_total
from qbench_kernels.codegen import floats
from qbench_kernels.codegen.functions import LaneSums, power_of_two
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Frame, in_lines
from qbench_kernels.codegen.vector import CACHE_LINE, F32, I32, Function, Value, Variable
from qbench_kernels.cpu.loops import ceil_div

_TILE = 64  # positions between two updates of the running maximum
_PREFETCH_BYTES = 8 << 10


def partial_bytes(shape: Attention) -> int:
    """For one query head and one split."""
    return 4 * shape.size + CACHE_LINE


def scratch_bytes(shape: Attention) -> int:
    return in_lines(4 * shape.group * shape.size) + 4 * shape.group * _TILE


def attend(f: Function, isa: Isa, shape: Attention, *, item: Value) -> None:
    """Its units are (token, key-value head, split), and it leaves partial results as [unit][query head]."""
    layer = Layer(item, shape, "partials queries splits")
    with f.range(layer.frame.stop, start=layer.frame.start) as unit:
        _Split(isa, layer, unit).run()


class _Split:
    def __init__(self, isa: Isa, layer: Layer, unit: Value) -> None:
        self.f, self.isa, self.shape, self.width = unit.f, isa, layer.shape, layer.shape.width(isa)
        shape, given = layer.shape, layer.given
        token, head = unit // given.splits // shape.kv_heads, unit // given.splits % shape.kv_heads
        self.keys, self.values = layer.keys_and_values(token // given.length, head)
        self.mask = layer.mask(token // given.length)
        position = layer.past + token % given.length
        first = shape.first_seen(position)
        share = ceil_div(position + 1 - first, given.splits * self.width) * self.width
        self.start = first + unit % given.splits * share
        self.stop = (self.start + share).min(position + 1)
        self.source = given.queries + unit // given.splits * (4 * shape.group * shape.size)
        self.queries = layer.frame.scratch
        self.scores = self.queries + in_lines(4 * shape.group * shape.size)  # [query head][position]
        self.partials = given.partials + unit * (shape.group * partial_bytes(shape))

    def run(self) -> None:
        f, shape, vector = self.f, self.shape, F32 * self.width
        with f.range(shape.group) as head:
            partial = self._partial(head)
            with f.range(4 * shape.size, step=vector.nbytes) as offset:
                at = head * (4 * shape.size) + offset
                (self.queries + at).store((self.source + at).load(vector) * shape.query_factor)
                (partial + offset).store(f.constant(vector, 0))
            (partial + 4 * shape.size).store(f.constant(F32 * 2, [LOWEST, 0.0]))
        with f.range(self.stop, start=self.start, step=_TILE) as first:
            count = (self.stop - first).min(_TILE)
            for head, heads in self._head_groups():
                with f.range(count, step=self.width) as offset:
                    self._score(first, offset, head, heads)
            with f.range(shape.group) as head:
                self._weigh(head, count)
            for head, heads in self._head_groups():
                self._add_values(first, count, head, heads)

    def _partial(self, head: Value) -> Value:
        return self.partials + head * partial_bytes(self.shape)

    def _head_groups(self) -> Iterator[tuple[Value, int]]:
        """As many query heads at a time as the registers allow."""
        group, most = self.shape.group, 4 if self.isa.registers > 16 else 3
        size = -(-group // -(-group // most))
        whole = group - group % size
        for start, stop, heads in ((0, whole, size), (whole, group, group - whole)):
            if heads:
                with self.f.range(stop, start=start, step=heads) as head:
                    yield head, heads

    def _row(self, rows: Value, column: int) -> Value:
        """A vector of a key or a value. Once for each line, it asks for one further on."""
        offset = column * floats.SIZES[self.shape.dtype]
        if offset % CACHE_LINE == 0:
            (rows + (offset + _PREFETCH_BYTES)).prefetch(level=2)
        return floats.load(self.isa, rows + offset, self.shape.dtype, self.width)

    def _score(self, first: Value, offset: Value, head: Value, heads: int) -> None:
        """As many positions as a vector has lanes."""
        f, isa, shape, vector = self.f, self.isa, self.shape, F32 * self.width
        keys = (self.keys + (first + offset) * shape.row_bytes).opaque()
        sums = [LaneSums() for _ in range(heads)]
        for position in range(self.width):
            # Hidden from LLVM, or it would load every query once, and spill them.
            queries, products = (self.queries + head * (4 * shape.size)).opaque(), dict[int, Value]()
            for column in range(0, shape.size, self.width):
                key = self._row(keys + position * shape.row_bytes, column)
                for h in range(heads):
                    query = (queries + 4 * (h * shape.size + column)).load(vector)
                    products[h] = isa.fma(key, query, products[h]) if column else key * query
            for h in range(heads):
                sums[h].add(products[h])
        bias = Variable(f.constant(vector, 0))
        with f.when(self.mask.differs(0)):
            bias.set((self.mask + (first + offset) * 4).load(vector))
        left = (self.stop - first - offset).min(self.width).to(I32).splat(self.width)
        is_seen = (left.like(list(range(self.width))) < left) & bias.get().equals(0)
        for h in range(heads):
            scores = is_seen.select(shape.capped(isa, sums[h].result()), -math.inf)
            (self.scores + ((head + h) * _TILE + offset) * 4).store(scores)

    def _weigh(self, head: Value, count: Value) -> None:
        """Scores become weights, and what was summed so far shrinks to the new maximum."""
        f, isa, vector, partial = self.f, self.isa, F32 * self.width, self._partial(head)
        scores, peak_at = self.scores + head * (4 * _TILE), partial + 4 * self.shape.size
        before = peak_at.load(F32)
        peaks, totals = Variable(before.splat(self.width)), Variable(f.constant(vector, 0))
        with f.range(count * 4, step=vector.nbytes) as offset:
            peaks.set((scores + offset).load(vector).max(peaks.get()))
        peak = peaks.get().fold(Value.max)
        with f.range(count * 4, step=vector.nbytes) as offset:
            weights = power_of_two(isa, (scores + offset).load(vector) - peak.splat(self.width))
            (scores + offset).store(weights)
            totals.set(totals.get() + weights)
        with f.when(peak > before):
            shrink = power_of_two(isa, before - peak)
            with f.range(4 * self.shape.size, step=vector.nbytes) as offset:
                (partial + offset).store((partial + offset).load(vector) * shrink.splat(self.width))
            peak_at.store(peak)
            (peak_at + 4).store((peak_at + 4).load(F32) * shrink)
        (peak_at + 4).store((peak_at + 4).load(F32) + totals.get().fold(operator.add))

    def _add_values(self, first: Value, count: Value, head: Value, heads: int) -> None:
        f, isa, shape, vector = self.f, self.isa, self.shape, F32 * self.width
        most = 1 << ((isa.registers - heads - 1) // heads).bit_length() - 1  # vectors of each head
        for start in range(0, shape.size, most * self.width):
            columns = range(start, min(shape.size, start + most * self.width), self.width)
            places = {(h, c): self._partial(head + h) + 4 * c for h in range(heads) for c in columns}
            sums = {cell: Variable(place.load(vector)) for cell, place in places.items()}
            with f.range(count) as position:
                values = self.values + (first + position) * shape.row_bytes
                scores = self.scores + (head * _TILE + position) * 4
                weights = [(scores + 4 * h * _TILE).load(F32).splat(self.width) for h in range(heads)]
                for column in columns:
                    value = self._row(values, column)
                    for h, weight in enumerate(weights):
                        sums[h, column].set(isa.fma(weight, value, sums[h, column].get()))
            for cell, place in places.items():
                place.store(sums[cell].get())


def combine(f: Function, isa: Isa, shape: Attention, *, item: Value) -> None:
    """Its units are tokens. `sinks` may be zero."""
    frame, vector, size = Frame(item), F32 * shape.width(isa), 4 * shape.size
    given, stride = frame.named("y partials splits sinks"), shape.group * partial_bytes(shape)
    with f.range(frame.stop * shape.heads, start=frame.start * shape.heads) as row:
        first = (
            given.partials
            + row // shape.group * given.splits * stride
            + row % shape.group * partial_bytes(shape)
        )
        y, stop = given.y + row * size, first + given.splits * stride
        peak, total = Variable(f.constant(F32, LOWEST)), Variable(f.constant(F32, 0))
        with f.range(stop, start=first, step=stride) as partial:
            peak.set((partial + size).load(F32).max(peak.get()))
        with f.range(size, step=vector.nbytes) as offset:
            (y + offset).store(f.constant(vector, 0))
        with f.range(stop, start=first, step=stride) as partial:
            shrink = power_of_two(isa, (partial + size).load(F32) - peak.get())
            total.set(total.get() + shrink * (partial + size + 4).load(F32))
            with f.range(size, step=vector.nbytes) as offset:
                part = (partial + offset).load(vector)
                (y + offset).store(isa.fma(part, shrink.splat(vector.count), (y + offset).load(vector)))
        inverse = inverse_total(isa, total.get(), peak.get(), given.sinks, row % shape.heads)
        with f.range(size, step=vector.nbytes) as offset:
            (y + offset).store((y + offset).load(vector) * inverse.splat(vector.count))
