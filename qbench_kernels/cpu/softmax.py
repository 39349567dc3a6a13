"""Softmax over the last axis, fused: a row is read from memory once and written once."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator

import numpy as np

from qbench_kernels.codegen import memory, native, parallel
from qbench_kernels.codegen.functions import LOG2_E, power_of_two
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Frame
from qbench_kernels.codegen.vector import F32, Function, Type, Value, Variable
from qbench_kernels.cpu.trust import trusted_isa

_ITEM_ELEMENTS = 1 << 14
_PARTIAL_VECTORS = 128  # summed on their own, or a very long row would lose its small terms


def softmax(x: np.ndarray) -> np.ndarray:
    """As torch's: a row with NaN or +infinity, or of -infinity alone, gives NaN."""
    if not isinstance(x, np.ndarray) or x.dtype != np.float32 or not x.ndim:
        raise TypeError("softmax takes a float32 array of at least one dimension")
    x = np.ascontiguousarray(x)
    y = np.empty_like(x)
    if x.size:
        cols = x.shape[-1]
        operands, share = (memory.address(x), memory.address(y), cols), max(1, _ITEM_ELEMENTS // cols)
        isa = trusted_isa()
        parallel.run_kernel(native.address(_softmax_rows, isa), isa, operands, x.size // cols, share, x.size)
    return y


def _softmax_rows(f: Function, isa: Isa, *, item: Value) -> None:
    frame = Frame(item)
    job = frame.named("x y cols")
    size, kinds = job.cols * 4, (isa.floats, F32)

    def sweep(start: Value | int, stop: Value) -> Iterator[tuple[Value, Type]]:
        whole = stop - stop % isa.vector_bytes
        for kind, first, last in zip(kinds, (start, whole), (whole, stop), strict=True):
            with f.range(last, start=first, step=kind.nbytes) as offset:
                yield offset, kind

    with f.range(frame.stop, start=frame.start) as row:
        x, y = job.x + row * size, job.y + row * size
        # A NaN may be lost here, but it reaches every result through the sum.
        peaks = {kind: Variable(f.constant(kind, -math.inf)) for kind in kinds}
        for offset, kind in sweep(0, size):
            peaks[kind].set((x + offset).load(kind).max(peaks[kind].get()))
        peak = peaks[isa.floats].get().fold(Value.max).max(peaks[F32].get())
        total, part = Variable(f.constant(F32, 0)), _PARTIAL_VECTORS * isa.vector_bytes
        with f.range(size, step=part) as start:
            sums = {kind: Variable(f.constant(kind, 0)) for kind in kinds}
            for offset, kind in sweep(start, (start + part).min(size)):
                powers = power_of_two(isa, ((x + offset).load(kind) - peak.splat(kind.count)) * LOG2_E)
                (y + offset).store(powers)
                sums[kind].set(sums[kind].get() + powers)
            total.set(total.get() + (sums[isa.floats].get().fold(operator.add) + sums[F32].get()))
        inverse = peak.like(1) / total.get()
        for offset, kind in sweep(0, size):
            (y + offset).store((y + offset).load(kind) * inverse.splat(kind.count))
