"""Attention over pages. One kernel serves prompts and decoding, so a token has the same bits in both.

A row is one query: a token and one of the heads that share a key-value head. A block of rows goes through the
pages together. Both products are one microkernel, which broadcasts a number of each row against vectors of
the cache, so no sum depends on the rows beside it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from qbench_kernels.attention import ragged
from qbench_kernels.attention.pages import KEY_BLOCK, PAGE, Attention, keys_of
from qbench_kernels.attention.softmax import SEGMENT, Softmax, record_bytes
from qbench_kernels.codegen import floats, native
from qbench_kernels.codegen.functions import power_of_two
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task, absolute, in_lines
from qbench_kernels.codegen.vector import CACHE_LINE, F32, I32, Function, Type, Value, Variable

_BLOCK_ROWS = 48
_HEIGHT = 6  # rows of the microkernel
# A score may pass its row's peak by this many powers of two. So the peak seldom moves, and weights need not
# wait for a maximum across lanes.
_HEADROOM = 8.0


def _block_tokens(shape: Attention) -> int:
    return max(1, _BLOCK_ROWS // shape.group)


def _most_rows(shape: Attention) -> int:
    return _block_tokens(shape) * shape.group + _HEIGHT


@dataclass(frozen=True)
class AttentionTasks:
    """One layer in one step: first `attend`, and then `combine`."""

    isa: Isa
    shape: Attention
    tokens: int
    sequences: int
    segments: int  # that no sequence exceeds
    threads: int

    @functools.cached_property
    def splits(self) -> int:
        """With few tokens, threads share the segments: so that each gets as many items, or at least four."""
        if self.tokens > _block_tokens(self.shape):
            return 1
        jobs, threads = self.sequences * self.shape.kv_heads, self.threads
        counts = range(1, min(self.segments, 4 * threads))
        return next((n for n in counts if jobs * n % threads == 0 or jobs * n >= 4 * threads), counts.stop)

    @property
    def partials_bytes(self) -> int:
        return (self.splits > 1) * self.tokens * self.shape.heads * self.segments * record_bytes(self.shape)

    def attend(self, operands: Sequence[Address]) -> Task:
        """The operands are the result, the step, the sinks, the partials, the table, the offset, and q."""
        shape, units = self.shape, self.tokens * self.shape.kv_heads * self.splits
        scratch = _most_rows(shape) * (in_lines(4 * shape.size) + 2 * record_bytes(shape))
        numbers = absolute(self.splits, self.segments, self.tokens)
        call = Call(native.address(attend, self.isa, shape), [*operands, *numbers], 1, scratch)
        share = 1 if self.splits > 1 else min(_block_tokens(shape), units // (8 * self.threads))
        return Task([call], units, max(1, share))

    def combine(self, operands: Sequence[Address]) -> Call:
        """The operands are the first four of `attend`, and the units are tokens."""
        function = native.address(combine, self.isa, self.shape)
        return Call(function, [*operands, *absolute(self.splits, self.segments)])


def attend(f: Function, isa: Isa, shape: Attention, *, item: Value) -> None:
    """Its units are (key-value head, token, split). A block's work falls to its first token."""
    frame = Frame(item)
    given = frame.named("y step sinks partials table offset queries splits segments tokens")
    with f.range(frame.stop, start=frame.start) as unit:
        head, place = unit // given.splits // given.tokens, unit // given.splits % given.tokens
        token = given.tokens - 1 - place  # the longest jobs first
        run = ragged.run_of(given.step, token)
        with f.when(((token - run.first) % _block_tokens(shape)).equals(0)):
            _Block(isa, shape, given, run, token, head, frame.scratch).run(unit % given.splits)


def combine(f: Function, isa: Isa, shape: Attention, *, item: Value) -> None:
    """Merge the segments that threads have shared, if they have."""
    frame, merged = Frame(item), Softmax(isa, shape, f.stack(record_bytes(shape)))
    given = frame.named("y step sinks partials splits segments")
    with (
        f.when(given.splits > 1),
        f.range(frame.stop * shape.heads, start=frame.start * shape.heads) as query,
    ):
        run = ragged.run_of(given.step, query // shape.heads)
        position = run.past + query // shape.heads - run.first
        merged.clear()
        with f.range(position // SEGMENT + 1, start=shape.first_seen(position) // SEGMENT) as segment:
            merged.merge(_partial(isa, shape, given, query, segment))
        merged.finish(given.y + query * (4 * shape.size), given.sinks, query % shape.heads)


def _partial(isa: Isa, shape: Attention, given: SimpleNamespace, query: Value, segment: Value) -> Softmax:
    return Softmax(isa, shape, given.partials + (query * given.segments + segment) * record_bytes(shape))


class _Block:
    def __init__(
        self,
        isa: Isa,
        shape: Attention,
        given: SimpleNamespace,
        run: SimpleNamespace,
        token: Value,
        head: Value,
        scratch: Value,
    ) -> None:
        self.f, self.isa, self.shape, self.given = token.f, isa, shape, given
        self.sequence, self.token, self.head = run, token, head
        tokens = (run.first + run.count - token).min(_block_tokens(shape))
        self.rows, self.earliest = tokens * shape.group, run.past + token - run.first
        self.latest = self.earliest + tokens - 1
        # Rows that fill no whole microkernel take one that fits a single token, and repeat the last row.
        self.short_height = -(-shape.group // -(-shape.group // _HEIGHT))
        self.whole_rows = (tokens > 1).select(self.rows - self.rows % _HEIGHT, 0)
        rest = self.rows - self.whole_rows + (self.short_height - 1)
        self.padded_rows = self.whole_rows + rest - rest % self.short_height
        self.query_bytes, self.queries = in_lines(4 * shape.size), scratch
        self.current = scratch + _most_rows(shape) * self.query_bytes
        self.merged = self.current + _most_rows(shape) * record_bytes(shape)
        self.scores = self.f.stack(4 * _HEIGHT * PAGE)

    def run(self, split: Value) -> None:
        f, shape, given = self.f, self.shape, self.given
        start, stop = shape.first_seen(self.earliest), self.latest + 1
        first = start // SEGMENT
        count = self.latest // SEGMENT + 1 - first
        own = [first + count * each // given.splits for each in (split, split + 1)]
        self._load_queries()
        with f.range(own[1], start=own[0]) as segment:
            with f.range(self.padded_rows) as row:
                self._softmax(self.current, row).clear()
            begin = (segment * SEGMENT).max(start - start % PAGE)
            with f.range((segment * SEGMENT + SEGMENT).min(stop), start=begin, step=PAGE) as position:
                self._take_page(position, (start - position).max(0), (stop - position).min(PAGE))
            with f.range(self.rows) as row:
                current = self._softmax(self.current, row)
                with f.when(given.splits > 1):
                    _partial(self.isa, shape, given, self._query(row), segment).copy_from(current)
                with f.when(given.splits.equals(1)):
                    self._softmax(self.merged, row).merge(current)
        with f.when(given.splits.equals(1)), f.range(self.rows) as row:
            query = self._query(row)
            y = given.y + query * (4 * shape.size)
            self._softmax(self.merged, row).finish(y, given.sinks, query % shape.heads)

    def _softmax(self, records: Value, row: Value) -> Softmax:
        return Softmax(self.isa, self.shape, records + row * record_bytes(self.shape))

    def _query(self, row: Value) -> Value:
        """Its number among all (token, head) of the step."""
        shape, row = self.shape, row.min(self.rows - 1)
        return (self.token + row // shape.group) * shape.heads + self.head * shape.group + row % shape.group

    def _load_queries(self) -> None:
        f, shape, vector = self.f, self.shape, F32 * self.shape.width(self.isa)
        with f.range(self.padded_rows) as row:
            source = self.given.queries + self._query(row) * (4 * shape.size)
            with f.range(4 * shape.size, step=vector.nbytes) as at:
                (self.queries + row * self.query_bytes + at).store(
                    (source + at).load(vector) * shape.query_factor
                )
            self._softmax(self.merged, row).clear()

    def _take_page(self, position: Value, begin: Value, end: Value) -> None:
        """The page starts at `position`, and some row sees each of its places from `begin` to `end`."""
        f, shape = self.f, self.shape
        keys, next_keys = (
            keys_of(shape, self.given, self.sequence, page // PAGE, self.head)
            for page in (position, (position + PAGE).min(self.latest))
        )
        is_cut = (position + PAGE - 1 > self.earliest) | (position < shape.first_seen(self.latest))
        parts = [(self.whole_rows.like(0), self.whole_rows), (self.whole_rows, self.padded_rows)]
        heights = dict(zip((_HEIGHT, self.short_height), parts, strict=True))
        if len(heights) == 1:
            heights[_HEIGHT] = (self.whole_rows.like(0), self.padded_rows)
        for height, (start, stop) in heights.items():
            with f.range(stop, start=start, step=height) as row:
                self._score(keys, row, height)
                if shape.softcap:
                    self._cap(height)
                with f.when(is_cut), f.range(height) as offset:
                    self._mask(row + offset, self.scores + offset * (4 * PAGE), position)
                self._raise_peaks(row, height)
                self._weigh(row, height)
                self._add_values(keys + shape.keys_bytes, next_keys, row, height, begin, end)

    def _columns(self, count: int, vector: Type, height: int) -> Iterator[tuple[Value, range]]:
        """Loops over `count` columns, as many at a time as the registers hold for so many rows."""
        fitting = (n for n in (8, 4, 2, 1) if height * n + min(height, n) < self.isa.registers)
        most = next(fitting) * vector.count
        whole = count - count % most
        for start, stop, step in ((0, whole, most), (whole, count, count - whole)):
            if start < stop:
                with self.f.range(stop, start=start, step=step) as column:
                    yield column, range(0, step, vector.count)

    @contextlib.contextmanager
    def _product(
        self, places: list[list[Value]], vector: Type, *, from_zero: bool
    ) -> Iterator[Callable[..., None]]:
        """The microkernel. For each row and vector of `places`, `add` adds a number times a cached vector."""
        isa, dtype = self.isa, self.shape.dtype
        zero = self.f.constant(vector, 0)
        sums = [[Variable(zero if from_zero else place.load(vector)) for place in line] for line in places]
        cells = [(row, n) for row in range(len(places)) for n in range(len(places[0]))]
        # Whichever there are fewer of stay in registers, while the others pass through one.
        cells.sort(key=operator.itemgetter(len(places) < len(places[0])))

        def add(numbers: list[Value], cached: list[Value], ahead: Value, done: Value) -> None:
            """It prefetches as many bytes of `ahead`, of which `done` are asked for, in two streams."""
            for at in range(0, len(cached) * vector.count * self.shape.itemsize, CACHE_LINE):
                line = (done + at) // CACHE_LINE
                (ahead + line % 2 * (self.shape.keys_bytes // 2) + line // 2 * CACHE_LINE).prefetch()
            number = functools.cache(lambda row: numbers[row].load(F32).splat(vector.count))
            loaded = functools.cache(lambda n: floats.load(isa, cached[n], dtype, vector.count))
            for row, n in cells:
                total = isa.fma(loaded(n), number(row), sums[row][n].get())
                sums[row][n].set(isa.in_order(total) if vector == isa.floats else total)

        yield add
        for row, n in cells:
            places[row][n].store(sums[row][n].get())

    def _score(self, keys: Value, row: Value, height: int) -> None:
        """It prefetches the page's values."""
        f, shape, vector, size = self.f, self.shape, self.isa.floats, self.shape.itemsize
        queries = (self.queries + row * self.query_bytes).opaque()
        for first, offsets in self._columns(PAGE, vector, height):
            places = [
                [self.scores + first * 4 + 4 * (r * PAGE + at) for at in offsets] for r in range(height)
            ]
            start = (keys + shape.key_offset(first)).opaque()
            within = [(at // KEY_BLOCK * shape.size * KEY_BLOCK + at % KEY_BLOCK) * size for at in offsets]
            with (
                self._product(places, vector, from_zero=True) as add,
                f.range(shape.size) as d,
            ):
                add(
                    [queries + d * 4 + r * self.query_bytes for r in range(height)],
                    [start + d * (KEY_BLOCK * size) + at for at in within],
                    keys + shape.keys_bytes,
                    (first * shape.size + d * offsets.stop) * size,
                )

    def _cap(self, height: int) -> None:
        isa = self.isa
        with self.f.range(self.scores + 4 * PAGE * height, start=self.scores, step=isa.vector_bytes) as at:
            at.store(self.shape.capped(isa, at.load(isa.floats)))

    def _mask(self, row: Value, scores: Value, position: Value) -> None:
        f, isa, shape = self.f, self.isa, self.shape
        with f.range(PAGE, step=isa.lanes) as place:
            own = self.earliest + row.min(self.rows - 1) // shape.group
            lanes = f.constant(isa.ints, list(range(isa.lanes)))
            age = (own - position - place).to(I32).splat(isa.lanes) - lanes
            is_seen = (age > -1) & (age < shape.window) if shape.window else age > -1
            (scores + place * 4).store(is_seen.select((scores + place * 4).load(isa.floats), -math.inf))

    def _raise_peaks(self, row: Value, height: int) -> None:
        """Of the rows that have a score too far above theirs. All rows share one test, since few have."""
        f, isa = self.f, self.isa

        def excess(offset: Value | int) -> tuple[Softmax, Value, Value]:
            state, scores = self._softmax(self.current, row + offset), self.scores + offset * (4 * PAGE)
            largest = scores.load(F32 * PAGE).fold(Value.max, isa.lanes)
            return state, largest, largest > state.peak.load(isa.floats) + _HEADROOM

        is_any = functools.reduce(operator.or_, (excess(offset)[2] for offset in range(height)))
        with f.when(is_any.as_bits().differs(0)), f.range(height) as offset:
            state, largest, is_above = excess(offset)
            with f.when(is_above.as_bits().differs(0)):
                state.raise_peak(largest.fold(Value.max))

    def _weigh(self, row: Value, height: int) -> None:
        """Scores become weights, four vectors abreast, since each is a long chain of operations."""
        isa, wide = self.isa, F32 * (4 * self.isa.lanes)
        with self.f.range(height) as offset:
            state, scores = self._softmax(self.current, row + offset), self.scores + offset * (4 * PAGE)
            peak, total = state.peak.load(F32).splat(wide.count), state.totals.load(isa.floats)
            for at in range(0, 4 * PAGE, wide.nbytes):
                (scores + at).store(weights := power_of_two(isa, (scores + at).load(wide) - peak))
                for first in range(0, wide.count, isa.lanes):
                    total += weights.pick(range(first, first + isa.lanes))
            state.totals.store(total)

    def _add_values(
        self, values: Value, ahead: Value, row: Value, height: int, begin: Value, end: Value
    ) -> None:
        """It prefetches the next page's keys. Places that no row sees may hold anything, and are not read."""
        f, shape, vector, size = self.f, self.shape, F32 * self.shape.width(self.isa), self.shape.itemsize
        sums, stride = self._softmax(self.current, row).sums.opaque(), record_bytes(shape)

        for first, offsets in self._columns(shape.size, vector, height):
            places = [[sums + first * 4 + (r * stride + 4 * at) for at in offsets] for r in range(height)]
            start = (values + first * size).opaque()
            with self._product(places, vector, from_zero=False) as add, f.range(end, start=begin) as place:
                add(
                    [self.scores + place * 4 + 4 * r * PAGE for r in range(height)],
                    [start + place * (shape.size * size) + at * size for at in offsets],
                    ahead,
                    (first * PAGE + place * offsets.stop) * size,
                )
