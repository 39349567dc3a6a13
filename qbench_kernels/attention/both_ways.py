"""An encoder's attention, in which a token sees the tokens before and after it in its own text.

A step holds whole texts, so there is no cache: keys and values are read where the products left them. Queries
lie across lanes. Both products then broadcast one number of a key or a value, and the softmax needs no sum
across lanes. Nothing depends on where in the step a text is, and so neither do its bits.

The products take 32-bit words. Where pairs of int16 multiply twice as fast as floats, a word can be such a
pair. Its rounding error is some tenth of that of the int8 activations around it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from qbench_kernels.attention import ragged
from qbench_kernels.codegen import native
from qbench_kernels.codegen.functions import LOG2_E, ROUNDER, power_of_two
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task, absolute
from qbench_kernels.codegen.vector import CACHE_LINE, F32, I32, Function, Value, Variable

_VECTORS = 3  # of queries, in a block
_KEYS = 64  # whose scores are held at a time
_UNIT_TOKENS = 128
_LOWEST = -1e38  # where a maximum starts: finite, so that a masked score less it is no NaN
_INT32_MAX = 2**31 - 1
_WEIGHT_PEAK = 2**14 - 1  # as an int16
_SMALLEST_PEAK = 2.0**-100  # whose inverse is finite


@dataclass(frozen=True)
class BothWays:
    heads: int
    kv_heads: int
    size: int
    scale: float
    reach: int = 0  # how many positions a token sees to each side; 0 for all
    rounds: bool = False  # whether it may multiply in int16

    def task(self, isa: Isa, tokens: int, operands: Sequence[Address]) -> Task:
        """The operands are the result, the step, and the queries, keys and values as (token, head, size)."""
        scratch = _VECTORS * isa.vector_bytes * (2 * self.size + _KEYS + 1) + 4 * _KEYS * self.size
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


class _Words:
    """What the products multiply: a float32 in each word, or two int16."""

    def __init__(self, isa: Isa, shape: BothWays) -> None:
        self._isa, self.are_pairs = isa, shape.rounds and isa.multiplies_pairs and shape.size % 4 == 0
        self.numbers = 1 + self.are_pairs  # in each
        self.element = I32 if self.are_pairs else F32

    def pack(self, parts: list[Value], factor: Value) -> Value:
        """From `numbers` vectors of floats, times `factor`."""
        factor = factor.splat(parts[0].type.count)
        if not self.are_pairs:
            return parts[0] * factor
        low, high = (self._isa.fma(part, factor, part.like(ROUNDER)).view(I32) for part in parts)
        return low & 0xFFFF | high << 16

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        isa = self._isa
        return isa.in_order(isa.add_pairs(total, a, b) if self.are_pairs else isa.fma(a, b, total))

    def as_floats(self, total: Value) -> Value:
        return total.to(F32) if self.are_pairs else total


class _Block:
    """Some vectors of queries.

    Its scratch has lines of that many, for their words, sums and scores, and then some keys or values.
    """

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
        self.packed, self.words = self.scores + (_KEYS + 1) * self.line, _Words(isa, shape)
        self.depth = shape.size // self.words.numbers  # a query's or a key's words
        self.score_peak = min(_WEIGHT_PEAK, math.isqrt(_INT32_MAX // shape.size))  # so that no sum overflows
        self.height = math.gcd(8 if isa.registers > 16 else 4, shape.size)  # lines of a product's sums
        self.width = math.gcd(isa.lanes, self.depth)  # of the vectors that a head is made of

    def run(self, position: Value, count: Value) -> None:
        f, isa, reach = self.f, self.isa, self.shape.reach
        unit = self._load_queries(position, count)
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
            self._score(first, keys, unit)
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

    def _factor(self, rows: Value, count: Value, stride: int, peak: int) -> Value:
        """What brings the largest number in some rows to `peak`. A NaN or an infinity spoils all of them."""
        f, vector = self.f, I32 * self.width
        if not self.words.are_pairs:
            return f.constant(F32, 1)
        offsets = range(0, 4 * self.shape.size, vector.nbytes)
        tops = [Variable(f.constant(F32 * self.width, _SMALLEST_PEAK).view(I32)) for _ in range(2)]
        with f.range(rows + count * stride, start=rows, step=stride) as row:
            for top, at in zip(itertools.cycle(tops), offsets):
                top.set(top.get().max((row + at).load(vector) & 0x7FFFFFFF))
        return f.constant(F32, peak) / tops[0].get().max(tops[1].get()).fold(Value.max).view(F32)

    def _head_words(self, at: Value, factor: Value) -> Value:
        """Of a query or a key. A pair has a number from each half of the head."""
        halves = range(0, 4 * self.shape.size, 4 * self.depth)
        return self.words.pack([(at + half).load(F32 * self.width) for half in halves], factor)

    def _load_queries(self, position: Value, count: Value) -> Value:
        """Lanes past the text's end repeat its last query. Give a word's worth in a score, times LOG2_E."""
        f, isa, source = self.f, self.isa, self.source + position * self.query_stride
        factor = self._factor(source, count, self.query_stride, self.score_peak)
        with f.range(count, step=isa.lanes) as first, f.range(self.depth, step=self.width) as column:
            rows = (source + (first + n).min(count - 1) * self.query_stride for n in range(isa.lanes))
            parts = [self._head_words(row + column * 4, factor) for row in rows]
            for n, vector in enumerate(_transposed(_resized(parts, isa.lanes), self.width)):
                (self.queries + (column + n) * self.line + first * 4).store(vector)
        return factor.like(self.shape.scale * LOG2_E) / factor

    def _write_out(self, position: Value, count: Value, factors: Value) -> None:
        f, isa = self.f, self.isa
        with f.range(count, step=isa.lanes) as first, f.range(self.shape.size, step=self.width) as column:
            factor, sums = (factors + first * 4).load(isa.floats), self.sums + column * self.line + first * 4
            lines = [(sums + n * self.line).load(isa.floats) * factor for n in range(self.width)]
            for n, part in enumerate(_resized(_transposed(lines, isa.lanes), self.width)):
                row = position + (first + n).min(count - 1)
                (self.y + column * 4 + row * self.query_stride).store(part)

    def _product(
        self, steps: Value | int, rows: Value, strides: tuple[int, int], lines: Value
    ) -> Iterator[Value]:
        """`height` lines of sums. The strides in `rows` lead to the next line, and to the next step."""
        f, isa, words = self.f, self.isa, self.words
        vector = words.element * isa.lanes
        sums = [[Variable(f.constant(vector, 0)) for _ in self.offsets] for _ in range(self.height)]
        with f.range(steps) as step:
            row = (rows + step * strides[1]).opaque()
            vectors = [place.load(vector) for place in self._places((lines + step * self.line).opaque())]
            for n, totals in enumerate(sums):
                word = isa.broadcast_one(row + n * strides[0], words.element)
                for total, each in zip(totals, vectors, strict=True):
                    total.set(words.multiply_add(total.get(), each, word))
        return (words.as_floats(total.get()) for totals in sums for total in totals)

    def _score(self, first: Value, keys: Value, unit: Value) -> None:
        f, source, size = self.f, self.keys + first * self.key_stride, 4 * self.depth
        factor = self._factor(source, keys, self.key_stride, self.score_peak)
        with f.range(keys + (self.height - 1) & -self.height) as key:
            row = source + key.min(keys - 1) * self.key_stride
            for at in range(0, size, 4 * self.width):
                (self.packed + key * size + at).store(self._head_words(row + at, factor))
        worth = f.stack(4)
        worth.store(unit / factor)
        with f.range(keys, step=self.height) as key:
            with f.range((key + self.height).min(keys), start=key) as row:
                self._prefetch_next_head(source + row * self.key_stride)
                self._prefetch_next_head(source + row * self.key_stride + (self.values - self.keys))
            scores = self._product(self.depth, self.packed + key * size, (size, 4), self.queries)
            lines, by = (self.scores + key * self.line).opaque(), self.isa.broadcast_one(worth, F32)
            for n, score in enumerate(scores):
                (lines + n * self.isa.vector_bytes).store(score * by)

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
        for place in self._places(stop):  # which completes the last pair
            place.store(f.constant(floats, -math.inf))
        numbers, factor = self.words.numbers, f.constant(F32, _WEIGHT_PEAK if self.words.are_pairs else 1)
        with f.range(keys, step=numbers) as key:
            for top, own, at in zip(running, sums, self.offsets, strict=True):
                scores = [(self.scores + (key + n) * self.line + at).load(floats) for n in range(numbers)]
                weights = [power_of_two(isa, score - top.get()) for score in scores]
                (self.scores + key // numbers * self.line + at).store(self.words.pack(weights, factor))
                own.set(sum(weights, own.get()))
        for own, total in zip(sums, totals, strict=True):
            total.store(own.get())

    def _add_values(self, first: Value, keys: Value, shrinks: list[Value]) -> None:
        """A pair has a number of each of two keys."""
        f, isa, words, size = self.f, self.isa, self.words, 4 * self.shape.size
        source, steps = self.values + first * self.key_stride, (keys + words.numbers - 1) // words.numbers
        factor = self._factor(source, keys, self.key_stride, _INT32_MAX // (_KEYS * _WEIGHT_PEAK))
        with f.range(steps) as step:
            rows = [
                source + (step * words.numbers + n).min(keys - 1) * self.key_stride
                for n in range(words.numbers)
            ]
            for at in range(0, size, 4 * self.width):
                parts = [(row + at).load(F32 * self.width) for row in rows]
                (self.packed + step * size + at).store(words.pack(parts, factor))
        worth = f.stack(4)
        worth.store(factor.like(1 / _WEIGHT_PEAK if words.are_pairs else 1) / factor)
        with f.range(self.shape.size, step=self.height) as column:
            products = self._product(steps, self.packed + column * 4, (4, size), self.scores)
            lines, by = (self.sums + column * self.line).opaque(), isa.broadcast_one(worth, F32)
            factors = [shrink.load(isa.floats) for shrink in shrinks]
            for n, (part, shrink) in enumerate(zip(products, itertools.cycle(factors))):
                place = lines + n * isa.vector_bytes
                place.store(isa.fma(place.load(isa.floats), shrink, part * by))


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
