"""A LoRA adapter in a native step. The graph has room for its factors, and is told their values later.

So training, choosing or disabling an adapter needs no new capture.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from qbench._arrays import as_numpy
from qbench._families.adapters.factors import Factors, StepFactors
from qbench._torch import private
from qbench.nn._modules.stand_ins import embedding_scale
from qbench.runtime._decoder import Naming
from qbench.runtime._decoder_operators import low_rank

_PLAIN_LAYERS = (nn.Identity, nn.Dropout, nn.Linear)


def is_lora(module: nn.Module) -> bool:
    """Whether it is PEFT's wrapper of a Linear or an Embedding. A subclass may compute anything."""
    layers = sys.modules.get("peft.tuners.lora.layer")
    return layers is not None and type(module) in (layers.Linear, layers.Embedding)


def base_modules(module: Any, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but without what a LoRA wrapper has beside its layer."""
    yield name, module
    for key, child in [("base_layer", module.base_layer)] if is_lora(module) else module.named_children():
        yield from base_modules(child, f"{name}.{key}".lstrip("."))


def active_names(wrapper: Any) -> list[str]:
    """The adapters that the wrapper's forward would add now."""
    if wrapper.merged and wrapper.disable_adapters:
        wrapper.unmerge()  # as its forward does
    is_off = wrapper.merged or wrapper.disable_adapters
    return [] if is_off else [name for name in wrapper.active_adapters if name in wrapper.r]


def step_obstacle(wrapper: Any) -> str:
    """Why a step would not compute what the wrapper does; empty if it would."""
    names, children = active_names(wrapper), private.children(wrapper)
    for group in ("lora_dropout", "lora_A", "lora_B"):
        for layer in filter(None, map(private.children(children[group]).get, names)):
            if type(layer) is nn.Dropout and layer.training:
                return "its adapter's dropout is in training mode"
            if type(layer) not in _PLAIN_LAYERS or private.forward_hooks(layer) or "forward" in vars(layer):
                return f"its adapter's {group} has a hook or a forward of its own"
    for name in names:
        if variant := wrapper.lora_variant.get(name):
            return f"its adapter is not plain LoRA, but a {type(variant).__name__}"
        if wrapper.lora_bias.get(name):
            return "its adapter has lora_bias"
    return ""


def factors_of(wrapper: Any, name: str) -> Factors:
    groups = private.children(wrapper)  # a module's attributes are slow, and every call of a model comes here
    if name in (linears := groups["lora_A"]):
        a, b = linears[name].weight, groups["lora_B"][name].weight
    else:
        a, b = groups["lora_embedding_A"][name], groups["lora_embedding_B"][name]
    a, b = as_numpy(a, "lora_A"), as_numpy(b, "lora_B")
    return Factors(a, b, float(wrapper.scaling[name]), is_embedding=name not in linears)


class LiveAdapter:
    """A step's copy of the factors of a PEFT model. Each layer has room for any one of its adapters."""

    def __init__(self, model: nn.Module, precision: str) -> None:
        self._wrappers: dict[str, Any] = {name: each for name, each in base_modules(model) if is_lora(each)}
        self._seen: dict[str, list[tuple[Any, Any, float]]] = {}
        self.factors: dict[str, StepFactors] = {}
        for name, wrapper in self._wrappers.items():
            if reason := step_obstacle(wrapper):
                raise ValueError(reason)
            together = sum(wrapper.r[each] for each in active_names(wrapper))
            self.factors[name] = room_for(
                wrapper.base_layer, max(1, together, *wrapper.r.values()), precision
            )
        self.follow()

    def follow(self) -> bool:
        """Take over what has changed. False if there is no room for it."""
        for name, wrapper in self._wrappers.items():
            changes = [factors_of(wrapper, each) for each in active_names(wrapper)]
            if sum(each.rank for each in changes) > len(self.factors[name].scales):
                return False
            # The bytes themselves, since a write through `.data` leaves no other trace. A bytearray compares
            # itself with an array's memory, and makes no copy.
            values = [(_bytes(a), _bytes(b), scale) for a, b, scale, _ in changes]
            if self._seen.get(name) != values:
                self._seen.pop(name, None)  # in case this is interrupted
                self.factors[name].fill(changes)
                self._seen[name] = [(bytearray(a), bytearray(b), scale) for a, b, scale in values]
        return True


def _bytes(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data


def room_for(layer: Any, rank: int, precision: str) -> StepFactors:
    if isinstance(layer, nn.Embedding):
        return StepFactors.zeros(
            rank, layer.num_embeddings, layer.embedding_dim, precision, is_embedding=True
        )
    if not isinstance(layer, nn.Linear):
        raise ValueError(f"its adapter changes a {type(layer).__name__}, which is not a linear layer")
    return StepFactors.zeros(rank, layer.in_features, layer.out_features, precision, is_embedding=False)


def adapted_forward(layer: Any, name: str, factors: StepFactors, naming: Naming) -> Callable[[Any], Any]:
    """For a copy that is traced."""
    forward, tensors = (
        layer.forward,
        {key: torch.from_numpy(each) for key, each in factors.named(name).items()},
    )
    a, b, scales = (naming(key, tensor, tensor.dtype) for key, tensor in tensors.items())
    if isinstance(layer, nn.Embedding):
        return lambda ids: (
            forward(ids) + F.linear(F.embedding(ids, a) * scales, b) * float(embedding_scale(layer))
        )
    # The change comes first, since it is one item, around which threads can share out the product.
    return lambda x: low_rank(x, a, b, scales, layer.out_features) + forward(x)
