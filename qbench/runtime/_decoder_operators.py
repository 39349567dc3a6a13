"""The further operators of a decoder's step. They read weights where they lie, and trust their indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from qbench._backends import cpu
from qbench._torch import operators
from qbench.runtime import _reductions, _views
from qbench.runtime._graph import Constant, Given, Map, Node, Operator, PackedProduct, View, as_view
from qbench.runtime._guards import UnsupportedError
from qbench.runtime._phases import Piece
from qbench_kernels.codegen import floats, native
from qbench_kernels.codegen.tables import Call, Task, absolute
from qbench_kernels.cpu import operands, row_major
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.graph import rows as row_kernels
from qbench_kernels.graph import sizes


def _per_token(node: Operator, call: Call, rows: int, work_per_element: int = 1) -> Piece:
    """For a kernel whose units are the rows of its result."""
    scale, work = sizes.per_token(node.numel) // node.shape[-1], sizes.at(node.numel, rows) * work_per_element  # type: ignore[operator]
    return Piece(Task([call._replace(scale=scale)], rows), call.operands[0][0], work, True)


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@dataclass(eq=False, repr=False)
class PackedRows(Operator):
    panels: Panels

    def pieces(self, binding: Any, rows: int, *addresses: Any) -> Iterator[Piece]:
        isa, layout = self.panels.isa, self.panels.layout
        size, unpack = layout.scheme.block_size, native.address(operands.unpack_floats, isa, layout)
        given = [*addresses, *absolute(self.panels.address, self.panels.cols // size, unpack)]
        function = native.address(row_kernels.gather_packed, isa, layout)
        yield _per_token(self, Call(function, given, 1, size * isa.vector_bytes, self.panels), rows, 64)


@dataclass(eq=False, repr=False)
class FloatRows(Operator):
    table: torch.Tensor

    def pieces(self, binding: Any, rows: int, *addresses: Any) -> Iterator[Piece]:
        function = native.address(row_kernels.gather_floats, binding.isa, _dtype(self.table))
        given = [*addresses, *absolute(self.table.data_ptr(), self.table.shape[1])]
        yield _per_token(self, Call(function, given, owner=self.table), rows)


@dataclass(eq=False, repr=False)
class RowMajorProduct(Operator):
    weight: torch.Tensor

    def pieces(self, binding: Any, rows: int, *addresses: Any) -> Iterator[Piece]:
        (outputs, cols), given = self.weight.shape, [*addresses, *absolute(self.weight.data_ptr())]
        shape = (outputs, cols, sizes.at(self.numel, rows) // outputs)
        task = row_major.task(binding.isa, _dtype(self.weight), shape, binding.threads, given, self.weight)
        yield Piece(task, addresses[0][0], 4 * sizes.product(shape))  # type: ignore[arg-type]


@dataclass(eq=False, repr=False)
class TopK(Operator):
    """Each row has the values, and then the indices."""

    cols: int
    k: int

    def pieces(self, binding: Any, rows: int, *addresses: Any) -> Iterator[Piece]:
        call = Call(
            native.address(row_kernels.top_k, binding.isa),
            [*addresses, *absolute(self.cols, self.k)],
            1,
            self.cols,
        )
        yield _per_token(self, call, rows, 16 * self.cols)


@dataclass(eq=False, repr=False)
class Gather(Operator):
    """Of each row of its first operand, the elements that the same row of the second names."""

    cols: int

    def pieces(self, binding: Any, rows: int, *addresses: Any) -> Iterator[Piece]:
        given = [*addresses, *absolute(self.cols, _views.as_int(self.shape[-1]))]
        yield _per_token(self, Call(native.address(row_kernels.gather_columns, binding.isa), given), rows)


@dataclass(eq=False, repr=False)
class KeptRows(Operator):
    """Its operand's values for the tokens that are kept."""

    def pieces(self, binding: Any, rows: int, *addresses: Any) -> Iterator[Piece]:
        cols, batch = sizes.per_token(self.numel), binding.batch
        call = Call(
            native.address(row_kernels.keep_last, binding.isa),
            [*addresses, *absolute(cols, batch.length, batch.kept)],
        )
        yield Piece(Task([call], rows, 64), addresses[0][0], rows * cols)


def index_limits(nodes: Iterable[Node]) -> dict[int, int]:
    """For each input that serves as indices, the number that they have to stay below. Others are safe."""
    limits: dict[int, int] = {}
    for node in nodes:
        if not (count := _choices(node)):
            continue
        source = node.operands[-1].node
        while isinstance(source, Map) and source.function == "copy":
            source = source.operands[0].node
        if isinstance(source, Given):
            limits[source.index] = min(count, limits.get(source.index, count))
        elif not (isinstance(source, TopK) and source.cols <= count):
            raise ValueError(f"the indices of {node.origin[1]} may be out of range")
    return limits


def _choices(node: Node) -> int:
    """If its last operand holds indices, the number of things that they choose from. Otherwise zero."""
    if isinstance(node, PackedProduct) and node.by_experts:
        return node.panels.rows // _views.as_int(node.shape[-1])
    if isinstance(node, PackedRows):
        return node.panels.rows
    return len(node.table) if isinstance(node, FloatRows) else node.cols if isinstance(node, Gather) else 0


def constant_matrix(weight: Any) -> torch.Tensor | None:
    """The tensor itself, if this is a constant matrix that the kernels can read where it lies."""
    if isinstance(weight, View) and isinstance(weight.node, Constant):
        tensor = weight.node.tensor
        if tensor.ndim == 2 and tensor.is_contiguous() and tensor.numel() and _dtype(tensor) in floats.SIZES:
            return tensor
    return None


def _linear(input: View, weight: View, bias: View | None = None) -> View:
    if (matrix := constant_matrix(weight)) is None:
        return _reductions.linear(input, weight, bias)
    result = RowMajorProduct((*input.shape[:-1], len(matrix)), (input.contiguous,), matrix).view()
    return result if bias is None else result + bias


def _embedding(
    input: View, weight: View, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> View:
    if (table := constant_matrix(weight)) is None or max_norm is not None:
        raise UnsupportedError("this table")
    return FloatRows((*input.shape, table.shape[1]), (input.contiguous,), table).view()


def _getitem(x: View, index: Any) -> View:
    """A constant that is indexed by a tensor is an embedding."""
    if not (isinstance(index, View) and index.rank and isinstance(x.node, Constant)):
        return _views.getitem(x, index)
    rows = _embedding(index, as_view(x.node.tensor.view(len(x.node.tensor), -1)))
    return _views.reshape(rows, (*index.shape, *x.shape[1:]))


def _gather(input: View, dim: Any, index: View) -> View:
    cols = input.shape[-1]
    if _views.axis_of(dim, input.rank) != input.rank - 1 or input.shape[:-1] != index.shape[:-1]:
        raise UnsupportedError("these arguments")
    return Gather(index.shape, (input.contiguous, index.contiguous), _views.as_int(cols)).view()


def _panels(handle: View) -> tuple[Panels, str]:
    assert isinstance(handle.node, Constant)
    weight = operators.weight_of(handle.node.tensor)
    return cpu.place(weight._storage, "cpu").panels(), weight.format


def _packed_embedding(indices: View, handle: View, cols: int, dtype: torch.dtype) -> View:
    if dtype is not torch.float32:
        raise UnsupportedError(str(dtype))
    return PackedRows((*indices.shape, cols), (indices.contiguous,), _panels(handle)[0]).view()


def _experts(x: View, handle: View, ids: View, rows: int, precision: str) -> View:
    return PackedProduct(
        (*ids.shape, rows), (x.contiguous, ids.contiguous), *_panels(handle), precision, True
    ).view()


def _top_k(
    input: View, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True
) -> tuple[View, View]:
    cols, k = input.shape[-1], _views.as_int(k)
    if _views.axis_of(dim, input.rank) != input.rank - 1 or not (largest and k and isinstance(cols, int)):
        raise UnsupportedError("these arguments")
    both = TopK((*input.shape[:-1], 2 * k), (input.contiguous,), cols, k).view()
    return _views.narrow(both, -1, 0, k), _views.narrow(both, -1, k, k)


OPERATORS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    _reductions.WIDENED_LINEAR: _linear,
    "embedding": _embedding,
    "qbench::embedding": _packed_embedding,
    "qbench::experts": _experts,
    "getitem": _getitem,
    "gather": _gather,
    "topk": _top_k,
}
