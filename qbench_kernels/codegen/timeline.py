"""When each call of a table ran, and on which thread, by the CPU's own counter of time."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir

from qbench_kernels import host
from qbench_kernels.codegen import memory, native, tables
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import I64, Function, Value

_TRACK_BYTES = tables.in_lines(1)


class _Event(ctypes.Structure):
    """`call` is the address of a call's record."""

    _fields_ = tables.int64_fields("call start stop")


class _Track(ctypes.Structure):
    """One thread's events. `count` goes on past `capacity`, but those events are lost."""

    _fields_ = tables.int64_fields("events count capacity")


def ticks(f: Function, isa: Isa) -> Value:
    """A counter that rises at a fixed rate, is the same on all cores, and needs no privilege."""
    architecture = isa.architecture or host.architecture()
    if architecture == "x86_64":
        return f.intrinsic("llvm.readcyclecounter", I64)
    if architecture != "aarch64":
        raise ValueError(f"qbench knows no counter of time on {architecture}")
    # The system's timer, since programs may not read the cycle counter.
    register = f.module.add_metadata([ir.MetaDataString(f.module, "cntvct_el0")])
    read = f.declare("llvm.read_volatile_register.i64", I64.llvm, [register])
    return Value(f, f.builder.call(read, [register]), I64)


def note(tracks: Value, thread: Value | int, call: Value | int, start: Value, stop: Value) -> None:
    track = (track_at := tracks + _TRACK_BYTES * thread).fields(_Track)
    with tracks.f.when(track.count < track.capacity):
        event = track.events + track.count * ctypes.sizeof(_Event)
        event.store_fields(_Event, call=call, start=start, stop=stop)
    track_at.store_fields(_Track, count=track.count + 1)


def _read_ticks(f: Function, isa: Isa, *, result: Value) -> None:
    result.store(ticks(f, isa))


def now(isa: Isa) -> int:
    result = ctypes.c_int64()
    native.function(_read_ticks, isa)(ctypes.byref(result))
    return result.value


class Timeline:
    """A track for each thread, to which only that thread writes."""

    def __init__(self, threads: int, capacity: int) -> None:
        self._events = np.zeros((threads, capacity), np.dtype(_Event))
        self._memory = memory.zeros(threads * _TRACK_BYTES)
        self._tracks: list[Any] = [
            _Track.from_buffer(self._memory.data, n * _TRACK_BYTES) for n in range(threads)
        ]
        for track, events in zip(self._tracks, self._events, strict=True):
            track.events, track.capacity = events.ctypes.data, capacity

    def address(self, thread: int) -> int:
        """For a table whose threads write to the tracks from this one on."""
        return ctypes.addressof(self._tracks[thread])

    @property
    def count(self) -> int:
        return sum(track.count for track in self._tracks)

    def clear(self) -> None:
        for track in self._tracks:
            track.count = 0

    def events(self) -> list[np.ndarray] | None:
        """Each thread's, with the fields `call`, `start` and `stop`. None if some were lost."""
        if any(track.count > track.capacity for track in self._tracks):
            return None
        return [events[: track.count] for track, events in zip(self._tracks, self._events, strict=True)]
