"""Work as native code sees it: a table of phases, each of which ends before the next begins.

A phase has tasks that may run at the same time. A task is split into items, each a range of its units, and an
item runs all of the task's calls on that range, in order.

A run passes an array of 64-bit slots: the table's address, a zero, the arena's address, and then the caller's
own. An operand is a slot and a number that is added to it, so one table serves every caller.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from qbench_kernels.codegen import memory, threads
from qbench_kernels.codegen.vector import CACHE_LINE, I64, Value

# An operand in IN_SLOTS is at an offset into the slots themselves, where a scalar's value is.
IN_SLOTS, ABSOLUTE, ARENA, FIRST_FREE_SLOT = range(4)

Address = tuple[int, int]  # slot, offset


def int64_fields(names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names.split()]


def absolute(*numbers: int) -> list[Address]:
    return [(ABSOLUTE, number) for number in numbers]


def in_lines(nbytes: int) -> int:
    """Rounded up to a pair of cache lines, as they are fetched, so that no two threads share one."""
    return nbytes + -nbytes % (2 * CACHE_LINE)


class Call(NamedTuple):
    function: int  # takes the address of an `Item`
    operands: Sequence[Address]
    scale: int = 1  # its own units for each of the task's
    scratch_bytes: int = 0  # for each thread
    owner: object = None  # of what its absolute operands point into


class Task(NamedTuple):
    calls: Sequence[Call]
    units: int
    share: int = 1  # units in an item


Phase = Sequence[Task]


class Header(ctypes.Structure):
    """It says which phases of a body to run. A body starts with their records, and counts places in bytes."""

    _fields_ = int64_fields("body first stop threads scratch_bytes team")


class PhaseRecord(ctypes.Structure):
    _fields_ = int64_fields("items first_task")


class TaskRecord(ctypes.Structure):
    """Its calls follow it."""

    _fields_ = int64_fields("items units share next_task")


class CallRecord(ctypes.Structure):
    """Its operands follow it."""

    _fields_ = int64_fields("function scale nbytes")


class Item(ctypes.Structure):
    _fields_ = int64_fields("slots call start stop scratch")


def scratch_bytes(phases: Sequence[Phase]) -> int:
    """What each thread has to itself, at the start of the arena."""
    return in_lines(
        max((call.scratch_bytes for phase in phases for task in phase for call in task.calls), default=0)
    )


def lay_out(phases: Sequence[tuple[Any, Sequence[tuple[Sequence[Any], Sequence[Call]]]]]) -> list[Any]:
    """A body's words, from each phase's items and tasks, and each task's (items, units, share) and calls.

    It only moves those numbers about, so they may be stand-ins for ones that are known later.
    """
    records, rest, start = list[Any](), list[Any](), 2 * len(phases)
    for items, tasks in phases:
        records += items, 8 * (start + len(rest))
        for split, calls in tasks:
            rest += *split, 0
            end_at = len(rest) - 1
            for call in calls:
                rest += call.function, call.scale, ctypes.sizeof(CallRecord) + 16 * len(call.operands)
                for operand in call.operands:
                    rest += operand
            rest[end_at] = 8 * (start + len(rest))
    return records + rest


class TablePart:
    """Some phases of a body. `owner` keeps alive all that the body points into."""

    def __init__(
        self, body: np.ndarray, phases: range, thread_count: int, scratch_bytes: int, owner: object
    ) -> None:
        self.threads, self.scratch_bytes, self._owners = thread_count, scratch_bytes, (body, owner)
        team = ctypes.addressof(threads.team())
        header = Header(memory.address(body), phases.start, phases.stop, thread_count, scratch_bytes, team)
        self.address, self._headers = ctypes.addressof(header), {thread_count: header}

    def address_for(self, thread_count: int) -> int:
        """Of the same items, for at most this many threads. They give the same bits."""
        if thread_count >= self.threads:
            return self.address
        if thread_count not in self._headers:
            header = Header.from_buffer_copy(self._headers[self.threads])
            header.threads = thread_count
            self._headers.setdefault(thread_count, header)
        return ctypes.addressof(self._headers[thread_count])


class Table(TablePart):
    def __init__(self, phases: Sequence[Phase], thread_count: int) -> None:
        split = [[((-(-t.units // t.share), t.units, t.share), t.calls) for t in phase] for phase in phases]
        body = np.array(lay_out([(sum(task[0][0] for task in tasks), tasks) for tasks in split]), np.int64)
        super().__init__(body, range(len(phases)), thread_count, scratch_bytes(phases), phases)


class Frame:
    """What a kernel knows of its item: its range of units, this thread's scratch, and its operands."""

    def __init__(self, item: Value) -> None:
        self.f, self._item = item.f, item.fields(Item)
        self.start, self.stop, self.scratch = self._item.start, self._item.stop, self._item.scratch

    def operands(self, count: int) -> list[Value]:
        slots, addresses = self._item.slots, []
        for index in range(count):
            operand = self._item.call + (ctypes.sizeof(CallRecord) + 16 * index)
            slot, offset = operand.load(I64), (operand + 8).load(I64)
            addresses.append(slot.equals(IN_SLOTS).select(slots, (slots + slot * 8).load(I64)) + offset)
        return addresses

    def named(self, names: str) -> SimpleNamespace:
        return SimpleNamespace(**dict(zip(names.split(), self.operands(len(names.split())), strict=True)))
