"""What the attention kernels share: a layer's shape, the KV cache's layout, and the scores' last steps.

The layers of one window share an allocation. It has each one's keys and then its values, both of the shape
(sequences, heads, capacity, size). A step's tokens come sequence by sequence, `length` of each, and follow
the `past` positions that are cached.
"""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass

from qbench_kernels.codegen import floats
from qbench_kernels.codegen.functions import FUNCTIONS, LOG2_E, power_of_two
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Frame, int64_fields
from qbench_kernels.codegen.vector import F32, Function, Value

SLACK = 16  # positions that a kernel may read, and then ignores, past the last one in use
LOWEST = -1e38  # where a running maximum starts: finite, so that a masked score less it is no NaN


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
    def row_bytes(self) -> int:
        return self.size * floats.SIZES[self.dtype]

    @property
    def position_bytes(self) -> int:
        """What one position of one sequence takes in this layer."""
        return 2 * self.kv_heads * self.row_bytes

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


class State(ctypes.Structure):
    """What changes from step to step. A recurrent kernel reads only `cache`, the address of its state.

    `mask` is zero, or float32 (sequences, capacity) of 0 and -infinity.
    """

    _fields_ = int64_fields("cache sequences capacity past mask")


class Layer:
    """A kernel's view of its step. Its first operands are those that `AttentionTasks` gives every kernel."""

    def __init__(self, item: Value, shape: Attention, names: str) -> None:
        self.frame, self.shape = Frame(item), shape
        self.given = self.frame.named(f"state length skipped before {names}")
        self.state = self.given.state.fields(State)
        self.past = self.state.past + self.given.skipped

    def keys_and_values(self, sequence: Value, head: Value) -> tuple[Value, Value]:
        state, shape = self.state, self.shape
        layer = state.cache + self.given.before * state.sequences * state.capacity
        keys = layer + (sequence * shape.kv_heads + head) * state.capacity * shape.row_bytes
        return keys, keys + state.sequences * state.capacity * (shape.kv_heads * shape.row_bytes)

    def mask(self, sequence: Value) -> Value:
        """Or zero."""
        return self.state.mask.differs(0).select(self.state.mask + sequence * self.state.capacity * 4, 0)


def append(f: Function, isa: Isa, shape: Attention, *, item: Value) -> None:
    """Write the step's keys and values into the cache. Its units are tokens."""
    layer, width = Layer(item, shape, "keys values"), shape.width(isa)
    given = layer.given
    with f.range(layer.frame.stop, start=layer.frame.start) as token, f.range(shape.kv_heads) as head:
        targets = layer.keys_and_values(token // given.length, head)
        row = (layer.past + token % given.length) * shape.row_bytes
        with f.range(shape.size, step=width) as column:
            for source, target in zip((given.keys, given.values), targets, strict=True):
                value = (source + ((token * shape.kv_heads + head) * shape.size + column) * 4).load(
                    F32 * width
                )
                floats.store(isa, target + row + column * floats.SIZES[shape.dtype], shape.dtype, value)


def inverse_total(isa: Isa, total: Value, peak: Value, sinks: Value, head: Value) -> Value:
    """One over the sum of a row's weights and its head's sink. A row that sees nothing gives zeros."""
    f, spare = total.f, total.f.stack(4)
    spare.store(f.constant(F32, -math.inf))
    sink = sinks.differs(0).select(sinks + head * 4, spare).load(F32) * LOG2_E
    top = sink.max(peak)
    shrink = power_of_two(isa, peak - top)
    whole = total * shrink + power_of_two(isa, sink - top)
    return whole.equals(0).select(whole, shrink / whole)
