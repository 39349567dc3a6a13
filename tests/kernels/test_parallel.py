"""The parallel region, with Python functions for kernels, so that a test can watch and stall them."""

import ctypes
import struct
import threading

import numpy as np
import pytest

from qbench_kernels.codegen import isa, memory, native, parallel, tables, timeline
from qbench_kernels.codegen.tables import Call, Item, Task

KERNEL = ctypes.CFUNCTYPE(None, ctypes.POINTER(Item))


def call(function, **options):
    kernel = KERNEL(lambda item: function(item.contents))
    return Call(ctypes.cast(kernel, ctypes.c_void_p).value, [], owner=kernel, **options)


def run(phases, threads):
    table = tables.Table(phases, threads)
    arena = memory.zeros(threads * table.scratch_bytes + 1)
    parallel.driver(isa.current())(struct.pack("Q8xQ", table.address, arena.ctypes.data))


@pytest.mark.parametrize("threads", [1, 2, 3, 64])
def test_each_unit_runs_once_and_phases_do_not_overlap(threads):
    sizes = [[1], [70, 1, 9], [], [1], [1], [0, 2], [200], [1]]
    seen = []

    def task(phase, number, units):
        note = call(lambda item: seen.extend((phase, number, unit) for unit in range(item.start, item.stop)))
        return Task([note], units, 1 + number)

    run([[task(p, n, units) for n, units in enumerate(phase)] for p, phase in enumerate(sizes)], threads)
    assert sorted(seen) == [
        (p, n, unit)
        for p, phase in enumerate(sizes)
        for n, units in enumerate(phase)
        for unit in range(units)
    ]
    assert seen == sorted(seen, key=lambda entry: entry[0])


def test_the_others_take_the_items_of_a_thread_that_stalls():
    rest_is_done, done, waited = threading.Event(), [], []

    def kernel(item):
        if item.start == 0:
            waited.append(rest_is_done.wait(60))
        done.append(item.scratch)
        if len(done) == 49:
            rest_is_done.set()

    run([[Task([call(kernel, scratch_bytes=8)], 50)]], 2)
    assert waited == [True]
    assert done[-1] not in done[:-1]  # each thread has its own scratch


def test_an_item_runs_its_calls_in_order_on_their_own_units():
    seen = []
    calls = [call(lambda item: seen.append((item.start, item.stop)), scale=scale) for scale in (1, 10)]
    run([[Task(calls, 5, 3)]], 1)
    assert seen == [(0, 3), (0, 30), (3, 5), (30, 50)]


@pytest.mark.parametrize(("name", "clock"), [("avx2", "rdtsc"), ("neon", "cntvct_el0")])
def test_only_the_timed_driver_reads_a_clock(name, clock):
    plain, timed = (
        native.assembly(emit, isa.known()[name]).lower()
        for emit in (parallel.run_table, parallel.run_timed_table)
    )
    assert clock in timed and clock not in plain
    assert "rdtsc" not in plain and "mrs" not in plain


@pytest.mark.parametrize("threads", [1, 3])
def test_a_timeline_has_each_item_around_the_time_at_which_it_ran(threads):
    target, moments = isa.current(), []
    note = call(lambda _: moments.append(timeline.now(target)))
    table = tables.Table([[Task([note], 1)], [Task([note, note], 20)]], threads)
    tracks, short = timeline.Timeline(threads, 42), timeline.Timeline(threads, 5)
    for each in (short, tracks):
        moments.clear()
        parallel.timed_driver(target)(struct.pack("Q16x", table.address), each.address(0))
    assert (short.events(), short.count) == (None, 42)
    events = np.concatenate(tracks.events())
    [whole], items = events[events["call"] == 0], events[events["call"] != 0]
    assert sorted(np.unique(items["call"], return_counts=True)[1]) == [1, 20, 20]
    assert whole["start"] <= items["start"].min() and items["stop"].max() <= whole["stop"]
    assert (np.sort(items["start"]) <= sorted(moments)).all()
    assert (sorted(moments) <= np.sort(items["stop"])).all()
