"""qmatmul_experts on torch tensors, with gradients. Its arguments have passed that function's checks."""

from __future__ import annotations

from typing import Any

import torch

from qbench import _experts, _torch_ops
from qbench.tensor import QTensor


class Experts(torch.autograd.Function):
    """As for qmatmul, gradients are those of the exact product."""

    @staticmethod
    def forward(x: torch.Tensor, w: QTensor, ids: Any, precision: str) -> torch.Tensor:
        if w._storage.on_device:
            return w._storage.multiply_experts(x, torch.as_tensor(ids, device=x.device), w.shape[1])
        y = _experts.multiply(x.float().numpy(force=True), w, ids, precision)
        return torch.from_numpy(y).to(x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        _, ctx.w, ctx.ids, _ = inputs

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        w, transposed = ctx.w, _torch_ops._Transposed.apply
        total = grad.new_zeros((len(grad), w.shape[2]), dtype=torch.promote_types(grad.dtype, torch.float32))
        if not w._storage.on_device:
            for expert, tokens, places in _experts.by_expert(ctx.ids):
                part = transposed(grad[tokens, places].to(total.dtype), w[expert])
                total.index_add_(0, torch.from_numpy(tokens), part)
        else:  # every expert takes every token, since asking which are chosen would wait for the device
            ids = torch.as_tensor(ctx.ids, device=grad.device)[..., None]
            for expert in range(len(w)):
                total += transposed(torch.where(ids == expert, grad, 0).sum(1), w[expert])
        return total.to(grad.dtype), None, None, None

    @staticmethod
    def jvp(ctx: Any, x: torch.Tensor, *_: None) -> torch.Tensor:
        return Experts.apply(x, ctx.w, ctx.ids, "float")
