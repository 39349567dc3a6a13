"""The one autograd rule. Every product is linear in x, so its gradient is the transposed product.

Gradients are those of the exact product: they pass straight through the quantization of x.
"""

from __future__ import annotations

from typing import Any

import torch

from qbench._checks import checked_ids
from qbench.tensor import QTensor


def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """For a product of (x, weights, bias or a constant, constants), which has set `ctx.transposed`."""
    for_x, _, for_bias, *constants = ctx.needs_input_grad
    return (
        ctx.transposed(grad, *ctx.saved_tensors) if for_x else None,
        None,
        grad.sum_to_size(grad.shape[-1:]) if for_bias else None,
        *[None] * len(constants),
    )


class Opaque:
    """Hides a QTensor from torch.func, which would hand the whole product to its `__torch_function__`."""

    __slots__ = ("w",)

    def __init__(self, w: QTensor) -> None:
        self.w = w


class Product(torch.autograd.Function):
    """By a matrix, or with `ids` by experts. Unlike an operator, it serves forward mode and torch.func."""

    @staticmethod
    def forward(
        x: torch.Tensor, weights: Opaque, bias: Any, ids: Any, precision: str, transposed: bool
    ) -> torch.Tensor:
        w, storage = weights.w, weights.w._storage
        if ids is None:
            return (
                storage.multiply_transposed(x) if transposed else storage.multiply(x, bias, None, precision)
            )
        if isinstance(ids, torch.Tensor):
            ids = checked_ids(ids, len(x), w)
        if transposed:
            return storage.multiply_experts_transposed(x, ids, w.shape[1])
        return storage.multiply_experts(x, ids, w.shape[1], precision)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        _, w, _, ids, _, transposed = inputs
        ctx.exact = lambda x, bias: Product.apply(x, w, bias, ids, "float", transposed)
        ctx.transposed = lambda grad: Product.apply(grad, w, None, ids, "float", not transposed)

    backward = staticmethod(backward)

    @staticmethod
    def jvp(ctx: Any, x: torch.Tensor, _: None, bias: torch.Tensor | None, *constants: None) -> torch.Tensor:
        return ctx.exact(x, bias)

    @staticmethod
    def vmap(
        info: Any, dims: tuple[Any, ...], x: torch.Tensor, w: Opaque, bias: Any, ids: Any, *options: Any
    ) -> tuple[torch.Tensor, int]:
        """The batch becomes further tokens of one product."""

        def batched(tensor: torch.Tensor, dim: int | None) -> torch.Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        x = batched(x, dims[0])
        if ids is not None:
            ids = batched(torch.as_tensor(ids), dims[3]).flatten(0, 1)
            return Product.apply(x.flatten(0, 1), w, None, ids, *options).unflatten(0, x.shape[:2]), 0
        if dims[2] is None:
            return Product.apply(x, w, bias, None, *options), 0
        y = Product.apply(x, w, None, None, *options)
        return (y.movedim(0, -2) + batched(bias, dims[2])).to(y.dtype), y.ndim - 2
