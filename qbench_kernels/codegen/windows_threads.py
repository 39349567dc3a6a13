"""Starting a parallel region on Windows, which has neither `GOMP_parallel` nor POSIX threads."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from qbench_kernels.codegen.vector import I64, Function, Value, Variable

_RUNTIME = "libiomp5md.dll"
_INFINITE = 0xFFFFFFFF
_IN_OPENMP = {
    "openmp": "__kmpc_fork_call",
    "caller": "__kmpc_global_thread_num",
    "set_count": "__kmpc_push_num_threads",
}
_IN_KERNEL32 = {
    "create": "CreateThread",
    "join": "WaitForSingleObject",
    "close": "CloseHandle",
    "sleep": "SwitchToThread",  # the shortest `Sleep` lasts a tick of up to 16 ms
}


class _Location(ctypes.Structure):
    """OpenMP's `ident_t`: where in the source a region is."""

    _fields_ = (("flags", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


_LOCATION = _Location((0, 2, 0, 0), b";qbench;run_table;0;0;;")  # 2 is KMP_IDENT_KMPC


class Team(ctypes.Structure):
    """It prefers `openmp`, which shares torch's threads, to starting and joining threads in each call."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in (*_IN_OPENMP, *_IN_KERNEL32, "location"))


def find_team(folders: Sequence[Path]) -> Team:
    """With the OpenMP runtime that is loaded already, since a second one aborts, or else one in `folders`."""
    kernel32, found = ctypes.CDLL("kernel32"), Team(location=ctypes.addressof(_LOCATION))
    _fill(found, kernel32, _IN_KERNEL32)
    kernel32.GetModuleHandleW.restype = ctypes.c_void_p
    for runtime in [_RUNTIME] if kernel32.GetModuleHandleW(_RUNTIME) else [f / _RUNTIME for f in folders]:
        with contextlib.suppress(OSError):
            _fill(found, ctypes.CDLL(str(runtime)), _IN_OPENMP)
            break
    return found


def _fill(team: Team, library: Any, functions: dict[str, str]) -> None:
    for field, name in functions.items():
        setattr(team, field, ctypes.cast(library[name], ctypes.c_void_p).value)


def launch(
    work: Callable[[Function, Value], None], state: Value, header: SimpleNamespace, handles: Value
) -> None:
    """Run the code that `work(f, state)` writes on the table's number of threads, of which this is one.

    `handles` has room for one of each.
    """
    f, team = state.f, header.team.fields(Team)
    with f.when(team.openmp.differs(0)):
        microtask = f.inner(lambda worker, *given: work(worker, given[2]), "global_id", "team_id", "state")
        team.set_count.call(team.location, team.caller.call(team.location), header.threads)
        team.openmp.call(team.location, 1, microtask, state)
    with f.when(team.openmp.equals(0)):
        started, routine = Variable(state.like(0)), f.inner(work, "state")
        with f.range(header.threads - 1):
            handle = team.create.call(0, 0, routine, state, 0, 0)
            (handles + 8 * started.get()).store(handle)
            started.set(started.get() + handle.differs(0).to(I64, signed=False))
        routine.call(state)
        with f.range(started.get()) as index:
            team.join.call(handle := (handles + 8 * index).load(I64), _INFINITE)
            team.close.call(handle)
