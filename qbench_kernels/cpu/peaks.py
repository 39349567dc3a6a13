"""Loops that do one thing as fast as this CPU can: the limits that a roofline is drawn from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qbench_kernels.codegen import memory, native, parallel, threads
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Frame
from qbench_kernels.codegen.vector import CACHE_LINE, Function, Value, Variable
from qbench_kernels.cpu.trust import trusted_isa

_ITEM_BYTES = 1 << 20
_MOST_STREAMS = 8
_ITEMS_PER_THREAD = 16
_ITERATIONS = 1 << 14
_CHAINS = 12  # independent sums: enough to hide a multiply's latency, few enough for 16 registers
_UNROLL = 4


@dataclass(frozen=True)
class Probe:
    run: Callable[[], None]
    work: int  # bytes or operations in a run


def readable(nbytes: int) -> np.ndarray:
    data = memory.zeros(max(nbytes, _ITEM_BYTES) + CACHE_LINE)
    data[:] = 1  # untouched pages would all be the same page of zeros
    return data


def read_probes(data: np.ndarray, nbytes: int) -> list[Probe]:
    """Each reads in one stream more than the one before, since CPUs differ in the best number.

    It goes through the first `nbytes` of `readable` data, again and again until it has read as much as all.
    """
    items = max(1, min(nbytes, len(data)) // _ITEM_BYTES)
    passes, counts = len(data) // (items * _ITEM_BYTES), range(1, _MOST_STREAMS + 1)
    return [_repeated(_probe(_read, data, items, n * _stream_bytes(n), n), passes) for n in counts]


def _repeated(probe: Probe, count: int) -> Probe:
    def run() -> None:
        for _ in range(count):
            probe.run()

    return Probe(run, count * probe.work)


def _stream_bytes(streams: int) -> int:
    return _ITEM_BYTES // streams // CACHE_LINE * CACHE_LINE


def int8_probe() -> Probe:
    """Multiplies and adds with the dot product that the tiles use."""
    return _arithmetic_probe(_int8, trusted_isa().vector_bytes)


def float_probe() -> Probe:
    return _arithmetic_probe(_float, trusted_isa().lanes)


def _arithmetic_probe(emit: native.Emitter, products: int) -> Probe:
    operands = memory.zeros(CACHE_LINE * (_CHAINS + 1))
    items = _ITEMS_PER_THREAD * threads.get_num_threads()
    return _probe(emit, operands, items, 2 * products * _ITERATIONS * _CHAINS * _UNROLL)


def _probe(emit: native.Emitter, data: np.ndarray, items: int, work_per_item: int, *parameters: int) -> Probe:
    isa, work = trusted_isa(), items * work_per_item
    return Probe(
        lambda: parallel.run_kernel(
            native.address(emit, isa, *parameters), isa, [memory.address(data)], items, 1, work
        ),
        work,
    )


def _read(f: Function, isa: Isa, streams: int, *, item: Value) -> None:
    """With no prefetch hints, which on Zen cost a sixth of the bandwidth."""
    frame = Frame(item)
    (data,) = frame.operands(1)
    total, share = Variable(f.constant(isa.ints, 0)), _stream_bytes(streams)
    with f.range(share, step=CACHE_LINE) as offset:
        for stream in range(streams):
            line = data + frame.start * _ITEM_BYTES + offset + stream * share
            total.set(total.get() | line.load(isa.ints))
    with f.when(total.get().pick([0]).equals(0)):  # never, but the loads must have a use
        data.store(total.get())


def _int8(f: Function, isa: Isa, *, item: Value) -> None:
    frame = Frame(item)
    (data,) = frame.operands(1)
    sums = [Variable((data + CACHE_LINE * (1 + chain)).load(isa.ints)) for chain in range(_CHAINS)]
    with f.range(_ITERATIONS):
        x = data.load(isa.ints)
        for _ in range(_UNROLL):
            # Each sum is its own operand too, so that no product can be computed once and reused.
            results = isa.dots([(total.get(), total.get(), x) for total in sums])
            for total, result in zip(sums, results, strict=True):
                total.set(result)
    (data + CACHE_LINE).store(functools.reduce(lambda a, b: a | b, (total.get() for total in sums)))


def _float(f: Function, isa: Isa, *, item: Value) -> None:
    frame = Frame(item)
    (data,) = frame.operands(1)
    sums = [Variable((data + CACHE_LINE * (1 + chain)).load(isa.floats)) for chain in range(_CHAINS)]
    x = data.load(isa.floats)
    with f.range(_ITERATIONS):
        for total in sums * _UNROLL:
            total.set(isa.in_order(isa.fma(total.get(), x, x)))
    (data + CACHE_LINE).store(functools.reduce(lambda a, b: a + b, (total.get() for total in sums)))
