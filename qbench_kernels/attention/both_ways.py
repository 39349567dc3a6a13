"""An encoder's attention, in which a token sees the tokens before and after it in its own text.

A step holds whole texts, so there is no cache: keys and values are read where the products left them. Queries
lie across lanes. Both products then broadcast one number of a key or a value, and the softmax needs no sum
across lanes. Nothing depends on where in the step a text is, and so neither do its bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from qbench_kernels.attention import ragged
from qbench_kernels.codegen import native
from qbench_kernels.codegen.functions import LOG2_E, power_of_two
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task, absolute
from qbench_kernels.codegen.vector import CACHE_LINE, F32, I32, Function, Value, Variable

_VECTORS = 3  # of queries, in a block
_KEYS = 64  # whose scores are held at a time
_UNIT_TOKENS = 128
_LOWEST = -1e38  # where a maximum starts: finite, so that a masked score less it is no NaN


@dataclass(frozen=True)
class BothWays:
    heads: int
    kv_heads: int
    size: int
    scale: float
    reach: int = 0  # how many positions a token sees to each side; 0 for all

    def task(self, isa: Isa, tokens: int, operands: Sequence[Address]) -> Task:
        """The operands are the result, the step, and the queries, keys and values as (token, head, size)."""
        scratch = _VECTORS * isa.vector_bytes * (2 * self.size + _KEYS)
        call = Call(native.address(attend_both_ways, isa, self), [*operands, *absolute(tokens)], 1, scratch)
        return Task([call], -(-tokens // _UNIT_TOKENS) * self.heads)


def attend_both_ways(f: Function, isa: Isa, shape: BothWays, *, item: Value) -> None:
    """Its units are (some tokens, head). Each takes the blocks of queries that start among its tokens."""
    frame, most = Frame(item), _VECTORS * isa.lanes
    given = frame.named("y step queries keys values tokens")
    with f.range(frame.stop, start=frame.start) as unit:
        head, token = unit % shape.heads, Variable(unit // shape.heads * _UNIT_TOKENS)
        stop = (token.get() + _UNIT_TOKENS).min(given.tokens)
        with f.repeat_while(lambda: token.get() < stop):
            text = ragged.run_of(given.step, token.get())
            position = token.get() - text.first
            count = (position - position % most + most).min(text.count) - position
            for vectors in range(1, _VECTORS + 1):
                with f.when((position % most).equals(0) & ((count - 1) // isa.lanes).equals(vectors - 1)):
                    _Block(isa, shape, given, text, head, frame.scratch, vectors).run(position, count)
            token.set(token.get() + count)


class _Block:
    """Some vectors of queries. Its scratch has lines of that many: for their elements, sums and scores."""

    def __init__(
        self,
        isa: Isa,
        shape: BothWays,
        given: SimpleNamespace,
        text: SimpleNamespace,
        head: Value,
        scratch: Value,
        vectors: int,
    ) -> None:
        self.f, self.isa, self.shape, self.length = head.f, isa, shape, text.count
        self.query_stride, self.key_stride = 4 * shape.size * shape.heads, 4 * shape.size * shape.kv_heads
        own = text.first * self.query_stride + head * (4 * shape.size)
        shared = text.first * self.key_stride + head // (shape.heads // shape.kv_heads) * (4 * shape.size)
        self.y, self.source = given.y + own, given.queries + own
        self.keys, self.values = given.keys + shared, given.values + shared
        self.line, self.offsets = (
            vectors * isa.vector_bytes,
            range(0, vectors * isa.vector_bytes, isa.vector_bytes),
        )
        self.queries, self.sums = scratch, scratch + shape.size * self.line
        self.scores = self.sums + shape.size * self.line
        self.height = 8 if isa.registers > 16 else 4  # lines that a product keeps in registers
        self.width = math.gcd(isa.lanes, shape.size)  # of the vectors that a head is made of

    def run(self, position: Value, count: Value) -> None:
        f, isa, reach = self.f, self.isa, self.shape.reach
        self._load_queries(position, count)
        with f.range(position + count, start=position) as query:
            self._prefetch_next_head(self.source + query * self.query_stride)
            self._prefetch_next_head(self.y + query * self.query_stride)
        with f.range(self.shape.size * self.line, step=isa.vector_bytes) as at:
            (self.sums + at).store(f.constant(isa.floats, 0))
        # In memory, since the products need every register.
        peaks, totals, shrinks = (self._places(f.stack(self.line)) for _ in range(3))
        for peak, total in zip(peaks, totals, strict=True):
            peak.store(f.constant(isa.floats, _LOWEST))
            total.store(f.constant(isa.floats, 0))
        start = (position - reach).max(0) if reach else 0
        stop = (position + count + reach).min(self.length) if reach else self.length
        with f.range(stop, start=start, step=_KEYS) as first:
            keys = (stop - first).min(_KEYS)
            self._score(first, keys)
            if reach:
                self._mask(position - first, count, keys)
            self._weigh(keys, peaks, totals, shrinks)
            self._add_values(first, keys, shrinks)
        for total in totals:
            total.store(f.constant(isa.floats, 1) / total.load(isa.floats))
        self._write_out(position, count, totals[0])

    def _places(self, line: Value) -> list[Value]:
        return [line + at for at in self.offsets]

    def _prefetch_next_head(self, row: Value) -> None:
        """Rows lie too far apart for the core to follow them by itself."""
        for at in range(0, 4 * self.shape.size, CACHE_LINE):
            (row + (4 * self.shape.size + at)).prefetch(level=2)

    def _load_queries(self, position: Value, count: Value) -> None:
        """Lanes past the text's end repeat its last query. Scores are kept times LOG2_E."""
        f, isa, shape = self.f, self.isa, self.shape
        with f.range(count, step=isa.lanes) as first, f.range(shape.size, step=self.width) as column:
            rows = ((position + (first + n).min(count - 1)) * self.query_stride for n in range(isa.lanes))
            parts = [(self.source + column * 4 + row).load(F32 * self.width) for row in rows]
            for n, vector in enumerate(_transposed(_resized(parts, isa.lanes), self.width)):
                (self.queries + (column + n) * self.line + first * 4).store(vector * (shape.scale * LOG2_E))

    def _write_out(self, position: Value, count: Value, factors: Value) -> None:
        f, isa = self.f, self.isa
        with f.range(count, step=isa.lanes) as first, f.range(self.shape.size, step=self.width) as column:
            factor, sums = (factors + first * 4).load(isa.floats), self.sums + column * self.line + first * 4
            lines = [(sums + n * self.line).load(isa.floats) * factor for n in range(self.width)]
            for n, part in enumerate(_resized(_transposed(lines, isa.lanes), self.width)):
                row = position + (first + n).min(count - 1)
                (self.y + column * 4 + row * self.query_stride).store(part)

    def _multiply(self, sums: list[list[Variable]], numbers: list[Value], line: Value) -> None:
        """To each row of `sums`, add the line times the number at that row's address."""
        isa = self.isa
        vectors = [place.load(isa.floats) for place in self._places(line)]
        for row, address in zip(sums, numbers, strict=True):
            number = isa.broadcast_one(address, F32)
            for total, vector in zip(row, vectors, strict=True):
                total.set(isa.in_order(isa.fma(vector, number, total.get())))

    def _store(self, sums: list[list[Variable]], first_line: Value) -> None:
        for n, row in enumerate(sums):
            for total, place in zip(row, self._places(first_line + n * self.line), strict=True):
                place.store(total.get())

    def _score(self, first: Value, keys: Value) -> None:
        f, zero = self.f, self.f.constant(self.isa.floats, 0)
        with f.range(keys, step=self.height) as key:
            rows = [
                (self.keys + (first + (key + n).min(keys - 1)) * self.key_stride).opaque()
                for n in range(self.height)
            ]
            sums = [[Variable(zero) for _ in self.offsets] for _ in rows]
            for row in rows:
                self._prefetch_next_head(row)
                self._prefetch_next_head(row + (self.values - self.keys))
            with f.range(self.shape.size, step=(unrolled := min(4, self.width))) as column:
                numbers = [(row + column * 4).opaque() for row in rows]
                lines = (self.queries + column * self.line).opaque()
                for n in range(unrolled):
                    self._multiply(sums, [at + 4 * n for at in numbers], lines + n * self.line)
            self._store(sums, self.scores + key * self.line)

    def _mask(self, lead: Value, count: Value, keys: Value) -> None:
        """The first of `count` queries is `lead` positions after the first key."""
        f, isa, reach = self.f, self.isa, self.shape.reach
        with f.range(keys) as key:
            for n, place in enumerate(self._places(self.scores + key * self.line)):
                lanes = f.constant(isa.ints, list(range(n * isa.lanes, (n + 1) * isa.lanes)))
                distance = lanes.min((count - 1).to(I32).splat(isa.lanes)) + (lead - key).to(I32).splat(
                    isa.lanes
                )
                is_seen = (distance > -reach - 1) & (distance < reach + 1)
                place.store(is_seen.select(place.load(isa.floats), -math.inf))

    def _weigh(self, keys: Value, peaks: list[Value], totals: list[Value], shrinks: list[Value]) -> None:
        """Scores become weights. What has been summed is to shrink as far as its peak has risen."""
        f, isa, floats = self.f, self.isa, self.isa.floats
        running, stop = [Variable(peak.load(floats)) for peak in peaks], self.scores + keys * self.line
        with f.range(stop, start=self.scores, step=self.line) as line:
            for top, place in zip(running, self._places(line), strict=True):
                top.set(place.load(floats).max(top.get()))
        sums = []
        for top, peak, total, shrink in zip(running, peaks, totals, shrinks, strict=True):
            shrink.store(factor := power_of_two(isa, peak.load(floats) - top.get()))
            peak.store(top.get())
            sums.append(Variable(total.load(floats) * factor))
        with f.range(stop, start=self.scores, step=self.line) as line:
            for top, own, place in zip(running, sums, self._places(line), strict=True):
                place.store(weights := power_of_two(isa, place.load(floats) - top.get()))
                own.set(own.get() + weights)
        for own, total in zip(sums, totals, strict=True):
            total.store(own.get())

    def _add_values(self, first: Value, keys: Value, shrinks: list[Value]) -> None:
        f, floats, height = self.f, self.isa.floats, math.gcd(self.height, self.shape.size)
        with f.range(self.shape.size, step=height) as column:
            lines, factors = self.sums + column * self.line, [shrink.load(floats) for shrink in shrinks]
            sums = [
                [
                    Variable(at.load(floats) * by)
                    for at, by in zip(self._places(lines + n * self.line), factors, strict=True)
                ]
                for n in range(height)
            ]
            values = self.values + first * self.key_stride + column * 4
            with f.range(keys) as key:
                row = (values + key * self.key_stride).opaque()
                self._multiply(sums, [row + 4 * n for n in range(height)], self.scores + key * self.line)
            self._store(sums, lines)


def _resized(vectors: list[Value], count: int) -> list[Value]:
    """The same elements in vectors of `count`."""
    while (own := vectors[0].type.count) < count:
        vectors = [a.pick(range(2 * own), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    if own == count:
        return vectors
    return [vector.pick(range(at, at + count)) for vector in vectors for at in range(0, own, count)]


def _transposed(vectors: list[Value], columns: int) -> list[Value]:
    """The vectors hold a matrix row by row. Parting even from odd elements moves one bit of their index."""
    lanes = vectors[0].type.count
    for _ in range(columns.bit_length() - 1 if len(vectors) > 1 else 0):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [a.pick(range(odd, 2 * lanes, 2), b) for odd in (0, 1) for a, b in pairs]
    return vectors
