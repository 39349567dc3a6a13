"""What PEFT needs beyond a Linear: float weights to merge into or to train, and a count of the packed ones.

PEFT has no registry of quantized layers, and a QTensor does not know its layer. So torch tells us when one of
PEFT's wrappers adopts a layer of ours.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qbench.formats import _fitting
from qbench.nn import _peft_loading
from qbench.nn._gguf.origin import Origin
from qbench.nn._modules import kinds
from qbench.nn._modules.stand_ins import dtype_of, layer_like, replace, unpacked
from qbench.nn._pickles import stored
from qbench.nn._transformers.model_methods import frozen_weights
from qbench.tensor import QTensor, quantize

# As shares of what the adapter changed: q8_0's whole error, and what float16's takes back.
_MOST_ROUNDING, _MOST_UNDONE = 0.1, 0.05
_ROLES = {"base_layer", "original_module", "base_model", "model"}  # what PEFT calls the modules that it wraps
_UNMERGED = "_unmerged_layer"


def _adopted(parent: Any, name: str, child: Any) -> nn.Module | None:
    if name not in _ROLES or child is None or not _is_pefts(parent):
        return None
    if not (weights := frozen_weights(child)) and not Origin.kept_by(child):
        return None
    if name == "original_module":
        return _trainable(child)
    if name == "base_layer" and _is_ours(child):
        vars(parent).update(
            merge=functools.partial(merge, parent), unmerge=functools.partial(unmerge, parent)
        )
    elif name == "base_model":
        vars(parent)["get_nb_trainable_parameters"] = functools.partial(count_parameters, parent)
        if hasattr(child, "inject_adapter"):
            _peft_loading.attach_to_peft_model(parent)
        else:
            vars(parent)["add_adapter"] = functools.partial(_peft_loading.add_prompt_adapter, parent)
    elif name == "model":
        if next(child.parameters(), None) is None:  # PEFT asks a parameter for the device
            child.hf_device_map = {"": torch.device(weights[0].device)}
        if hasattr(parent, "inject_adapter"):
            _peft_loading.attach_to_tuner(parent)
    return None


def _is_pefts(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _is_ours(layer: nn.Module) -> bool:
    return kinds.is_frozen(layer) and isinstance(layer, nn.Linear | nn.Embedding)


def _trainable(module: nn.Module) -> nn.Module:
    """The module with float layers for packed ones, or `modules_to_save` would train nothing."""
    if _is_ours(module):
        return unpacked(module, dtype_of(module)).requires_grad_(False)
    for name, child in module.named_children():
        replace(module, name, _trainable(child))
    return module


@stored
def count_parameters(model: Any) -> tuple[int, int]:
    trainable, total = type(model).get_nb_trainable_parameters(model)
    return trainable, total + sum(weight.numel() for weight in frozen_weights(model))


@stored
def merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    layer = wrapper.base_layer
    if not _is_ours(layer):
        type(wrapper).merge(wrapper, *args, **kwargs)
        return
    with _in_floats(wrapper) as floats:
        before = floats.clone()
        type(wrapper).merge(wrapper, *args, **kwargs)
        after = wrapper.base_layer.weight.detach()
    if not torch.equal(before, after):
        weight = _rounded(after, after - before, may_pack=isinstance(layer.weight, QTensor))
        merged = layer_like(layer, weight, dtype_of(layer), getattr(layer, "precision", "int8"))
        vars(wrapper).setdefault(_UNMERGED, layer)
        replace(wrapper, "base_layer", merged)


@stored
def unmerge(wrapper: Any) -> None:
    """Back to the very weights that the layer had."""
    if not _is_ours(wrapper.base_layer):
        type(wrapper).unmerge(wrapper)
        return
    with _in_floats(wrapper):
        type(wrapper).unmerge(wrapper)
    if (layer := vars(wrapper).pop(_UNMERGED, None)) is not None:
        replace(wrapper, "base_layer", layer.to(wrapper.base_layer.weight.device))


@contextlib.contextmanager
def _in_floats(wrapper: Any) -> Iterator[torch.Tensor]:
    layer = wrapper.base_layer
    wrapper.base_layer = unpacked(layer, torch.float32)
    try:
        yield wrapper.base_layer.weight.requires_grad_(False)
    finally:
        wrapper.base_layer = layer


def _rounded(weight: torch.Tensor, change: torch.Tensor, *, may_pack: bool) -> QTensor | torch.Tensor:
    """In the smallest form that keeps the change. The weights' own format would round a small one away."""
    if not weight.isfinite().all():
        raise ValueError("the merged weights are not finite, so the adapter is broken")
    if may_pack and _fitting("q8_0", weight.shape[1]):
        packed = quantize(weight, "q8_0")
        if (packed - weight).norm() <= _MOST_ROUNDING * change.norm():
            return packed
    # float16's noise is harmless. What counts is the part of its error that undoes the change.
    undone = ((weight - weight.half()) * change).sum() / change.square().sum()
    return weight.half() if undone.abs() <= _MOST_UNDONE else weight


nn.modules.module.register_module_module_registration_hook(_adopted)  # type: ignore[arg-type]
