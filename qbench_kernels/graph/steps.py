"""What the kernels of a graph share: sizes that depend on the batch, and loops over them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qbench_kernels.codegen import tables
from qbench_kernels.codegen.vector import Value
from qbench_kernels.graph import sizes
from qbench_kernels.graph.sizes import Size

# A thread's least share of a step, in simple operations on one element: less is not worth handing over.
WORK_PER_THREAD = 1 << 17


def shared_out(call: tables.Call, axis: int, unit: int, work: int, threads: int) -> tables.Task:
    """A task whose items split an axis of this length at multiples of `unit`."""
    wanted = max(1, min(threads, work // WORK_PER_THREAD))
    return tables.Task([call], axis, max(1, -(-axis // (wanted * unit))) * unit)


class Frame(tables.Frame):
    """For a kernel whose first operand is the batch size."""

    def __init__(self, item: Value) -> None:
        super().__init__(item)
        self.batch = super().operands(1)[0]

    def operands(self, count: int) -> list[Value]:
        return super().operands(1 + count)[1:]

    def size(self, size: Size) -> Value:
        return self.batch.like(sizes.at(size, self.batch))

    def advance(self, address: Value, index: Value | int, stride: Size, itemsize: int = 4) -> Value:
        """The address `index` strides further on."""
        return address if stride == 0 else address + self.size(itemsize * stride) * index

    def span(self, size: Size, *, is_split: bool = False) -> tuple[Value, Value]:
        """Where this item starts and stops on an axis."""
        return (self.start, self.stop) if is_split else (self.size(0), self.size(size))

    def sweep(
        self, size: Size, widths: Sequence[int], span: tuple[Value, Value]
    ) -> Iterator[tuple[Value, int]]:
        """Loops that cover a span of an axis with the widest steps first. Each yields (index, width) once.

        The span starts at a multiple of the first width, and so does its end unless that is the axis's.
        """
        start, stop = span
        for width in widths:
            if isinstance(size, int):
                if size < width or not width:
                    continue
                size %= width
            end = stop - (stop - start) % width
            with self.f.range(end, start=start, step=width) as index:
                yield index, width
            if sizes.divide(size, width) is not None:
                return
            start = end
