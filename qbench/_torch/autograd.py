"""The one autograd rule. Every product is linear in x, so its gradient is the transposed product.

Gradients are those of the exact product: they pass straight through the quantization of x.
"""

from __future__ import annotations

from typing import Any

import torch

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


class Product(torch.autograd.Function):
    """By a matrix, or with `ids` by experts. Unlike an operator, it serves forward mode and torch.func."""

    @staticmethod
    def forward(
        x: torch.Tensor, w: QTensor, bias: Any, ids: Any, precision: str, transposed: bool
    ) -> torch.Tensor:
        storage = w._storage
        if ids is None:
            return (
                storage.multiply_transposed(x) if transposed else storage.multiply(x, bias, None, precision)
            )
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
