"""One loop nest that applies a whole chain of functions to each element, and may reduce the results."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from qbench_kernels.codegen import floats, native
from qbench_kernels.codegen.functions import FUNCTIONS, IN_LIBRARY, call_library, from_lanes, library_address
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import ABSOLUTE, Address, Call, Task, absolute
from qbench_kernels.codegen.vector import F32, I32, Function, Value, Variable
from qbench_kernels.graph import sizes, steps
from qbench_kernels.graph.sizes import Size, Sizes

_IDENTITIES = {"add": 0.0, "max": -math.inf, "min": math.inf}
# A long sum is a sum of partial sums of this many steps, which keeps its rounding error near torch's.
_PARTIAL_STEPS = 128
_COSTLY = {"exp", "expm1", "log", "log1p", "tanh", "erf", "gelu", *IN_LIBRARY}

# ("load", (operand,)), ("bits", (a float32's,)), or a function and the numbers of earlier instructions.
Instruction = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class Loop:
    """Operand 0 gets the last instruction's value, or its reduction over the axes after the first `kept`."""

    shape: Sizes
    kept: int
    strides: tuple[Sizes, ...]  # of each operand, in elements
    program: tuple[Instruction, ...]
    reduction: str = ""
    dtypes: tuple[str, ...] = ()  # of the operands that it reads; float32 where this ends

    def __hash__(self) -> int:
        return hash(self.program)  # it is in the key of a kernel, and its sizes take long to hash

    def dtype(self, operand: int) -> str:
        return self.dtypes[operand - 1] if 0 < operand <= len(self.dtypes) else "float32"

    @functools.cached_property
    def library(self) -> list[str]:
        """The C functions whose addresses follow the operands."""
        return [name for name in IN_LIBRARY if any(name == used for used, _ in self.program)]

    @functools.cached_property
    def _work(self) -> Size:
        return sizes.product(self.shape) * sum(16 if name in _COSTLY else 1 for name, _ in self.program)

    def work(self, batch: int) -> int:
        return sizes.at(self._work, batch)

    def widths(self, isa: Isa) -> tuple[int, ...]:
        """Of its steps along a kept axis. A long chain of dependent operations needs others beside it."""
        is_long = not (self.reduction or self.library) and any(name in _COSTLY for name, _ in self.program)
        return (*[isa.lanes * isa.registers // 8] * is_long, isa.lanes, 1)

    def call(self, isa: Isa, operands: Sequence[Address], batch: int, scale: int = 1) -> Call:
        """Its units are the first axis, if that is kept."""
        operands = [(ABSOLUTE, batch), *operands, *absolute(*map(library_address, self.library))]
        return Call(native.address(_fused_loop, isa, self), operands, scale)

    def task(self, isa: Isa, operands: Sequence[Address], batch: int, threads: int) -> Task:
        axis = sizes.at(self.shape[0], batch) if self.kept else 1
        unit = self.widths(isa)[0] if self.kept == 1 else 1
        return steps.shared_out(self.call(isa, operands, batch), axis, unit, self.work(batch), threads)


def _fused_loop(f: Function, isa: Isa, loop: Loop, *, item: Value) -> None:
    frame = steps.Frame(item)
    count = len(loop.strides)
    operands = frame.operands(count + len(loop.library))
    _Nest(frame, isa, loop, dict(zip(loop.library, operands[count:], strict=True))).fill(
        0, operands[:count], 1
    )


class _Nest:
    def __init__(self, frame: steps.Frame, isa: Isa, loop: Loop, library: dict[str, Value]) -> None:
        self.f, self.frame, self.isa, self.loop, self.library = frame.f, frame, isa, loop, library
        self.vector_axis = self._choose_vector_axis()

    def _choose_vector_axis(self) -> int:
        """The last axis, unless the last kept one has neighbours in memory where that one has few or none."""
        loop, last = self.loop, len(self.loop.shape) - 1

        def suits(axis: int) -> bool:
            size = loop.shape[axis]
            is_long = not isinstance(size, int) or size >= self.isa.lanes
            return is_long and all(strides[axis] in (0, 1) for strides in loop.strides[1:])

        return loop.kept - 1 if loop.kept and suits(loop.kept - 1) and not suits(last) else last

    def fill(self, axis: int, addresses: list[Value], width: int) -> None:
        if axis == self.loop.kept:
            _store(self.frame, addresses[0], self._stride(0), self._reduce(axis, addresses, width))
            return
        size, widths = self.loop.shape[axis], self.loop.widths(self.isa) if axis == self.vector_axis else (1,)
        for index, step in self.frame.sweep(size, widths, self.frame.span(size, is_split=axis == 0)):
            self.fill(axis + 1, self._advance(addresses, axis, index), step)

    def _reduce(self, axis: int, addresses: list[Value], width: int) -> Value:
        if axis == len(self.loop.shape):
            return self._evaluate(addresses, width)
        size, lanes = self.loop.shape[axis], self.isa.lanes
        # Four vectors at a time, so that no addition waits for the one before it.
        widths = (4 * lanes, lanes, 1) if axis == self.vector_axis else (1,)
        part = _PARTIAL_STEPS * widths[0]

        def partial(span: tuple[Value, Value]) -> Value:
            totals = []
            for index, step in self.frame.sweep(size, widths, span):
                totals.append(accumulators[step])
                found = self._reduce(axis + 1, self._advance(addresses, axis, index), step * width)
                totals[-1].set(self._combine(totals[-1].get(), found))
            result = self._identity(width)
            for total in totals:
                result = self._combine(result, total.get().fold(self._combine, width))
            return result

        accumulators = {step: Variable(self._identity(step * width)) for step in widths}
        if isinstance(size, int) and size <= part:
            return partial(self.frame.span(size))
        whole, stop = Variable(self._identity(width)), self.frame.size(size)
        with self.f.range(stop, step=part) as start:
            for step, accumulator in accumulators.items():
                accumulator.set(self._identity(step * width))
            found = partial((start, (start + part).min(stop)))
            whole.set(self._combine(whole.get(), found))
        return whole.get()

    def _evaluate(self, addresses: list[Value], width: int) -> Value:
        values: list[Value] = []
        for name, arguments in self.loop.program:
            if name == "load":
                values.append(self._load(arguments[0], addresses[arguments[0]], width))
            elif name == "bits":
                values.append(self.f.constant(I32 * width, arguments[0]).view(F32))
            elif name in self.library:
                values.append(call_library(self.library[name], *(values[index] for index in arguments)))
            else:
                values.append(FUNCTIONS[name](self.isa, *(values[index] for index in arguments)))
        return values[-1]

    def _advance(self, addresses: list[Value], axis: int, index: Value) -> list[Value]:
        return [
            self.frame.advance(address, index, strides[axis], floats.SIZES[self.loop.dtype(operand)])
            for operand, (address, strides) in enumerate(zip(addresses, self.loop.strides, strict=True))
        ]

    def _load(self, operand: int, address: Value, width: int) -> Value:
        stride, dtype = self._stride(operand), self.loop.dtype(operand)
        if width == 1 or stride == 1:
            return floats.load(self.isa, address, dtype, width)
        if stride == 0:
            return floats.load(self.isa, address, dtype, 1).splat(width)
        lanes = (self.frame.advance(address, lane, stride, floats.SIZES[dtype]) for lane in range(width))
        return from_lanes([floats.load(self.isa, lane, dtype, 1) for lane in lanes])

    def _stride(self, operand: int) -> Size:
        return self.loop.strides[operand][self.vector_axis] if self.loop.shape else 1

    def _identity(self, width: int) -> Value:
        return self.f.constant(F32 * width, _IDENTITIES[self.loop.reduction])

    def _combine(self, a: Value, b: Value) -> Value:
        return FUNCTIONS[self.loop.reduction](self.isa, a, b)


def _store(frame: steps.Frame, address: Value, stride: Size, value: Value) -> None:
    if value.type.count == 1 or stride == 1:
        address.store(value)
        return
    for lane in range(value.type.count):
        frame.advance(address, lane, stride).store(value.pick([lane]))
