"""A graph as native code sees it: a table of steps, and the one function that runs them in order.

A call passes an array of 64-bit slots: the table's address, a zero, the arena's address, and then the
caller's tensors and scalars. An operand is a slot and a byte offset from the address in that slot.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qbench_kernels.codegen import native, parallel
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.parallel import int64_fields
from qbench_kernels.codegen.vector import I64, Function, Value, Variable
from qbench_kernels.cpu import loops
from qbench_kernels.cpu.plan import Plan
from qbench_kernels.graph import sizes
from qbench_kernels.graph.sizes import Size

# An operand in IN_SLOTS is at an offset into the slots themselves, where a scalar's value is.
IN_SLOTS, ABSOLUTE, ARENA, FIRST_FREE_SLOT = range(4)
# A thread's least share of a step, in simple operations on one element: less would not pay for waking it.
_WORK_PER_THREAD = 1 << 18

Address = tuple[int, int]  # slot, offset


class _Header(ctypes.Structure):
    _fields_ = int64_fields("steps batch threads parallel_for team work")


class _Step(ctypes.Structure):
    """Its operands follow it."""

    _fields_ = int64_fields("function items share nbytes")


class _Context(ctypes.Structure):
    _fields_ = int64_fields("slots step batch")


class Call(NamedTuple):
    function: int  # takes (context, item, thread)
    operands: Sequence[Address]
    items: int = 1
    share: int = 0  # of the axis that the items split


def shared_out(
    function: int, operands: Sequence[Address], axis: int, unit: int, work: int, threads: int
) -> Call:
    """A call whose items split an axis of this length at multiples of `unit`."""
    wanted = max(1, min(threads, work // _WORK_PER_THREAD))
    share = max(1, -(-axis // (wanted * unit))) * unit
    return Call(function, operands, max(1, -(-axis // share)), share)


def packed_matmul(
    isa: Isa, plan: Plan, weights: int, x_stride: int, y: Address, x: Address, bias: Address, scratch: Address
) -> Call:
    """A call of the quantized kernels. A missing bias is at absolute zero."""
    multiply, nest, panels, stride = (
        (ABSOLUTE, number)
        for number in (native.address(loops.multiply, isa), plan.address, weights, x_stride)
    )
    return Call(native.address(_forward, isa), (multiply, nest, panels, x, stride, y, bias, scratch))


def table(isa: Isa, calls: Sequence[Call], batch: int, threads: int) -> np.ndarray:
    words = [len(calls), batch, threads, parallel.parallel_for(isa), *parallel.launcher(isa)]
    for call in calls:
        words += [call.function, call.items, call.share, ctypes.sizeof(_Step) + 16 * len(call.operands)]
        words += [word for operand in call.operands for word in operand]
    return np.array(words, np.int64)


@functools.cache
def driver(isa: Isa) -> Any:
    """Runs a table, without the GIL, given the slots as bytes."""
    run = ctypes.CFUNCTYPE(None)(native.address(_run_table, isa))
    run.argtypes = None  # type: ignore[assignment]  # bytes pass as a pointer anyway, and faster
    return run


def _run_table(f: Function, isa: Isa, *, slots: Value) -> None:
    header = slots.load(I64).fields(_Header)
    position = Variable(slots.load(I64) + ctypes.sizeof(_Header))
    with f.range(header.steps):
        step = position.get().fields(_Step)
        context = f.record(_Context, slots=slots, step=position.get(), batch=header.batch)
        with f.when(step.items < 2):
            step.function.call(context, 0, 0)
        with f.when(step.items > 1):
            header.parallel_for.call(
                step.function, context, step.items, header.threads, header.team, header.work
            )
        position.set(position.get() + step.nbytes)


def _forward(f: Function, isa: Isa, *, context: Value, item: Value, slot: Value) -> None:
    function, *arguments = Frame(context, item).operands(8)
    function.call(*arguments)


class Frame:
    """What a kernel knows of its step."""

    def __init__(self, context: Value, item: Value) -> None:
        self.f, self._context, self._item = context.f, context.fields(_Context), item

    def operands(self, count: int) -> list[Value]:
        slots, addresses = self._context.slots, []
        for index in range(count):
            operand = self._context.step + (ctypes.sizeof(_Step) + 16 * index)
            slot, offset = operand.load(I64), (operand + 8).load(I64)
            addresses.append(slot.equals(IN_SLOTS).select(slots, (slots + slot * 8).load(I64)) + offset)
        return addresses

    def size(self, size: Size) -> Value:
        return self._item.like(sizes.at(size, self._context.batch))

    def advance(self, address: Value, index: Value | int, stride: Size) -> Value:
        """The address `index` strides of float32 further on."""
        return address if stride == 0 else address + self.size(4 * stride) * index

    def span(self, size: Size, *, is_split: bool = False) -> tuple[Value, Value]:
        """Where this item starts and stops on an axis."""
        if not is_split:
            return self.size(0), self.size(size)
        share = self._context.step.fields(_Step).share
        return self._item * share, (self._item * share + share).min(self.size(size))

    def sweep(
        self, size: Size, widths: Sequence[int], span: tuple[Value, Value]
    ) -> Iterator[tuple[Value, int]]:
        """Loops that cover a span of an axis with the widest steps first. Each yields (index, width) once.

        The span starts at a multiple of the first width, and so does its end unless that is the axis's.
        """
        start, stop = span
        for width in widths:
            if isinstance(size, int):
                if size < width or not width:
                    continue
                size %= width
            end = stop - (stop - start) % width
            with self.f.range(end, start=start, step=width) as index:
                yield index, width
            if sizes.divide(size, width) is not None:
                return
            start = end
