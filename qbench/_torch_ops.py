"""qmatmul on torch tensors, with gradients. Its arguments have passed `ops.qmatmul`'s checks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from qbench._dispatch import plan_for
from qbench.tensor import QTensor

# The backward pass decodes this many weights at a time, so that the float matrix never exists.
_BACKWARD_CHUNK_WEIGHTS = 1 << 22


def is_traced(x: Any) -> bool:
    """Whether something records operators, and so has to see ours. Otherwise the dispatcher is skipped."""
    return bool(
        is_dynamo_compiling()
        or (type(x) is not torch.Tensor and isinstance(x, torch.fx.Proxy))
        or _len_torch_dispatch_stack()
        or _is_tracing()
    )


def qmatmul(x: torch.Tensor, w: QTensor, bias: Any, out: torch.Tensor | None, precision: str) -> torch.Tensor:
    if isinstance(bias, np.ndarray):
        bias = torch.from_numpy(bias.astype(np.float32))
    if is_traced(x):
        from qbench.nn import _ops

        y = _ops.linear(x, _ops.shared_handle(w), bias, w._shape[0], precision)
        return y if out is None else out.copy_(y)
    tracked, on_device = forward_ad._current_level >= 0, w._storage.on_device
    for name, tensor in (("x", x), ("bias", bias), ("out", out)):
        if tensor is not None:
            if tensor.device != w._storage.matrix.data.device if on_device else not tensor.is_cpu:
                raise ValueError(f"{name} is on {tensor.device}, but w is on {w.device}")
            tracked = tracked or (tensor.requires_grad and torch.is_grad_enabled())
    if not tracked:
        return multiply(x, w, bias, out, precision)
    if out is not None:
        raise ValueError(
            "out cannot be used when a gradient is required; leave it out, or use torch.no_grad()"
        )
    return _Linear.apply(x, bias, w, precision)


def multiply(
    x: torch.Tensor, w: QTensor, bias: torch.Tensor | None, out: torch.Tensor | None, precision: str
) -> torch.Tensor:
    if w._storage.on_device:
        return w._storage.multiply(x, bias, out)
    (rows, cols), dtype = w._shape, x.dtype
    in_place = out is not None and dtype is torch.float32 and out.is_contiguous() and not out.is_neg()
    *leading, _ = x.shape
    if out is not None and in_place:
        y = out
    elif dtype is torch.float32:
        y = x.new_empty(*leading, rows)  # a list or a keyword would double its cost
    else:
        y = x.new_empty(*leading, rows, dtype=torch.float32)
    if rows and (tokens := math.prod(leading)):
        x, bias = _plain(x), None if bias is None else _plain(bias)
        panels = w._storage.panels()
        plan = plan_for(panels, tokens, precision)
        plan.run(panels.address, x.data_ptr(), 4 * cols, y.data_ptr(), 0 if bias is None else bias.data_ptr())
    if out is None:
        return y if dtype is torch.float32 else y.to(dtype)
    if not in_place:
        return out.copy_(y)
    torch.autograd.graph.increment_version(out)
    return out


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous float32 whose memory holds its values."""
    if tensor.dtype is not torch.float32 or not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.float().resolve_neg().contiguous()
    if not tensor.data_ptr():
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own; pass a plain tensor")
    return tensor


def multiply_transposed(grad: torch.Tensor, w: QTensor) -> torch.Tensor:
    """grad @ W, summed in float32."""
    if w._storage.on_device:
        return w._storage.multiply_transposed(grad)
    rows, cols = w._shape
    flat = grad.reshape(grad.shape[:-1].numel(), rows).float()
    total = flat.new_zeros((len(flat), cols))
    step = max(1, _BACKWARD_CHUNK_WEIGHTS // cols)
    for start in range(0, rows, step):
        chunk = slice(start, min(start + step, rows))
        total.addmm_(flat[:, chunk], torch.from_numpy(w._storage.dequantize(chunk)))
    return total.reshape(*grad.shape[:-1], cols).to(grad.dtype)


class _Linear(torch.autograd.Function):
    """Gradients are those of the exact product: they pass straight through the rounding of x."""

    @staticmethod
    def forward(x: torch.Tensor, bias: torch.Tensor | None, w: QTensor, precision: str) -> torch.Tensor:
        return multiply(x, w, bias, None, precision)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.w = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_x = _Transposed.apply(grad, ctx.w) if ctx.needs_input_grad[0] else None
        for_bias = grad.sum_to_size(grad.shape[-1:]) if ctx.needs_input_grad[1] else None
        return for_x, for_bias, None, None

    @staticmethod
    def jvp(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, *_: None) -> torch.Tensor:
        return _Linear.apply(x, bias, ctx.w, "float")


class _Transposed(torch.autograd.Function):
    """The backward pass as a function of its own, so that it has a gradient in turn."""

    @staticmethod
    def forward(grad: torch.Tensor, w: QTensor) -> torch.Tensor:
        return multiply_transposed(grad, w)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.w = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Linear.apply(grad, None, ctx.w, "float"), None
