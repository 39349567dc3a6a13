"""qmatmul_experts on torch tensors, with gradients: called directly, or as an operator in a traced graph."""

from __future__ import annotations

from typing import Any

import torch

from qbench import _experts, _torch_ops
from qbench.nn._ops import check_loaded, weight_of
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
        return _multiply_transposed(grad, ctx.w, ctx.ids), None, None, None

    @staticmethod
    def jvp(ctx: Any, x: torch.Tensor, *_: None) -> torch.Tensor:
        return Experts.apply(x, ctx.w, ctx.ids, "float")


def _multiply_transposed(grad: torch.Tensor, w: QTensor, ids: Any) -> torch.Tensor:
    transposed = _torch_ops._Transposed.apply
    total = grad.new_zeros((len(grad), w.shape[2]), dtype=torch.promote_types(grad.dtype, torch.float32))
    if not w._storage.on_device:
        for expert, tokens, places in _experts.by_expert(ids):
            part = transposed(grad[tokens, places].to(total.dtype), w[expert])
            total.index_add_(0, torch.from_numpy(tokens), part)
    else:  # every expert takes every token, since asking which are chosen would wait for the device
        ids = torch.as_tensor(ids, device=grad.device)[..., None]
        for expert in range(len(w)):
            total += transposed(torch.where(ids == expert, grad, 0).sum(1), w[expert])
    return total.to(grad.dtype)


@torch.library.custom_op("qbench::experts", mutates_args=())
def experts(
    x: torch.Tensor, handle: torch.Tensor, ids: torch.Tensor, rows: int, precision: str
) -> torch.Tensor:
    """x[t] @ W[ids[t, j]].T, where each expert has `rows` rows."""
    with torch.no_grad():
        return _experts.qmatmul_experts(x, check_loaded(weight_of(handle)), ids, precision=precision)


@torch.library.custom_op("qbench::experts_transposed", mutates_args=())
def experts_transposed(
    grad: torch.Tensor, handle: torch.Tensor, ids: torch.Tensor, cols: int
) -> torch.Tensor:
    """The sum over j of grad[t, j] @ W[ids[t, j]], where each expert has `cols` columns."""
    w = weight_of(handle)
    with torch.no_grad():
        return _multiply_transposed(grad, w, _experts._checked_ids(ids, len(grad), w))


experts.register_fake(lambda x, handle, ids, rows, precision: x.new_empty((*ids.shape, rows)))
experts_transposed.register_fake(lambda grad, handle, ids, cols: grad.new_empty((grad.shape[0], cols)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.width = inputs[0].shape[-1]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return experts_transposed(grad, *ctx.saved_tensors, ctx.width), None, None, None, None


experts.register_autograd(_backward, setup_context=_remember)
