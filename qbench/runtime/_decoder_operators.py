"""The further operators of a decoder's step. They read weights where they lie, and trust their indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from qbench._graph import nodes
from qbench._graph.guards import UnsupportedError
from qbench._graph.nodes import View, Weight
from qbench._torch.products import float_experts
from qbench.runtime import _operators, _reductions, _views
from qbench.runtime._proxies import TracedTensor


def _is_fixed(view: View) -> bool:
    """Whether it has elements, and is the same for every token."""
    return isinstance(view.node.numel, int) and isinstance(view.numel, int) and view.numel > 0


def _linear(input: View, weight: View, bias: View | None = None) -> View:
    if weight.rank != 2 or not _is_fixed(weight):
        return _reductions.linear(input, weight, bias)
    result = nodes.RowMajorProduct(
        (*input.shape[:-1], weight.shape[0]), (input.contiguous, weight.dense)
    ).view()
    return result if bias is None else result + bias


def low_rank(x: Any, a: Any, b: Any, scales: Any, rows: int) -> Any:
    """An adapter's change to a linear layer's result, which is one operator where it is traced."""
    if isinstance(a, TracedTensor):
        return a.tracer.create_proxy("call_function", low_rank, (x, a, b, scales, rows), {})
    return (x @ a.float().T * scales) @ b.float().transpose(0, 1).flatten(1)[:, :rows]


def _low_rank(x: View, a: View, b: View, scales: View, rows: int) -> View:
    return nodes.LowRank((*x.shape[:-1], rows), (x.contiguous, a, b, scales)).view()


def _float_experts(x: View, weight: View, ids: View) -> View:
    operands = (x.contiguous, weight.dense, ids.contiguous)
    return nodes.RowMajorExperts((*ids.shape, weight.shape[1]), operands).view()


def _embedding(
    input: View, weight: View, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> View:
    if not _is_fixed(weight) or max_norm is not None:
        raise UnsupportedError("this table")
    return nodes.Rows((*input.shape, weight.shape[1]), (weight.dense, input.dense)).view()


def _getitem(x: View, index: Any) -> View:
    """Weights that are indexed by a tensor are an embedding."""
    if not (isinstance(index, View) and index.rank and _is_fixed(x)):
        return _views.getitem(x, index)
    rows = _embedding(index, _views.reshape(x, (x.shape[0], -1)))
    return _views.reshape(rows, (*index.shape, *x.shape[1:]))


def _view(input: View, *sizes: Any, **options: Any) -> View:
    """Scales that a layer keeps as integers are float32 here already."""
    is_same_type = (
        sizes == (torch.float32,) and isinstance(input.node, Weight) and input.node.dtype == "float32"
    )
    return input if is_same_type else _operators.OPERATORS["view"](input, *sizes, **options)


def _gather(input: View, dim: Any, index: View) -> View:
    is_last = _views.axis_of(dim, input.rank) == input.rank - 1 and isinstance(input.shape[-1], int)
    if not is_last or input.shape[:-1] != index.shape[:-1]:
        raise UnsupportedError("these arguments")
    return nodes.Gather(index.shape, (input.contiguous, index.dense)).view()


def _packed_embedding(indices: View, weight: Weight, cols: int, dtype: torch.dtype) -> View:
    if dtype is not torch.float32:
        raise UnsupportedError(str(dtype))
    return nodes.PackedRows((*indices.shape, cols), (indices.dense,), weight).view()


def _experts(x: View, weight: Weight, ids: View, rows: int, precision: str) -> View:
    return nodes.PackedProduct(
        (*ids.shape, rows), (x.contiguous, ids.contiguous), weight, precision, True
    ).view()


def _top_k(
    input: View, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True
) -> tuple[View, View]:
    cols, k = input.shape[-1], _views.as_int(k)
    if _views.axis_of(dim, input.rank) != input.rank - 1 or not (largest and k and isinstance(cols, int)):
        raise UnsupportedError("these arguments")
    both = nodes.TopK((*input.shape[:-1], 2 * k), (input.contiguous,)).view()
    return _views.narrow(both, -1, 0, k), _views.narrow(both, -1, k, k)


OPERATORS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    _reductions.WIDENED_LINEAR: _linear,
    f"{float_experts.__module__}.{float_experts.__name__}": _float_experts,
    f"{__name__}.{low_rank.__name__}": _low_rank,
    "embedding": _embedding,
    "qbench::embedding": _packed_embedding,
    "qbench::experts": _experts,
    "getitem": _getitem,
    "view": _view,
    "gather": _gather,
    "topk": _top_k,
}
