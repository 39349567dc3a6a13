"""Attention for many tokens, in tiles that stay in the first-level cache, with a running softmax.

Each lane of a vector is one query: a token and one of the heads that share a key-value head. So no maximum or
sum crosses lanes, and both products are the same microkernel, which broadcasts keys or values.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

from qbench_kernels.attention.cache import LOWEST, Attention, Layer, inverse_total
from qbench_kernels.codegen import floats
from qbench_kernels.codegen.functions import power_of_two
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import CACHE_LINE, F32, I32, Function, Value, Variable
from qbench_kernels.cpu.loops import ceil_div

_VECTORS = 3  # of queries
_TILE = 64  # positions between two updates of the running maximum


def block_queries(isa: Isa) -> int:
    return _VECTORS * isa.lanes


def scratch_bytes(isa: Isa, shape: Attention) -> int:
    return 4 * (block_queries(isa) * (2 * shape.size + _TILE + 4) + _TILE * shape.size)


def attend(f: Function, isa: Isa, shape: Attention, *, item: Value) -> None:
    """Its units are (sequence, key-value head, block of queries). `sinks` may be zero."""
    layer = Layer(item, shape, "y queries sinks")
    with f.range(layer.frame.stop, start=layer.frame.start) as unit:
        _Block(isa, layer, unit).run()


class _Block:
    def __init__(self, isa: Isa, layer: Layer, unit: Value) -> None:
        self.f, self.isa, self.layer, self.shape = unit.f, isa, layer, layer.shape
        self.count, self.height = block_queries(isa), isa.registers // 4  # the microkernel's queries and rows
        self.rows = layer.given.length * self.shape.group
        blocks = ceil_div(self.rows, self.count)
        self.sequence, self.head = unit // blocks // self.shape.kv_heads, unit // blocks % self.shape.kv_heads
        self.first_row = (blocks - 1 - unit % blocks) * self.count  # the longest jobs first
        # In the scratch, each of these is some lines of one float32 or int32 for each query.
        self.line, places = 4 * self.count, [layer.frame.scratch]
        for lines in (self.shape.size, self.shape.size, _TILE, 1, 1, 1, 1):
            places.append(places[-1] + lines * self.line)
        self.queries, self.sums, self.scores, self.peaks, self.totals = places[:5]
        self.shrinks, self.positions, self.widened = places[5:]

    def run(self) -> None:
        f, shape, layer = self.f, self.shape, self.layer
        keys, values = layer.keys_and_values(self.sequence, self.head)
        earliest, latest = (self._position(row) for row in (0, self.count - 1))
        self._load_queries()
        with f.range(latest + 1, start=shape.first_seen(earliest), step=_TILE) as first:
            count = (latest + 1 - first).min(_TILE)
            with f.range(count, step=self.height) as offset:
                self._score(
                    self._as_floats(keys + (first + offset) * shape.row_bytes, count.like(self.height)),
                    offset,
                )
            is_cut = (first + count - 1 > earliest) | (first < shape.first_seen(latest))
            with f.when(is_cut | layer.mask(self.sequence).differs(0)):
                self._mask(first, count)
            self._weigh(count)
            self._add_values(self._as_floats(values + first * shape.row_bytes, count), count)
        self._write()

    def _row(self, query: Value | int) -> Value:
        """A block past the end of its sequence repeats the last query."""
        return (self.first_row + query).min(self.rows - 1)

    def _position(self, query: Value | int) -> Value:
        return self.layer.past + self._row(query) // self.shape.group

    def _head(self, query: Value) -> Value:
        return self.head * self.shape.group + self._row(query) % self.shape.group

    def _offset(self, query: Value) -> Value:
        """In the step's queries, and in its result."""
        token = self.sequence * self.layer.given.length + self._row(query) // self.shape.group
        return (token * self.shape.heads + self._head(query)) * (4 * self.shape.size)

    def _vectors(self, line: Value) -> list[Value]:
        return [line + index * self.isa.vector_bytes for index in range(_VECTORS)]

    def _load_queries(self) -> None:
        f, shape = self.f, self.shape
        with f.range(self.count) as query:
            source = self.layer.given.queries + self._offset(query)
            with f.range(shape.size) as column:
                (self.queries + column * self.line + query * 4).store(
                    (source + column * 4).load(F32) * shape.query_factor
                )
            (self.positions + query * 4).store(self._position(query).to(I32))
        with f.range(shape.size) as column:
            for place in self._vectors(self.sums + column * self.line):
                place.store(f.constant(self.isa.floats, 0))
        for line, first in ((self.peaks, LOWEST), (self.totals, 0.0)):
            for place in self._vectors(line):
                place.store(f.constant(self.isa.floats, first))

    def _as_floats(self, rows: Value, count: Value) -> Value:
        """Some keys or values as float32. It also asks for those of the next tile."""
        shape, width, size = self.shape, self.shape.width(self.isa), floats.SIZES[self.shape.dtype]
        with self.f.range(count) as row:
            source = rows + row * shape.row_bytes
            for line in range(0, shape.row_bytes, CACHE_LINE):
                (source + (line + _TILE * shape.row_bytes)).prefetch(level=2)
            for column in range(0, shape.size, width) if size < 4 else ():
                value = floats.load(self.isa, source + column * size, shape.dtype, width)
                (self.widened + (row * shape.size + column) * 4).store(value)
        return self.widened if size < 4 else rows

    @contextlib.contextmanager
    def _product(
        self, results: Value, height: int, first: Callable[[Value, int], Value]
    ) -> Iterator[Callable[..., None]]:
        """The microkernel: `height` lines of results, to which `add` adds a line times a scalar for each."""
        isa = self.isa
        places = [self._vectors(results + row * self.line) for row in range(height)]
        sums = [[Variable(first(place, index)) for index, place in enumerate(line)] for line in places]

        def add(line: Value, scalars: Value, stride: int) -> None:
            vectors = [place.load(isa.floats) for place in self._vectors(line)]
            for row, totals in enumerate(sums):
                scalar = isa.broadcast_one(scalars + row * stride, F32)
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(isa.in_order(isa.fma(vector, scalar, total.get())))

        yield add
        for line, totals in zip(places, sums, strict=True):
            for place, total in zip(line, totals, strict=True):
                place.store(total.get())

    def _score(self, keys: Value, offset: Value) -> None:
        f, zero, size = self.f, self.f.constant(self.isa.floats, 0), self.shape.size
        scores = self.scores + offset * self.line
        with self._product(scores, self.height, lambda *_: zero) as add, f.range(size) as column:
            add(self.queries + column * self.line, keys + column * 4, 4 * size)
        if self.shape.softcap:
            with f.range(self.height * self.line, step=self.isa.vector_bytes) as at:
                (scores + at).store(self.shape.capped(self.isa, (scores + at).load(self.isa.floats)))

    def _mask(self, first: Value, count: Value) -> None:
        f, isa, mask = self.f, self.isa, self.layer.mask(self.sequence)
        with f.range(count) as offset:
            # A padded position counts as one in the far future.
            position = Variable((first + offset).to(I32))
            with f.when(mask.differs(0)):
                position.set(
                    (mask + (first + offset) * 4).load(F32).equals(0).select(position.get(), 2**31 - 1)
                )
            for own, place in zip(
                self._vectors(self.positions), self._vectors(self.scores + offset * self.line), strict=True
            ):
                age = own.load(isa.ints) - position.get().splat(isa.lanes)
                is_seen = (age > -1) & (age < self.shape.window) if self.shape.window else age > -1
                place.store(is_seen.select(place.load(isa.floats), -math.inf))

    def _weigh(self, count: Value) -> None:
        """Scores become weights, and `shrinks` bring what was summed so far to the new maximum."""
        f, isa = self.f, self.isa
        before = [place.load(isa.floats) for place in self._vectors(self.peaks)]
        peaks, totals = list(map(Variable, before)), [Variable(f.constant(isa.floats, 0)) for _ in before]
        with f.range(count * self.line, step=self.line) as at:
            for peak, place in zip(peaks, self._vectors(self.scores + at), strict=True):
                peak.set(place.load(isa.floats).max(peak.get()))
        with f.range(count * self.line, step=self.line) as at:
            for peak, total, place in zip(peaks, totals, self._vectors(self.scores + at), strict=True):
                place.store(weights := power_of_two(isa, place.load(isa.floats) - peak.get()))
                total.set(total.get() + weights)
        for at, old, peak, total in zip(self._vectors(count.like(0)), before, peaks, totals, strict=True):
            shrink = power_of_two(isa, old - peak.get())
            (self.peaks + at).store(peak.get())
            (self.shrinks + at).store(shrink)
            (self.totals + at).store(isa.fma((self.totals + at).load(isa.floats), shrink, total.get()))

    def _add_values(self, values: Value, count: Value) -> None:
        f, isa, size = self.f, self.isa, self.shape.size
        height = math.gcd(self.height, size)

        def shrunk(place: Value, index: int) -> Value:
            return place.load(isa.floats) * self._vectors(self.shrinks)[index].load(isa.floats)

        with (
            f.range(size, step=height) as column,
            self._product(self.sums + column * self.line, height, shrunk) as add,
            f.range(count) as position,
        ):
            add(self.scores + position * self.line, values + (position * size + column) * 4, 4)

    def _write(self) -> None:
        f, given = self.f, self.layer.given
        with f.range((self.rows - self.first_row).min(self.count)) as query:
            total, peak = ((line + query * 4).load(F32) for line in (self.totals, self.peaks))
            inverse = inverse_total(self.isa, total, peak, given.sinks, self._head(query))
            y = given.y + self._offset(query)
            with f.range(self.shape.size) as column:
                (y + column * 4).store((self.sums + column * self.line + query * 4).load(F32) * inverse)
