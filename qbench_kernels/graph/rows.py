"""Kernels that pick rows or elements. Indices are int32 or float32, and their callers have checked them."""

from __future__ import annotations

from qbench_kernels.codegen import floats
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Frame
from qbench_kernels.codegen.vector import F32, I8, I32, I64, Function, Value, Variable
from qbench_kernels.cpu.layout import Layout


def gather_packed(f: Function, isa: Isa, layout: Layout, index_type: str, *, item: Value) -> None:
    """Its units are indices. `unpack` is `unpack_floats`, which fills the scratch with a block of a panel."""
    frame, size = Frame(item), layout.scheme.block_size
    given = frame.named("y indices weights blocks unpack")
    with f.range(frame.stop, start=frame.start) as unit, f.range(given.blocks) as block:
        row = _index(given.indices + unit * 4, index_type)
        record = given.weights + (row // isa.lanes * given.blocks + block) * layout.record_bytes
        given.unpack.call(record, size, frame.scratch)
        lane, y = frame.scratch + row % isa.lanes * 4, given.y + (unit * given.blocks + block) * (4 * size)
        with f.range(size) as column:
            (y + column * 4).store((lane + column * isa.vector_bytes).load(F32))


def gather_floats(f: Function, isa: Isa, dtype: str, index_type: str, *, item: Value) -> None:
    """Its units are indices."""
    frame = Frame(item)
    given = frame.named("y indices weights cols")
    with f.range(frame.stop, start=frame.start) as unit:
        first = _index(given.indices + unit * 4, index_type) * given.cols
        _copy(
            isa,
            given.y + unit * given.cols * 4,
            given.weights + first * floats.SIZES[dtype],
            dtype,
            given.cols,
        )


def gather_columns(f: Function, isa: Isa, index_type: str, *, item: Value) -> None:
    """`k` elements of each row of `x`. Its units are rows."""
    frame = Frame(item)
    given = frame.named("y x indices cols k")
    with (
        f.range(frame.stop, start=frame.start) as row,
        f.range((row + 1) * given.k, start=row * given.k) as at,
    ):
        column = _index(given.indices + at * 4, index_type)
        (given.y + at * 4).store((given.x + (row * given.cols + column) * 4).load(F32))


def top_k(f: Function, isa: Isa, *, item: Value) -> None:
    """A row of `y` has the k largest of a row of `x`, and then their indices. Its units are rows."""
    frame = Frame(item)
    given, is_taken = frame.named("y x cols k"), frame.scratch
    with f.range(frame.stop, start=frame.start) as row:
        x, y = given.x + row * given.cols * 4, given.y + row * given.k * 8
        with f.range(given.cols) as column:
            (is_taken + column).store(f.constant(I8, 0))
        with f.range(given.k) as rank:
            best, largest = Variable(item.like(-1)), Variable(f.constant(F32, 0))
            with f.range(given.cols) as column:
                value = (x + column * 4).load(F32)
                # Even a row of NaN gives indices that exist.
                wins = (is_taken + column).load(I8).equals(0) & ((best.get() < 0) | (value > largest.get()))
                best.set(wins.select(column, best.get()))
                largest.set(wins.select(value, largest.get()))
            (is_taken + best.get()).store(f.constant(I8, 1))
            (y + rank * 4).store(largest.get())
            (y + (given.k + rank) * 4).store(best.get().to(F32))


def _index(address: Value, dtype: str) -> Value:
    return address.load({"int32": I32, "float32": F32}[dtype]).to(I64)


def _copy(isa: Isa, target: Value, source: Value, dtype: str, count: Value) -> None:
    whole = count - count % isa.lanes
    for width, start, stop in ((isa.lanes, count.like(0), whole), (1, whole, count)):
        with count.f.range(stop, start=start, step=width) as index:
            (target + index * 4).store(floats.load(isa, source + index * floats.SIZES[dtype], dtype, width))
