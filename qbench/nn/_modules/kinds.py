"""Which modules a packed layer can stand for, and where their matrices lie."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from qbench import _families
from qbench._torch import private
from qbench.nn._modules.model_layers import FloatExperts, HalfEmbedding, HalfLinear, ScaledEmbedding
from qbench.nn.layers import _PackedModule

_LAYERS = (nn.Linear, nn.Embedding, HalfLinear, HalfEmbedding, ScaledEmbedding, FloatExperts)
# Each tensor of transformers' experts, and the projections in it.
PROJECTIONS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_BIASES = tuple(f"{name}_bias" for name in PROJECTIONS)


def stored(module: nn.Module) -> dict[str, Any]:
    tensors = {**private.own_parameters(module), **private.own_buffers(module)}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def is_frozen(module: nn.Module) -> bool:
    """Whether it is a layer of ours, whose weight is not a Parameter."""
    return isinstance(module, _PackedModule | HalfLinear | HalfEmbedding | FloatExperts)


def _is_named(module: nn.Module, ending: str) -> bool:
    return type(module).__name__.endswith(ending) and type(module).__module__.startswith("transformers.")


def is_known_language_model(model: nn.Module) -> bool:
    return bool(_families.of_module(model)) and type(model).__name__.endswith("ForCausalLM")


def native_part(model: Any) -> Any:
    """What a step can stand for: a language model, any encoder, or a decoder that predicts no tokens."""
    if is_known_language_model(model):
        return model
    family = _families.of_module(model)
    if family and (family.is_embedder or model.base_model is model or _is_named(model, "Classification")):
        return model.base_model
    return None


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a Linear whose weight is transposed."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_layer(module: nn.Module) -> bool:
    """Whether it has one float matrix, `weight`."""
    return (isinstance(module, _LAYERS) and not isinstance(module, _PackedModule)) or is_conv1d(module)


def is_experts(module: Any) -> bool:
    """Whether it is transformers' usual module of gated experts. Of those with biases, gpt-oss's alone."""
    if not getattr(module, "has_gate", False) or list(nn.ModuleList(module.children()).parameters()):
        return False
    if _is_named(module, "GptOssExperts"):
        return set(stored(module)) == {*PROJECTIONS, *_BIASES}
    is_plain = module.is_concatenated and not getattr(module, "has_post_expert_norm", False)
    return is_plain and set(stored(module)) == set(PROJECTIONS)


def obstacle(layer: nn.Module) -> str | None:
    """Why a packed layer would compute something else."""
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads the weight itself"
    if "weight" not in stored(layer) or nn.parameter.is_lazy(stored(layer)["weight"]):
        return "the weight is computed"
    is_scaled = _is_named(layer, "ScaledWordEmbedding") and list(private.own_parameters(layer)) == ["weight"]
    is_plain = type(layer).forward in [kind.forward for kind in _LAYERS] or _is_named(layer, "FalconLinear")
    if not (is_plain or is_scaled or is_conv1d(layer)):
        return "the layer has a forward of its own"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites the weight"
    return None


def matrices(module: Any, name: str, values: torch.Tensor | None = None) -> list[torch.Tensor]:
    """The module's tensor of this name, or `values` for it, as a (..., rows, cols) for each projection."""
    values = (getattr(module, name) if values is None else values).detach()
    if name == "weight":
        return [values.T if is_conv1d(module) else values]
    return _split(module, name, values.mT if module.is_transposed else values)


def expert_biases(experts: Any) -> list[torch.Tensor] | None:
    if not experts.has_bias:
        return None
    parts = (_split(experts, name, getattr(experts, f"{name}_bias").detach()) for name in PROJECTIONS)
    return [bias.clone(memory_format=torch.contiguous_format) for biases in parts for bias in biases]


def _split(experts: Any, name: str, values: torch.Tensor) -> list[torch.Tensor]:
    if len(PROJECTIONS[name]) == 1:
        return [values]
    return list(values.chunk(2, 1)) if experts.is_concatenated else [values[:, ::2], values[:, 1::2]]
