"""Running a table in one parallel region, whose items go to whichever thread is free.

A phase ends when its items are done, not when every thread has arrived. A thread claims an item only once it
can start it, so one that the system has paused between items holds nobody up. Whoever finishes a phase runs
the phases of a single item that follow, and then opens the next one.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

from qbench_kernels.codegen import native, tables, threads, timeline, windows_threads
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Call, Table, Task
from qbench_kernels.codegen.vector import CACHE_LINE, I32, I64, Function, Value, Variable

_PARALLEL_ELEMENTS = 1 << 15  # below this, waking other threads costs more than they save
# A wait of more than some 100 µs is likely for a thread that has lost its core. Sleeping lets it have ours.
_SPINS, _SLEEP_MICROSECONDS = 1 << 12, 20

# A region's state. The ticket is the open phase's number, above the next item's in the low 32 bits.
_SLOTS_AT, _NEXT_THREAD_AT, _TRACKS_AT = 0, 8, 16
_TICKET_AT, _DONE_AT, _STATE_BYTES = (2 * CACHE_LINE * n for n in (1, 2, 3))


@functools.cache
def driver(isa: Isa) -> Any:
    """Runs a table, without the GIL, given the slots as bytes."""
    run = ctypes.CFUNCTYPE(None)(native.address(run_table, isa))
    run.argtypes = None  # type: ignore[assignment]  # bytes pass as a pointer anyway, and faster
    return run


def timed_driver(isa: Isa) -> Callable[[bytes, int], int]:
    """As `driver`, given a `Timeline`'s address too. It is other code, so that `driver` reads no clock."""
    return native.function(run_timed_table, isa)


def run_kernel(kernel: int, isa: Isa, operands: Any, units: int, share: int, elements: int) -> None:
    """One kernel whose operands are numbers, on a job that goes through this many elements in all."""
    task = Task([Call(kernel, tables.absolute(*operands))], units, share)
    table = Table([[task]], threads.get_num_threads() if elements >= _PARALLEL_ELEMENTS else 1)
    driver(isa)(struct.pack("Q16x", table.address))


class _Reader:
    """The table that some slots name. With `tracks`, it notes there when each call ran."""

    def __init__(self, isa: Isa, slots: Value, thread: Value | int, tracks: Value | None) -> None:
        self._isa, self._thread, self._tracks = isa, thread, tracks
        self.f, self._slots, self.header = slots.f, slots, slots.load(I64).fields(tables.Header)
        self._table = self.header.body
        self._scratch = (slots + 8 * tables.ARENA).load(I64) + self.header.scratch_bytes * thread

    def items(self, phase: Value) -> Value:
        return self._phase(phase).items

    def run_item(self, phase: Value, number: Value) -> None:
        f, task_at, item = self.f, Variable(self._table + self._phase(phase).first_task), Variable(number)
        with f.repeat_while(lambda: task_at.get().fields(tables.TaskRecord).items < item.get() + 1):
            skipped = task_at.get().fields(tables.TaskRecord)
            item.set(item.get() - skipped.items)
            task_at.set(self._table + skipped.next_task)
        task = task_at.get().fields(tables.TaskRecord)
        start, call_at = item.get() * task.share, Variable(task_at.get() + ctypes.sizeof(tables.TaskRecord))
        stop = (start + task.share).min(task.units)
        with f.repeat_while(lambda: call_at.get() < self._table + task.next_task):
            call = call_at.get().fields(tables.CallRecord)
            span = {"start": start * call.scale, "stop": stop * call.scale}
            given = f.record(
                tables.Item, slots=self._slots, call=call_at.get(), scratch=self._scratch, **span
            )
            with self.noted(call_at.get()):
                call.function.call(given)
            call_at.set(call_at.get() + call.nbytes)

    @contextlib.contextmanager
    def noted(self, call: Value | int) -> Iterator[None]:
        if self._tracks is None:
            yield
            return
        start = timeline.ticks(self.f, self._isa)
        yield
        timeline.note(self._tracks, self._thread, call, start, timeline.ticks(self.f, self._isa))

    def run_alone(self, first: Value) -> Value:
        """Run the phases from `first` on that nobody could help with, and give the number of the next."""
        phase, header = Variable(first), self.header

        def is_serial() -> Value:
            items = self.items(phase.get().min(header.stop - 1))
            return (phase.get() < header.stop) & ((items < 2) | (header.threads < 2))

        with self.f.repeat_while(is_serial):
            with self.f.range(self.items(phase.get())) as item:
                self.run_item(phase.get(), item)
            phase.set(phase.get() + 1)
        return phase.get()

    def _phase(self, phase: Value) -> Any:
        at = self._table + phase * ctypes.sizeof(tables.PhaseRecord)
        return at.fields(tables.PhaseRecord)


def run_table(f: Function, isa: Isa, *, slots: Value) -> None:
    _run(f, isa, slots, None)


def run_timed_table(f: Function, isa: Isa, *, slots: Value, tracks: Value) -> None:
    """The whole run is an event too, with zero for its call."""
    _run(f, isa, slots, tracks)


def _run(f: Function, isa: Isa, slots: Value, tracks: Value | None) -> None:
    table = _Reader(isa, slots, 0, tracks)
    with f.when(table.header.stop > table.header.first), table.noted(0):
        first = table.run_alone(table.header.first)
        with f.when(first < table.header.stop):
            state = f.stack(_STATE_BYTES)
            start: dict[int, Any] = {
                _SLOTS_AT: slots,
                _NEXT_THREAD_AT: 0,
                _TICKET_AT: first << 32,
                _DONE_AT: 0,
                **({} if tracks is None else {_TRACKS_AT: tracks}),
            }
            for at, value in start.items():
                (state + at).store(state.like(value))
            launch = windows_threads.launch if threads.ON_WINDOWS else _launch
            launch(
                lambda worker, state: _work(worker, isa, state, is_timed=tracks is not None),
                state,
                table.header,
                f.stack(8 * threads.MAX_THREADS),
            )


def _launch(emit: Callable[[Function, Value], None], state: Value, header: Any, handles: Value) -> None:
    f, work, team = state.f, state.f.inner(emit, "state"), header.team.fields(threads.Team)
    # However few the items, OpenMP gets the table's count: a smaller team would end threads.
    with f.when(team.openmp.differs(0)):
        team.openmp.call(work, state, header.threads, 0)
    with f.when(team.openmp.equals(0)):
        started = Variable(state.like(0))
        with f.when(team.create.differs(0)), f.range(header.threads - 1):
            failure = team.create.call(handles + 8 * started.get(), 0, work, state).to(I32)
            started.set(started.get() + failure.equals(0).to(I64, signed=False))
        work.call(state)
        with f.range(started.get()) as index:
            team.join.call((handles + 8 * index).load(I64), 0)


def _work(f: Function, isa: Isa, state: Value, *, is_timed: bool) -> None:
    tracks = (state + _TRACKS_AT).load(I64) if is_timed else None
    table = _Reader(isa, (state + _SLOTS_AT).load(I64), (state + _NEXT_THREAD_AT).fetch_and_add(1), tracks)
    tickets, done = state + _TICKET_AT, state + _DONE_AT
    ticket, finished = Variable(tickets.fetch_and_add(1)), Variable(state.like(0))
    with f.repeat_while(lambda: ticket.get() >> 32 < table.header.stop):
        phase, item = ticket.get() >> 32, ticket.get() & 0xFFFFFFFF
        items = table.items(phase)
        with f.when(item < items):
            table.run_item(phase, item)
            finished.set(finished.get() + 1)
        closes = Variable(state.like(0))
        with f.when(item + 2 > items):  # none is left to claim
            with f.when(finished.get() > 0):
                closes.set(
                    (done.fetch_and_add(finished.get()) + finished.get()).equals(items).to(I64, signed=False)
                )
                finished.set(state.like(0))
            with f.when(closes.get().equals(0)):
                _wait(f, isa, tickets, phase, table.header.team.fields(type(threads.team())).sleep)
        with f.when(closes.get().equals(0)):
            ticket.set(tickets.fetch_and_add(1))
        with f.when(closes.get().differs(0)):
            done.store_release(state.like(0))
            ticket.set(table.run_alone(phase + 1) << 32)
            tickets.store_release(ticket.get() + 1)


def _wait(f: Function, isa: Isa, tickets: Value, phase: Value, sleep: Value) -> None:
    spins = Variable(phase.like(0))
    with f.repeat_while(lambda: (tickets.load_acquire() >> 32).equals(phase)):
        isa.pause(f)
        spins.set(spins.get() + 1)
        with f.when((spins.get() > _SPINS) & sleep.differs(0)):
            sleep.call(_SLEEP_MICROSECONDS)
