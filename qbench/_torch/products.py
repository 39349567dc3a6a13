"""A product of checked tensors goes to a tracer as an operator, to autograd, or straight to the storage."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from qbench._arrays import check_memory
from qbench._backends.cpu import multiply as cpu_multiply
from qbench._checks import check_indices, checked_ids
from qbench._torch.autograd import Opaque, Product
from qbench._torch.private import (
    has_dual_tensors,
    has_own_storage,
    is_autocast_enabled,
    is_traced,
    is_transformed,
)
from qbench.tensor import QTensor

_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)
_WIDENED_WEIGHTS = 1 << 21  # at a time, where torch does the product


def linear(x: torch.Tensor, w: QTensor, bias: Any, out: torch.Tensor | None, precision: str) -> torch.Tensor:
    if bias is not None and isinstance(bias, np.ndarray):
        bias = torch.from_numpy(bias.astype(np.float32))
    if is_traced(x):
        from qbench._torch import operators  # which takes a second, to import dynamo

        y = operators.linear(x, operators.shared_handle(w), bias, w._shape[0], precision)
        return y if out is None else out.copy_(y)
    if not _needs_gradient(x, bias, out):
        return w._storage.multiply(x, bias, out, precision)
    if out is not None:
        raise ValueError(
            "out cannot be used when a gradient is required; leave it out, or use torch.no_grad()"
        )
    return Product.apply(x, Opaque(w), bias, None, precision, False)


def experts(x: torch.Tensor, w: QTensor, ids: Any, precision: str) -> torch.Tensor:
    if is_traced(x):  # the operator checks the ids, once they have values
        from qbench._torch import operators

        ids = ids if isinstance(ids, torch.Tensor) else torch.as_tensor(ids, device="cpu")
        return operators.experts(x, operators.shared_handle(w), ids, w._shape[1], precision)
    if not (is_transformed() and isinstance(ids, torch.Tensor)):  # or else Product checks them, unbatched
        ids = checked_ids(ids, len(x), w)
    if not _needs_gradient(x, None, None):
        return w._storage.multiply_experts(x, ids, w._shape[1], precision)
    return Product.apply(x, Opaque(w), None, ids, precision, False)


def embedding(indices: torch.Tensor, w: QTensor, dtype: torch.dtype) -> torch.Tensor:
    check_indices(indices)
    if is_traced(indices) or is_transformed():
        from qbench._torch import operators

        return operators.embedding(indices, operators.shared_handle(w), w._shape[1], dtype)
    return w._storage.gather(indices, dtype)


def autocast(x: torch.Tensor) -> torch.Tensor:
    """`x` in the dtype that autocast would give the input of `F.linear`."""
    if isinstance(x, torch.Tensor) and x.dtype in _AUTOCAST and not x.is_meta:
        kind = x.device.type
        return converted(x, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype)
    return x


def converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, which would crash on a tensor whose storage is gone."""
    if has_own_storage(x):
        check_memory(x, "x")
    return x.to(dtype)


def widened_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`F.linear` with weights of another float type, which never exist whole in that of `x`."""
    if weight.dtype is x.dtype:
        return F.linear(x, weight)
    if isinstance(x, torch.fx.Proxy):
        return x.tracer.create_proxy("call_function", widened_linear, (x, weight), {})
    is_plain = type(x) is torch.Tensor and x.dtype is torch.float32 and x.is_cpu and has_own_storage(x)
    if (
        is_plain
        and cpu_multiply.takes_row_major(x, weight)
        and not (_needs_gradient(x, weight, None) or is_autocast_enabled())
    ):
        return cpu_multiply.multiply_row_major(x, weight)
    rows = max(1, _WIDENED_WEIGHTS // weight.shape[1])
    return torch.cat([F.linear(x, chunk.to(x.dtype)) for chunk in weight.split(rows)], -1)


def float_experts(x: torch.Tensor, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """y[t, j] = x[t] @ weight[ids[t, j]].T, for weights of any float type."""
    if isinstance(x, torch.fx.Proxy):
        return x.tracer.create_proxy("call_function", float_experts, (x, weight, ids), {})
    y = x.new_empty((*ids.shape, weight.shape[1]))
    for expert in ids.unique().tolist():
        tokens, places = torch.where(ids == expert)
        y[tokens, places] = widened_linear(x[tokens], weight[expert]).to(y.dtype)
    return y


def _needs_gradient(x: Any, bias: Any, out: Any) -> bool:
    """True if autograd or vmap needs `Product`."""
    requires = (
        x.requires_grad
        or (bias is not None and bias.requires_grad)
        or (out is not None and out.requires_grad)
    )
    return (requires and torch.is_grad_enabled()) or has_dual_tensors() or is_transformed()
