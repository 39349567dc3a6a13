"""Layers that compute what one of transformers' does, over other weights. The original may be on meta."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from qbench._torch import private
from qbench.nn import _private
from qbench.nn._modules.model_layers import (
    ClampedExperts,
    FloatExperts,
    GatedExperts,
    HalfEmbedding,
    HalfLinear,
    OwnGateExperts,
    QExperts,
    RegroupedQLinear,
    ScaledEmbedding,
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
        return HalfLinear(weight, bias, dtype)
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = weight
    layer.register_parameter("bias", bias)
    return layer


def embedding_scale(original: Any) -> Any:
    """What one of transformers' embeddings multiplies its rows by."""
    return getattr(original, "scalar_embed_scale", getattr(original, "embed_scale", 1.0))


def embedding_like(original: Any, weight: QTensor | torch.Tensor, dtype: torch.dtype) -> nn.Module:
    """`weight` is packed, 16-bit, or a Parameter, which `original` itself then takes."""
    scale = embedding_scale(original)
    if isinstance(weight, nn.Parameter):
        original.weight = weight
        if isinstance(getattr(original, "embed_scale", None), torch.Tensor):
            original.embed_scale = torch.tensor(scale, device=weight.device)
        return original
    layer = QEmbedding(weight, dtype=dtype) if isinstance(weight, QTensor) else HalfEmbedding(weight, dtype)
    layer.embed_scale, layer.padding_idx = float(scale), original.padding_idx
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
        if not _private.own_gate(original):
            return GatedExperts(gate, up, down, original.act_fn)
        weightless: Any = private.bare_copy(original, lambda child: child)
        vars(weightless)["_parameters"] = {}
        return OwnGateExperts(gate, up, down, _private.own_gate(weightless))
    parameters = [bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias) for bias in biases]
    return ClampedExperts((gate, up, down), parameters, original.alpha, original.limit)


def layer_like(original: Any, weight: Any, dtype: torch.dtype, precision: str, **options: Any) -> nn.Module:
    """Whichever of an embedding, a Linear and one projection of experts `original` is."""
    if weight.ndim == 3:
        if not isinstance(weight, QTensor):
            return FloatExperts(weight)
        experts = QExperts(weight, None, precision=precision)
        experts.scale_bits = getattr(original, "scale_bits", None)
        return experts
    if isinstance(original, nn.Embedding):
        return embedding_like(original, weight, dtype)
    return linear_over(weight, original.bias, dtype, precision, **options)


def dtype_of(layer: Any) -> torch.dtype:
    """The dtype of a layer's activations. A HalfLinear that the first release saved has none."""
    return layer._like.dtype if hasattr(layer, "_like") else torch.float32


def unpacked(layer: Any, dtype: torch.dtype) -> Any:
    """A Linear or an Embedding of ours as a float one, with the same bias."""
    if isinstance(layer, QLinear):
        values = layer.dequantize()
    elif isinstance(layer, QEmbedding):
        values = torch.as_tensor(layer.weight.dequantize(), device=layer.weight.device)
    else:
        values = layer.weight.clone()
    weight = nn.Parameter(values.to(dtype))
    if isinstance(layer, nn.Linear):
        return linear_over(weight, layer.bias, dtype, "float").train(layer.training)
    kind = nn.Embedding if layer.embed_scale == 1 else ScaledEmbedding
    embedding = kind(len(weight), weight.shape[1], layer.padding_idx, device="meta")
    embedding.weight, embedding.embed_scale = weight, layer.embed_scale
    return embedding.train(layer.training)


def replace(model: nn.Module, name: str, layer: nn.Module) -> None:
    """Put `layer` in the place of the submodule of this name, with its mode and its forward hooks."""
    parent, _, child = name.rpartition(".")
    old = model.get_submodule(name)
    private.share_hooks(old, layer)
    setattr(model.get_submodule(parent), child, layer.train(old.training))
