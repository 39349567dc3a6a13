"""Float32 matmul: register tiles of a few rows by a panel of columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qbench_kernels.codegen import native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Task, absolute
from qbench_kernels.codegen.vector import F32, Function, Value, Variable
from qbench_kernels.graph import sizes, steps
from qbench_kernels.graph.sizes import Size, Sizes

# Four rows by three vectors, with a row of `b` and an element of `a`, fill sixteen registers.
_TILE_ROWS, _TILE_VECTORS = (4, 2, 1), 3
_PRODUCTS_PER_OPERATION = 2


def panel_width(isa: Isa) -> int:
    return _TILE_VECTORS * isa.lanes


@dataclass(frozen=True)
class Matmul:
    """The operands are a contiguous result, `a` (..., rows, depth) and `b` (..., depth, columns).

    In `b`, the columns of a panel are neighbours. Strides are in elements.
    """

    stack: Sizes
    stack_strides: tuple[Sizes, ...]  # of each operand
    rows: Size
    depth: Size
    columns: Size
    a_strides: tuple[Size, Size]  # between rows, and along the depth
    b_strides: tuple[Size, Size]  # between panels, and along the depth

    def split(self, isa: Isa) -> tuple[str, Size, int]:
        """The axis that threads share out, its size, and the unit in which they do."""
        if self.stack:
            return "stack", self.stack[0], 1
        if isinstance(self.columns, int) and self.columns < 8 * panel_width(isa):
            return "rows", self.rows, _TILE_ROWS[0]
        return "columns", self.columns, panel_width(isa)

    def work(self, batch: int) -> int:
        # A single row takes as long as a tile of them: reading `b` is what counts.
        rows = max(sizes.at(self.rows, batch), _TILE_ROWS[0])
        return (
            rows
            * sizes.at(sizes.product((*self.stack, self.depth, self.columns)), batch)
            // _PRODUCTS_PER_OPERATION
        )

    def task(self, isa: Isa, operands: Sequence[Address], batch: int, threads: int) -> Task:
        _, axis, unit = self.split(isa)
        call = Call(native.address(_matmul, isa, self), [*absolute(batch), *operands])
        return steps.shared_out(call, sizes.at(axis, batch), unit, self.work(batch), threads)


def _matmul(f: Function, isa: Isa, matmul: Matmul, *, item: Value) -> None:
    frame = steps.Frame(item)
    _each_matrix(frame, isa, matmul, 0, frame.operands(3))


def _each_matrix(frame: steps.Frame, isa: Isa, matmul: Matmul, axis: int, addresses: list[Value]) -> None:
    if axis < len(matmul.stack):
        start, stop = frame.span(matmul.stack[axis], is_split=axis == 0)
        with frame.f.range(stop, start=start) as index:
            pairs = zip(addresses, matmul.stack_strides, strict=True)
            _each_matrix(frame, isa, matmul, axis + 1, [frame.advance(at, index, s[axis]) for at, s in pairs])
        return
    (result, a, b), panel, split = addresses, panel_width(isa), matmul.split(isa)[0]
    columns, rows = matmul.columns, matmul.rows
    widths = (panel, columns % panel) if isinstance(columns, int) else (panel, isa.lanes, 1)
    for column, width in frame.sweep(columns, widths, frame.span(columns, is_split=split == "columns")):
        b_panel = frame.advance(b, column // panel, matmul.b_strides[0]) + column % panel * 4
        for row, height in frame.sweep(rows, _TILE_ROWS, frame.span(rows, is_split=split == "rows")):
            corner = frame.advance(result, row, columns) + column * 4
            _tile(
                frame,
                isa,
                matmul,
                (corner, frame.advance(a, row, matmul.a_strides[0]), b_panel),
                height,
                width,
            )


def _tile(
    frame: steps.Frame, isa: Isa, matmul: Matmul, addresses: Sequence[Value], height: int, width: int
) -> None:
    f, (result, a, b) = frame.f, addresses
    parts = [(4 * first, F32 * min(isa.lanes, width - first)) for first in range(0, width, isa.lanes)]
    totals = [[Variable(f.constant(kind, 0)) for _, kind in parts] for _ in range(height)]
    a_rows = [frame.advance(a, row, matmul.a_strides[0]) for row in range(height)]
    with f.range(frame.size(matmul.depth)) as index:
        b_row = [(frame.advance(b, index, matmul.b_strides[1]) + at).load(kind) for at, kind in parts]
        for a_row, row_totals in zip(a_rows, totals, strict=True):
            element = frame.advance(a_row, index, matmul.a_strides[1]).load(F32)
            for total, vector in zip(row_totals, b_row, strict=True):
                total.set(isa.fma(element.splat(vector.type.count), vector, total.get()))
    for row, row_totals in enumerate(totals):
        for total, (at, _) in zip(row_totals, parts, strict=True):
            (frame.advance(result, row, matmul.columns) + at).store(total.get())
