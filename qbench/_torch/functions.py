"""torch's functions, given a QTensor. Products and look-ups read it packed, and the rest get a float copy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from qbench._checks import check_product
from qbench._tensorlike import TensorLike, Transposed
from qbench._torch import products, views
from qbench._torch.private import pytree
from qbench.tensor import QTensor

# No float type is that of packed weights, so these give a copy even where a tensor would give itself.
_CONVERSIONS = ("to", "type", "type_as", "float", "half", "bfloat16", "double")


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    views.check_reads_only(function, args, kwargs)
    name = function.__name__
    if name in _PACKED and "out" not in kwargs and (result := _PACKED[name](*args, **kwargs)) is not None:
        return result
    if name not in _CONVERSIONS:
        return views.call_on_copies(function, args, kwargs, floats, TensorLike)
    args, kwargs = pytree.tree_map_only(TensorLike, floats, (args, kwargs))
    return function(*args, **kwargs)


def floats(w: Any) -> torch.Tensor:
    if isinstance(w, Transposed):
        return floats(w.matrix).T
    if w.is_meta:
        return torch.empty(w.shape, dtype=w.dtype, device="meta")
    return torch.as_tensor(w.dequantize(), dtype=w.dtype, device=w.device)


def _is_matrix(w: Any) -> bool:
    return isinstance(w, QTensor) and len(w._shape) == 2


def _linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    """The exact product, as these functions promise: only a layer is asked to quantize its input."""
    if not (_is_matrix(weight) and isinstance(input, torch.Tensor)) or isinstance(bias, TensorLike):
        return None
    check_product(x := products.autocast(input), weight, bias, "float")
    return products.linear(x, weight, bias, None, "float")


def _matmul(input: Any, other: Any) -> torch.Tensor | None:
    if isinstance(other, Transposed):
        return _linear(input, other.matrix)
    if not (_is_matrix(input) and isinstance(other, torch.Tensor)):
        return None
    y: Any = _linear(other.mT if other.ndim > 1 else other, input)
    return y.mT.contiguous() if other.ndim > 1 else y


def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> torch.Tensor | None:
    return (
        products.embedding(input, weight, weight.dtype) if _is_matrix(weight) and max_norm is None else None
    )


_PACKED: dict[str, Callable[..., torch.Tensor | None]] = {
    "linear": _linear,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "embedding": _embedding,
}
