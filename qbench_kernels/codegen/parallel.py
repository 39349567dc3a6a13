"""The native side of `threads`: a parallel loop whose items go to whichever thread is free."""

from __future__ import annotations

import ctypes

from qbench_kernels.codegen import native, threads
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import I32, I64, Function, Value, Variable

_PARALLEL_ELEMENTS = 1 << 15  # below this, waking other threads costs more than they save


def int64_fields(names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class _Job(ctypes.Structure):
    _fields_ = int64_fields("task context items next_item next_slot")


def parallel_for(isa: Isa) -> int:
    """The address of parallel_for(task, context, items, threads), which calls task(context, item, slot).

    No two threads have the same slot, and slots are below `threads`.
    """
    return native.address(_launch, isa)


def run(isa: Isa, task: int, context: int, items: int, count: int) -> None:
    """`parallel_for` from Python, on `count` threads."""
    native.function(_launch, isa)(task, context, items, count, *launcher(isa))


def run_task(emit: native.Emitter, isa: Isa, job: ctypes.Structure, items: int, elements: int) -> None:
    """Call a generated task for each item of a job that goes through this many elements in all."""
    count = threads.get_num_threads() if elements >= _PARALLEL_ELEMENTS else 1
    run(isa, native.address(emit, isa), ctypes.addressof(job), items, count)


def launcher(isa: Isa) -> tuple[int, int]:
    """The two further arguments that `parallel_for` takes, which differ from process to process."""
    return ctypes.addressof(threads.team()), native.address(_work, isa)


def _work(f: Function, isa: Isa, *, address: Value) -> None:
    job, next_item = address.fields(_Job), address + _Job.next_item.offset
    slot = (address + _Job.next_slot.offset).fetch_and_increment()
    item = Variable(next_item.fetch_and_increment())
    with f.repeat_while(lambda: item.get() < job.items):
        job.task.call(job.context, item.get(), slot)
        item.set(next_item.fetch_and_increment())


def _launch(
    f: Function,
    isa: Isa,
    *,
    task: Value,
    context: Value,
    items: Value,
    count: Value,
    team_at: Value,
    work: Value,
) -> None:
    job = f.record(_Job, task=task, context=context, items=items, next_item=0, next_slot=0)
    team, handles = team_at.fields(threads.Team), f.stack(8 * threads.MAX_THREADS)
    # OpenMP always gets the full count: a smaller team would end threads that the next one starts again.
    with_openmp = (count > 1) & (items > 1) & team.openmp.differs(0)
    with f.when(with_openmp):
        team.openmp.call(work, job, count, 0)
    with f.when(with_openmp ^ 1):
        started = Variable(items.like(0))
        with f.when(team.create.differs(0)), f.range(count.min(items) - 1):
            failure = team.create.call(handles + 8 * started.get(), 0, work, job).to(I32)
            started.set(started.get() + failure.equals(0).to(I64, signed=False))
        work.call(job)
        with f.range(started.get()) as index:
            team.join.call((handles + 8 * index).load(I64), 0)
