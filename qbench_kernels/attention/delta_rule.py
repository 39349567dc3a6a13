"""The gated delta rule: linear attention whose state is one matrix S for each head.

    S ← decay · S,   S ← S + k (beta · (v - Sᵀk))ᵀ,   y = Sᵀq

No column of S depends on another, so a strip of columns takes a whole prompt while it stays in the
first-level cache. A sequence's state is stored strip by strip, as (heads, strips, key size, columns), from
the start of a cache line.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qbench_kernels.attention import ragged
from qbench_kernels.codegen import native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task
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

    @property
    def columns(self) -> int:
        """Of a strip."""
        return math.gcd(self.value_size, _STRIP_COLUMNS)

    def to_stored(self, state: np.ndarray) -> np.ndarray:
        """A view of a state of `state_shape`, with its elements in the kernel's order."""
        return state.reshape(self.heads, self.key_size, -1, self.columns).swapaxes(1, 2)

    def task(self, isa: Isa, sequences: int, tokens: int, threads: int, operands: Sequence[Address]) -> Task:
        """The operands are the result, the step, this layer's offset in a state, q, k, v, decay and beta."""
        units = sequences * self.heads * self.value_size // self.columns
        items = threads * (_PROMPT_ITEMS if tokens > sequences else 1)
        return Task([Call(native.address(advance, isa, self), operands)], units, -(-units // items))


def advance(f: Function, isa: Isa, shape: DeltaRule, *, item: Value) -> None:
    """Its units are (sequence, head, strip)."""
    frame = Frame(item)
    given = frame.named("y step offset queries keys values decays betas")
    with f.range(frame.stop, start=frame.start) as unit:
        _Strip(isa, shape, given, unit).run()


class _Strip:
    def __init__(self, isa: Isa, shape: DeltaRule, given: Any, unit: Value) -> None:
        self.f, self.isa, self.shape, self.given = unit.f, isa, shape, given
        self.vector, self.row_bytes = F32 * math.gcd(isa.lanes, shape.columns), 4 * shape.columns
        self.offsets = range(0, self.row_bytes, self.vector.nbytes)
        self.nbytes, strips = shape.key_size * self.row_bytes, shape.value_size // shape.columns
        self.sequence = ragged.run_at(given.step, unit // (strips * shape.heads))
        self.head, self.column = unit // strips % shape.heads, unit % strips * self.row_bytes
        self.offset = given.offset + unit % (strips * shape.heads) * self.nbytes

    def run(self) -> None:
        """The first token carries the strip to the new state, where the others then find it."""
        run = self.sequence
        old, new = run.old_states + self.offset, run.new_states + self.offset
        with self.f.when(run.count.equals(1)):  # a whole step passes before the new state is read
            self._step(run.first, old, new, Value.stream)
        with self.f.when(run.count > 1):
            self._step(run.first, old, new, Value.store)
        with self.f.range(run.first + run.count, start=run.first + 1) as token:
            queries, keys, head = self._places(token + _PREFETCH_TOKENS)
            for line in range(0, 4 * self.shape.key_size, CACHE_LINE):
                (queries + line).prefetch()
                (keys + line).prefetch()
            for line in range(0, self.row_bytes, CACHE_LINE):
                (self.given.values + head * (4 * self.shape.value_size) + self.column + line).prefetch()
            self._step(token, new, new, Value.store)

    def _places(self, token: Value) -> tuple[Value, Value, Value]:
        """The token's query and key, and the number of its head among those of all tokens."""
        shape = self.shape
        at = (token * shape.key_heads + self.head // (shape.heads // shape.key_heads)) * (4 * shape.key_size)
        return self.given.queries + at, self.given.keys + at, token * shape.heads + self.head

    def _broadcast(self, address: Value) -> Value:
        return address.load(F32).splat(self.vector.count)

    def _zeros(self) -> list[Variable]:
        return [Variable(self.f.constant(self.vector, 0)) for _ in self.offsets]

    def _step(self, token: Value, old: Value, new: Value, store: Callable[[Value, Value], None]) -> None:
        isa, given, (queries, keys, head) = self.isa, self.given, self._places(token)
        decay, beta = (self._broadcast(each + head * 4) for each in (given.decays, given.betas))
        own, sums = head * (4 * self.shape.value_size) + self.column, self._zeros()
        deltas = [
            ((given.values + own + at).load(self.vector) - recalled * decay) * beta
            for at, recalled in zip(self.offsets, self._recall(keys, old), strict=True)
        ]
        with self.f.range(self.shape.key_size) as row:
            query, key = self._broadcast(queries + row * 4), self._broadcast(keys + row * 4)
            for at, delta, total in zip(self.offsets, deltas, sums, strict=True):
                place = row * self.row_bytes + at
                store(new + place, updated := isa.fma(key, delta, (old + place).load(self.vector) * decay))
                total.set(isa.fma(updated, query, total.get()))
                if old is not new and at % CACHE_LINE == 0:  # fetching the states is what takes the time
                    (old + place + self.nbytes).prefetch(level=2)
        for at, total in zip(self.offsets, sums, strict=True):
            (given.y + own + at).store(total.get())

    def _recall(self, keys: Value, rows: Value) -> list[Value]:
        """Sᵀk."""
        height = math.gcd(self.shape.key_size, max(1, _ACCUMULATORS // len(self.offsets)))
        sums, stride = [self._zeros() for _ in range(height)], self.row_bytes
        with self.f.range(self.shape.key_size, step=height) as first:
            for row, totals in enumerate(sums):
                key = self._broadcast(keys + first * 4 + 4 * row)
                for at, total in zip(self.offsets, totals, strict=True):
                    value = (rows + first * stride + (row * stride + at)).load(self.vector)
                    total.set(self.isa.fma(value, key, total.get()))
        return [functools.reduce(operator.add, map(Variable.get, each)) for each in zip(*sums, strict=True)]
