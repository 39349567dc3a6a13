"""Encoding a module's weights, and putting packed layers in the place of the float ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qbench._errors import blaming
from qbench.nn._modules import kinds
from qbench.nn._modules.model_layers import FloatExperts
from qbench.nn._modules.stand_ins import experts_like, layer_like, replace
from qbench.nn._packing.choice import Place
from qbench.tensor import QTensor, placeholder, quantize


def encode(place: Place, format: str, values: torch.Tensor | None = None) -> list[QTensor]:
    """Each projection in the tensor at this place, or in `values` for it."""
    with blaming(f"cannot quantize {place.label}"):
        return [
            placeholder(format, *matrix.shape)
            if matrix.is_meta
            else quantize(matrix, format).to(matrix.device)
            for matrix in kinds.matrices(place.module, place.name, values)
        ]


def install(
    model: nn.Module,
    packed: Mapping[int, Sequence[QTensor]],
    precision: str,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """`packed` is by the id of the tensor that it replaces, whose dtype is the default."""
    modules = dict(model.named_modules(remove_duplicate=False))
    new: dict[nn.Module, nn.Module] = {}
    for module in dict.fromkeys(modules.values()):
        held = {name: tensor for name, tensor in kinds.stored(module).items() if id(tensor) in packed}
        if not held:
            continue
        its_dtype = dtype or getattr(module, "_like", next(iter(held.values()))).dtype
        if kinds.is_layer(module):
            new[module] = layer_like(module, packed[id(held["weight"])][0], its_dtype, precision)
        else:
            new[module] = _experts(module, {name: packed[id(each)] for name, each in held.items()}, precision)
    for name, module in modules.items():
        if name and module in new:
            replace(model, name, new[module])
        _leave_fused_path(module)
    return new[model].train(model.training) if model in new else model


def _experts(original: Any, packed: dict[str, Sequence[QTensor]], precision: str) -> nn.Module:
    projections: list[nn.Module] = []
    for name in kinds.PROJECTIONS:
        if name in packed:
            projections += [layer_like(None, weight, torch.float32, precision) for weight in packed[name]]
        else:
            projections += [FloatExperts(each.contiguous()) for each in kinds.matrices(original, name)]
    gate, up, down = projections
    return experts_like(original, gate, up, down, kinds.expert_biases(original))


def _leave_fused_path(layer: nn.Module) -> None:
    """In inference, torch's encoder hands its layers' weights to one fused operator, unless told not to."""
    if isinstance(layer, nn.TransformerEncoderLayer):
        layer.activation_relu_or_gelu = 0
    elif isinstance(layer, nn.TransformerEncoder):
        layer.use_nested_tensor = False
