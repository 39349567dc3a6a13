"""A short causal convolution of each channel by itself, which goes on from the inputs that it saw last.

Weights are (channels, taps). A sequence's state is (channels, taps): the last inputs, oldest first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbench_kernels.attention import ragged
from qbench_kernels.codegen import floats, native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task
from qbench_kernels.codegen.vector import F32, I32, Function, Value, Variable

_TILE = 8  # tokens that are read side by side. Their rows may all fall into one set of the cache
_UNEVEN_ITEMS = 4  # for each thread, where the sequences may differ in length


@dataclass(frozen=True)
class Convolution:
    channels: int
    taps: int  # two or more
    dtype: str = "float32"  # of the weights

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.channels, self.taps

    @property
    def work_per_token(self) -> int:
        return 4 * self.channels * self.taps

    def width(self, isa: Isa) -> int:
        return math.gcd(isa.lanes, self.channels)

    def to_stored(self, state: np.ndarray) -> np.ndarray:
        """A view of a state of `state_shape`, with its elements in the kernel's order."""
        return state

    def task(self, isa: Isa, sequences: int, tokens: int, threads: int, operands: Sequence[Address]) -> Task:
        """The operands are the result, the step, the offset of this layer's state, x and the weights."""
        units = sequences * self.channels // self.width(isa)
        items = threads * (1 if sequences in (1, tokens) else _UNEVEN_ITEMS)
        return Task([Call(native.address(convolve, isa, self), operands)], units, -(-units // items))


def convolve(f: Function, isa: Isa, shape: Convolution, *, item: Value) -> None:
    """Its units are (sequence, vector of channels)."""
    frame, width, taps = Frame(item), shape.width(isa), shape.taps
    given, vectors = frame.named("y step offset x weights"), shape.channels // width
    weights_bytes = width * taps * floats.SIZES[shape.dtype]
    with f.range((frame.stop - 1) // vectors + 1, start=frame.start // vectors) as sequence:
        run = ragged.run_at(given.step, sequence)
        start, stop = (
            (frame.start - sequence * vectors).max(0),
            (frame.stop - sequence * vectors).min(vectors),
        )
        end = run.first + run.count
        with f.range(end, start=run.first, step=_TILE) as first, f.range(stop, start=start) as unit:
            column = unit * (4 * width)
            state = given.offset + column * taps
            source = first.equals(run.first).select(run.old_states, run.new_states)
            weights = _by_tap(
                floats.load(isa, given.weights + unit * weights_bytes, shape.dtype, width * taps), taps
            )
            window = list(map(Variable, _by_tap((source + state).load(F32 * (width * taps)), taps)))
            with f.range((first + _TILE).min(end), start=first) as token:
                at = token * (4 * shape.channels) + column
                inputs = [*(each.get() for each in window[1:]), (given.x + at).load(F32 * width)]
                total = inputs[0] * weights[0]
                for value, weight in zip(inputs[1:], weights[1:], strict=True):
                    total = isa.fma(value, weight, total)
                (given.y + at).store(total)
                for each, value in zip(window, inputs, strict=True):
                    each.set(value)
            _store_taps(run.new_states + state, [each.get() for each in window])


def _by_tap(whole: Value, taps: int) -> list[Value]:
    """A vector of channels for each tap."""
    return [whole.pick(range(tap, whole.type.count, taps)) for tap in range(taps)]


def _store_taps(address: Value, vectors: Sequence[Value]) -> None:
    taps, width = len(vectors), vectors[0].type.count
    lanes = range(width * taps)
    spread = [each.pick([n // taps for n in lanes]) if width > 1 else each.splat(taps) for each in vectors]
    whole, tap_of = spread[0], address.f.constant(I32 * len(lanes), [n % taps for n in lanes])
    for tap in range(1, taps):
        whole = tap_of.equals(tap).select(spread[tap], whole)
    address.store(whole)
