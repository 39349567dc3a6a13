"""The layout of the KV cache, and the kernel that appends to it.

A page holds `PAGE` positions of one sequence, for all layers of one size of window. For each layer and head
it has the keys and then the values. Values are (position, size). Keys lie across lanes, as (block, size,
position in the block), so that a score is a chain of multiply-adds that no lane shares with another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from qbench_kernels.attention import ragged
from qbench_kernels.codegen import floats, native
from qbench_kernels.codegen.functions import FUNCTIONS, LOG2_E
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame
from qbench_kernels.codegen.vector import F32, I64, Function, Type, Value, Variable

PAGE = 64
KEY_BLOCK = 16  # positions; no vector has more lanes
_FLOAT16_OVERFLOW = 65520.0  # the least that rounds to infinity


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    size: int
    scale: float
    dtype: str = "float16"  # of the cache
    window: int = 0  # how many positions a token sees, itself included; 0 for all
    softcap: float = 0.0

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def itemsize(self) -> int:
        return floats.SIZES[self.dtype]

    @property
    def keys_bytes(self) -> int:
        """Of one head in one page, and as much for its values."""
        return PAGE * self.size * self.itemsize

    @property
    def page_bytes(self) -> int:
        """This layer's part of a page."""
        return 2 * self.kv_heads * self.keys_bytes

    @property
    def query_factor(self) -> float:
        """Scores are kept times LOG2_E, so that softmax takes powers of two."""
        return self.scale / self.softcap if self.softcap else self.scale * LOG2_E

    def width(self, isa: Isa) -> int:
        """Of the vectors that a head is made of."""
        return math.gcd(isa.lanes, self.size)

    def capped(self, isa: Isa, products: Value) -> Value:
        return FUNCTIONS["tanh"](isa, products) * (self.softcap * LOG2_E) if self.softcap else products

    def first_seen(self, position: Value) -> Value:
        return (position + 1 - self.window).max(0) if self.window else position.like(0)

    def key_offset(self, position: Value) -> Value:
        """In bytes, of the first element of the key at this place in a page."""
        return (position // KEY_BLOCK * (self.size * KEY_BLOCK) + position % KEY_BLOCK) * self.itemsize


def keys_of(
    shape: Attention, given: SimpleNamespace, run: SimpleNamespace, page: Value, head: Value
) -> Value:
    """`given` has the number of the layer's page `table`, and the layer's `offset` in each page."""
    table = (run.page_tables + 8 * given.table).load(I64)
    return (table + 8 * page).load(I64) + given.offset + head * (2 * shape.keys_bytes)


def append_call(isa: Isa, shape: Attention, operands: Sequence[Address]) -> Call:
    """The operands are the step, the table, the offset, the keys and the values. The units are tokens."""
    return Call(native.address(append, isa, shape), operands)


def append(f: Function, isa: Isa, shape: Attention, *, item: Value) -> None:
    frame, vector, size = Frame(item), F32 * shape.width(isa), shape.itemsize
    given, narrowed = frame.named("step table offset keys values"), f.stack(4 * isa.lanes)
    largest = Variable(f.constant(vector, 0))
    with f.range(frame.stop, start=frame.start) as token:
        run = ragged.run_of(given.step, token)
        position = run.past + token - run.first
        with f.range(shape.kv_heads) as head:
            keys = keys_of(shape, given, run, position // PAGE, head)
            key_at = keys + shape.key_offset(position % PAGE)
            value_at = keys + shape.keys_bytes + position % PAGE * (shape.size * size)
            with f.range(shape.size, step=vector.count) as column:
                at = ((token * shape.kv_heads + head) * shape.size + column) * 4
                key, value = (given.keys + at).load(vector), (given.values + at).load(vector)
                for each in (key, value):
                    largest.set(FUNCTIONS["abs"](isa, each).max(largest.get()))
                floats.store(isa, value_at + column * size, shape.dtype, value)
                floats.store(isa, narrowed, shape.dtype, key)
                first = key_at + column * (KEY_BLOCK * size)
                for lane in range(vector.count):
                    (first + lane * KEY_BLOCK * size).store((narrowed + lane * size).load(Type(8 * size)))
    if shape.dtype == "float16":
        with f.when((largest.get().fold(Value.max) < _FLOAT16_OVERFLOW).equals(0)):
            ragged.note_overflow(given.step)
