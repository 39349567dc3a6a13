"""The gated delta rule: linear attention whose state is one matrix S for each head.

    S ← decay · S,   S ← S + k (beta · (v - Sᵀk))ᵀ,   y = Sᵀq

The state is (sequences, heads, key size, value size). No column of S depends on another, so a strip of
columns takes a whole prompt while it stays in the first-level cache.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qbench_kernels.attention.cache import State
from qbench_kernels.codegen import native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task, absolute
from qbench_kernels.codegen.vector import CACHE_LINE, F32, Function, Value, Variable

_STRIP_COLUMNS = 32
_ACCUMULATORS = 8  # so that no multiply-add waits for the one before it
_PROMPT_ITEMS = 4  # for each thread
_PREFETCH_TOKENS = 2


@dataclass(frozen=True)
class DeltaRule:
    heads: int
    key_heads: int  # each serves as many neighbouring heads
    key_size: int
    value_size: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_size, self.value_size

    @property
    def work_per_token(self) -> int:
        return 8 * math.prod(self.state_shape)

    def columns(self, isa: Isa) -> int:
        """Of a strip."""
        return math.gcd(self.value_size, _STRIP_COLUMNS, 4 * math.gcd(isa.lanes, self.value_size))

    def task(self, isa: Isa, sequences: int, length: int, threads: int, operands: Sequence[Address]) -> Task:
        """The operands are the result, the state, q, k, v, decay and beta."""
        columns, is_prompt = self.columns(isa), length > 1
        function = native.address(advance, isa, self, is_prompt)
        call = Call(function, [*operands, *absolute(length)], 1, 4 * self.key_size * columns * is_prompt)
        units = sequences * self.heads * self.value_size // columns
        return Task([call], units, -(-units // (threads * (_PROMPT_ITEMS if is_prompt else 1))))


def advance(f: Function, isa: Isa, shape: DeltaRule, is_prompt: bool, *, item: Value) -> None:
    """Its units are (sequence, head, strip)."""
    frame = Frame(item)
    given = frame.named("y state queries keys values decays betas length")
    with f.range(frame.stop, start=frame.start) as unit:
        strip = _Strip(isa, shape, given, unit)
        if is_prompt:
            strip.run_prompt(frame.scratch)
        else:
            strip.run_token()


class _Strip:
    def __init__(self, isa: Isa, shape: DeltaRule, given: Any, unit: Value) -> None:
        self.f, self.isa, self.shape, self.given = unit.f, isa, shape, given
        self.vector, self.row_bytes = F32 * math.gcd(isa.lanes, shape.value_size), 4 * shape.columns(isa)
        self.offsets = range(0, self.row_bytes, self.vector.nbytes)
        self.stride, strips = 4 * shape.value_size, shape.value_size // shape.columns(isa)
        self.sequence, self.head = unit // strips // shape.heads, unit // strips % shape.heads
        self.column = unit % strips * self.row_bytes
        matrix = given.state.fields(State).cache + unit // strips * (shape.key_size * self.stride)
        self.rows = matrix + self.column
        # This strip's share of the next head's matrix, as one run of bytes.
        self.ahead = matrix + shape.key_size * self.stride + self.column * shape.key_size

    def run_token(self) -> None:
        """In place, since fetching the state is what takes the time."""
        self._step(self.sequence, self.rows, self.stride, self.ahead)

    def run_prompt(self, scratch: Value) -> None:
        """On a copy without gaps: the state's own rows would crowd into a few sets of the cache."""
        first = self.sequence * self.given.length
        self._copy(scratch, self.row_bytes, self.rows, self.stride)
        with self.f.range(first + self.given.length, start=first) as token:
            queries, keys, head = self._places(token + _PREFETCH_TOKENS)
            for line in range(0, 4 * self.shape.key_size, CACHE_LINE):
                (queries + line).prefetch()
                (keys + line).prefetch()
            for line in range(0, self.row_bytes, CACHE_LINE):
                (self.given.values + head * self.stride + self.column + line).prefetch()
            self._step(token, scratch, self.row_bytes)
        self._copy(self.rows, self.stride, scratch, self.row_bytes)

    def _copy(self, target: Value, target_stride: int, source: Value, source_stride: int) -> None:
        with self.f.range(self.shape.key_size) as row:
            for at in self.offsets:
                (target + row * target_stride + at).store(
                    (source + row * source_stride + at).load(self.vector)
                )

    def _places(self, token: Value) -> tuple[Value, Value, Value]:
        """The token's query and key, and the number of its head among those of all tokens."""
        shape = self.shape
        at = (token * shape.key_heads + self.head // (shape.heads // shape.key_heads)) * (4 * shape.key_size)
        return self.given.queries + at, self.given.keys + at, token * shape.heads + self.head

    def _broadcast(self, address: Value) -> Value:
        return address.load(F32).splat(self.vector.count)

    def _zeros(self) -> list[Variable]:
        return [Variable(self.f.constant(self.vector, 0)) for _ in self.offsets]

    def _step(self, token: Value, rows: Value, stride: int, ahead: Value | None = None) -> None:
        isa, given, (queries, keys, head) = self.isa, self.given, self._places(token)
        decay, beta = (self._broadcast(each + head * 4) for each in (given.decays, given.betas))
        own, sums = head * self.stride + self.column, self._zeros()
        deltas = [
            ((given.values + own + at).load(self.vector) - recalled * decay) * beta
            for at, recalled in zip(self.offsets, self._recall(keys, rows, stride), strict=True)
        ]
        with self.f.range(self.shape.key_size) as row:
            query, key = self._broadcast(queries + row * 4), self._broadcast(keys + row * 4)
            for at, delta, total in zip(self.offsets, deltas, sums, strict=True):
                place = rows + row * stride + at
                place.store(updated := isa.fma(key, delta, place.load(self.vector) * decay))
                total.set(isa.fma(updated, query, total.get()))
                if ahead is not None and at % CACHE_LINE == 0:
                    (ahead + row * self.row_bytes + at).prefetch(level=2)
        for at, total in zip(self.offsets, sums, strict=True):
            (given.y + own + at).store(total.get())

    def _recall(self, keys: Value, rows: Value, stride: int) -> list[Value]:
        """Sᵀk."""
        height = math.gcd(self.shape.key_size, _ACCUMULATORS // len(self.offsets))
        sums = [self._zeros() for _ in range(height)]
        with self.f.range(self.shape.key_size, step=height) as first:
            for row, totals in enumerate(sums):
                key = self._broadcast(keys + first * 4 + 4 * row)
                for at, total in zip(self.offsets, totals, strict=True):
                    value = (rows + first * stride + (row * stride + at)).load(self.vector)
                    total.set(self.isa.fma(value, key, total.get()))
        return [functools.reduce(operator.add, map(Variable.get, each)) for each in zip(*sums, strict=True)]
