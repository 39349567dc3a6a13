"""Layers that compute what one of transformers' does, over other weights. The original may be on meta."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from qbench.nn._model_layers import (
    ClampedExperts,
    GatedExperts,
    HalfEmbedding,
    HalfLinear,
    RegroupedQLinear,
    ScaledQLinear,
)
from qbench.nn.layers import QEmbedding, QLinear
from qbench.tensor import QTensor


def linear_over(
    weight: QTensor | torch.Tensor,
    bias: nn.Parameter | None,
    dtype: torch.dtype,
    precision: str,
    *,
    scale: float | None = None,
    groups: Sequence[int] | None = None,
) -> nn.Module:
    """`weight` is packed, 16-bit or a Parameter. Only a packed one can have a `scale` or `groups`."""
    options: dict[str, Any] = {"precision": precision, "dtype": dtype}
    if isinstance(weight, QTensor):
        if scale is not None and groups:
            raise ValueError("weights cannot have both a scale and regrouped columns")
        if scale is not None:
            return ScaledQLinear(weight, bias, scale, **options)
        return (
            RegroupedQLinear(weight, bias, groups, **options) if groups else QLinear(weight, bias, **options)
        )
    if not isinstance(weight, nn.Parameter):
        return HalfLinear(weight, bias)
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = weight
    layer.register_parameter("bias", bias)
    return layer


def embedding_like(original: Any, weight: QTensor | torch.Tensor, dtype: torch.dtype) -> nn.Module:
    """`weight` is packed, 16-bit, or a Parameter, which `original` itself then takes."""
    scale = getattr(original, "scalar_embed_scale", getattr(original, "embed_scale", 1.0))
    if isinstance(weight, nn.Parameter):
        original.weight = weight
        if isinstance(getattr(original, "embed_scale", None), torch.Tensor):
            original.embed_scale = torch.tensor(scale, device=weight.device)
        return original
    layer = QEmbedding(weight, dtype=dtype) if isinstance(weight, QTensor) else HalfEmbedding(weight, dtype)
    layer.embed_scale = float(scale)
    return layer


def experts_like(
    original: Any,
    gate: nn.Module,
    up: nn.Module,
    down: nn.Module,
    biases: Sequence[torch.Tensor] | None = None,
) -> nn.Module:
    """The projections are QExperts or FloatExperts. `biases` has an (experts, rows) for each of them."""
    if (biases is not None) != hasattr(original, "down_proj_bias"):
        raise ValueError(f"{type(original).__name__} {'needs' if biases is None else 'takes no'} biases")
    if biases is None:
        return GatedExperts(gate, up, down, original.act_fn)
    parameters = [bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias) for bias in biases]
    return ClampedExperts((gate, up, down), parameters, original.alpha, original.limit)
