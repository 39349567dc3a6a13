"""A short causal convolution of each channel by itself, which goes on from the inputs that it saw last.

Weights are (channels, taps). The state is (sequences, channels, taps): the last inputs, oldest first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from qbench_kernels.attention.cache import State
from qbench_kernels.codegen import native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task, absolute
from qbench_kernels.codegen.vector import F32, I32, Function, Value, Variable

_TILE = 8  # tokens that are read side by side. Their rows may all fall into one set of the cache


@dataclass(frozen=True)
class Convolution:
    channels: int
    taps: int  # two or more

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.channels, self.taps

    @property
    def work_per_token(self) -> int:
        return 4 * self.channels * self.taps

    def width(self, isa: Isa) -> int:
        return math.gcd(isa.lanes, self.channels)

    def task(self, isa: Isa, sequences: int, length: int, threads: int, operands: Sequence[Address]) -> Task:
        """The operands are the result, the state, the input and the weights."""
        units = sequences * self.channels // self.width(isa)
        call = Call(native.address(convolve, isa, self), [*operands, *absolute(length)])
        return Task([call], units, -(-units // threads))


def convolve(f: Function, isa: Isa, shape: Convolution, *, item: Value) -> None:
    """Its units are (sequence, vector of channels)."""
    frame, width, taps = Frame(item), shape.width(isa), shape.taps
    given, vectors = frame.named("y state x weights length"), shape.channels // width
    states = given.state.fields(State).cache
    with f.range(given.length, step=_TILE) as first, f.range(frame.stop, start=frame.start) as unit:
        state, column = states + unit * (4 * width * taps), unit % vectors * (4 * width)
        weights = _load_taps(given.weights + column * taps, width, taps)
        window = list(map(Variable, _load_taps(state, width, taps)))
        with f.range((first + _TILE).min(given.length), start=first) as token:
            at = (unit // vectors * given.length + token) * (4 * shape.channels) + column
            inputs = [*(each.get() for each in window[1:]), (given.x + at).load(F32 * width)]
            total = inputs[0] * weights[0]
            for value, weight in zip(inputs[1:], weights[1:], strict=True):
                total = isa.fma(value, weight, total)
            (given.y + at).store(total)
            for each, value in zip(window, inputs, strict=True):
                each.set(value)
        _store_taps(state, [each.get() for each in window])


def _load_taps(address: Value, width: int, taps: int) -> list[Value]:
    """A vector of channels for each tap."""
    whole = address.load(F32 * (width * taps))
    return [whole.pick(range(tap, width * taps, taps)) for tap in range(taps)]


def _store_taps(address: Value, vectors: Sequence[Value]) -> None:
    taps, width = len(vectors), vectors[0].type.count
    lanes = range(width * taps)
    spread = [each.pick([n // taps for n in lanes]) if width > 1 else each.splat(taps) for each in vectors]
    whole, tap_of = spread[0], address.f.constant(I32 * len(lanes), [n % taps for n in lanes])
    for tap in range(1, taps):
        whole = tap_of.equals(tap).select(spread[tap], whole)
    address.store(whole)
