"""The native side of `threads`: a parallel loop whose items go to whichever thread is free."""

from __future__ import annotations

import ctypes

from qbench_kernels import threads
from qbench_kernels.cpu import native
from qbench_kernels.cpu.isa.base import Isa
from qbench_kernels.cpu.native import takes
from qbench_kernels.cpu.vector import I32, I64, Function, Variable


def int64_fields(names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class _Job(ctypes.Structure):
    _fields_ = int64_fields("task context items next_item next_slot")


def parallel_for(isa: Isa) -> int:
    """The address of parallel_for(task, context, items, threads), which calls task(context, item, slot).

    No two threads have the same slot, and slots are below `threads`.
    """
    return native.address(_launch, isa)


def launcher(isa: Isa) -> tuple[int, int]:
    """The two further arguments that `parallel_for` takes, which differ from process to process."""
    return ctypes.addressof(threads.team()), native.address(_work, isa)


@takes(1)
def _work(f: Function, isa: Isa) -> None:
    (address,) = f.arguments
    job, next_item = address.fields(_Job), address + _Job.next_item.offset
    slot = (address + _Job.next_slot.offset).fetch_and_increment()
    item = Variable(next_item.fetch_and_increment())
    with f.repeat_while(lambda: item.get() < job.items):
        job.task.call(job.context, item.get(), slot)
        item.set(next_item.fetch_and_increment())


@takes(6)
def _launch(f: Function, isa: Isa) -> None:
    task, context, items, count, team_at, work = f.arguments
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
