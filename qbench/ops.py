"""The products that users call. Each checks its arguments, and hands them to the weights' storage."""

from __future__ import annotations

from typing import Any

from qbench._checks import check_experts, check_out, check_product, checked_ids
from qbench._tensorlike import TensorLike
from qbench.tensor import QTensor

_products: Any = None


def qmatmul(x: Any, w: QTensor, bias: Any = None, *, out: Any = None, precision: str = "int8") -> Any:
    """`x @ W.T + bias`, as `torch.nn.functional.linear`, without expanding the weights.

    `x` is (..., cols), from NumPy or torch, and the result is of its kind and dtype. Precision "int8"
    quantizes each block of `x` to 8 bits, as llama.cpp does, and "float" does not.
    """
    is_torch = check_product(x, w, bias, precision)
    if out is not None:
        check_out(out, x, w, bias)
    if is_torch:
        return (_products or _import_products()).linear(x, w, bias, out, precision)
    return w._storage.multiply(x, bias, out, precision)


def qmatmul_experts(x: Any, w: QTensor, ids: Any, *, precision: str = "int8") -> Any:
    """`y[t, j] = x[t] @ W[ids[t, j]].T`, for a mixture of experts.

    `x` is (tokens, cols), `w` (experts, rows, cols) and `ids` (tokens, k). The result is (tokens, k, rows),
    of `x`'s kind and dtype. Each chosen expert is read once, for all of its tokens.
    """
    if check_experts(x, w, precision):
        return (_products or _import_products()).experts(x, w, ids, precision)
    return w._storage.multiply_experts(x, checked_ids(ids, len(x), w), w._shape[1], precision)


def _import_products() -> Any:
    """On first use, as it imports torch. Dynamo can follow this, unlike importlib behind a cache."""
    global _products
    from qbench._torch import products

    _products = products
    return products


def _torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    from qbench._torch import functions

    return functions.call(function, args, kwargs or {})


TensorLike.__torch_function__ = classmethod(_torch_function)
