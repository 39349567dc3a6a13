"""A product of checked tensors goes to a tracer as an operator, to autograd, or straight to the storage."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from qbench._checks import checked_ids
from qbench._torch.autograd import Product
from qbench._torch.private import has_dual_tensors, is_traced
from qbench.tensor import QTensor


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
    return Product.apply(x, w, bias, None, precision, False)


def experts(x: torch.Tensor, w: QTensor, ids: Any, precision: str) -> torch.Tensor:
    if is_traced(x):  # the operator checks the ids, once they have values
        from qbench._torch import operators

        ids = ids if isinstance(ids, torch.Tensor) else torch.as_tensor(ids, device="cpu")
        return operators.experts(x, operators.shared_handle(w), ids, w._shape[1], precision)
    ids = checked_ids(ids, len(x), w)
    if not _needs_gradient(x, None, None):
        return w._storage.multiply_experts(x, ids, w._shape[1], precision)
    return Product.apply(x, w, None, ids, precision, False)


def _needs_gradient(x: Any, bias: Any, out: Any) -> bool:
    requires = (
        x.requires_grad
        or (bias is not None and bias.requires_grad)
        or (out is not None and out.requires_grad)
    )
    return (requires and torch.is_grad_enabled()) or has_dual_tensors()
