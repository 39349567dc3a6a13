"""Decoder layers on the static runtime. Pickles name this module, so `StaticForward` stays importable here."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_state

import qbench
from qbench.nn._model_layers import ScaledQLinear
from qbench.nn.layers import QLinear, _is_traced

# Their layers are a norm, rotary attention, a norm and an MLP, with a residual around each pair.
_MODEL_TYPES = ("llama", "qwen2", "qwen3")
# Beyond this the matmuls hide Python's time, and the runtime's slab would keep growing.
_MOST_TOKENS = 32


def obstacle(model: Any) -> str:
    """Why a model cannot be made static, if it cannot."""
    if model.config.model_type not in _MODEL_TYPES:
        return f"static=True is for {', '.join(_MODEL_TYPES)} models, not {model.config.model_type}"
    if (model.device.type, model.dtype) != ("cpu", torch.float32):
        return f"static=True is for float32 on the CPU, not {model.dtype} on {model.device}"
    return ""


def make_static(model: Any) -> Any:
    if reason := obstacle(model):
        raise ValueError(reason)
    for layer in model.model.layers:
        layer.forward = StaticForward(layer)
        layer.forward.refresh()
    return model


class StaticForward:
    """A layer's `forward` as two native calls, one on each side of transformers' cache and attention.

    Whenever that would not do what the layer's own `forward` does, this calls that instead.
    """

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._compiled: tuple[list[nn.Module], list[Any], Any] = ([], [None], None)

    def __reduce__(self) -> tuple[Any, ...]:
        return StaticForward, (self._layer,)

    def __call__(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        if args or not _suits(hidden_states) or not (halves := self.refresh()):
            return type(layer).forward(layer, hidden_states, *args, **kwargs)
        attention, (before, after) = layer.self_attn, halves
        batch, length, width = hidden_states.shape
        x = hidden_states.reshape(-1, width)
        cos, sin = kwargs.pop("position_embeddings")
        if batch * length > 1:
            cos, sin = (part.expand(batch, -1, -1).reshape(batch * length, 1, -1) for part in (cos, sin))
        heads = before(x, cos, sin)  # each (tokens, heads, 1, size)
        if length > 1:
            heads = [part.view(batch, length, -1, attention.head_dim).transpose(1, 2) for part in heads]
        query, key, value = heads
        # Versions of transformers differ in the cache's name, and in whether it is told the positions.
        positions = [{"cache_position": kwargs["cache_position"]}] if "cache_position" in kwargs else []
        for cache in (kwargs.pop("past_key_values", None), kwargs.pop("cache", None)):
            if cache is not None:
                key, value = cache.update(key, value, attention.layer_idx, *positions)
        source = sys.modules[type(attention).__module__]
        attend = source.ALL_ATTENTION_FUNCTIONS.get(
            attention.config._attn_implementation, source.eager_attention_forward
        )
        if "sliding_window" in attention.__dict__:
            kwargs["sliding_window"] = attention.sliding_window
        mask = kwargs.pop("attention_mask", None)
        mixed, _ = attend(
            attention, query, key, value, mask, dropout=0.0, scaling=attention.scaling, **kwargs
        )
        return after(x, mixed.reshape(batch * length, -1)).view(batch, length, width)

    def refresh(self) -> Any:
        """The two graphs for the layer as it is now, or None if it cannot have any."""
        modules, state, halves = self._compiled
        if _state_of(modules) != state:
            modules = list(self._layer.modules())
            halves = _compile(self._layer, modules)
            self._compiled = (modules, _state_of(modules), halves)
        return halves


def _suits(x: torch.Tensor) -> bool:
    return not (
        _is_traced(x)
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or x.dtype is not torch.float32
        or not x.is_cpu
        or not 0 < x.shape[0] * x.shape[1] <= _MOST_TOKENS
        or module_state._global_forward_hooks
        or module_state._global_forward_pre_hooks
    )


def _state_of(modules: list[nn.Module]) -> list[Any]:
    """Whatever a graph has built in, and a user may change."""
    state: list[Any] = []
    for module in modules:
        own = module.__dict__
        state += (own["training"], own.get("weight"), own.get("precision"), *own["_modules"].values())
        state += (len(own["_forward_hooks"]), len(own["_forward_pre_hooks"]))
        for parameter in own["_parameters"].values():
            if parameter is not None:
                state += (parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version)
    return state


def _compile(layer: Any, modules: list[nn.Module]) -> Any:
    attention, config = layer.self_attn, layer.self_attn.config
    source = sys.modules[type(attention).__module__]
    for module in modules[1:]:
        # The graphs would skip hooks, copy float weights, and miss what an adapter or a shard does.
        is_stock = type(module).__module__.startswith(("transformers.", nn.SiLU.__module__))
        if module.training or module._forward_hooks or module._forward_pre_hooks:
            return None
        if not (is_stock or type(module) in (QLinear, ScaledQLinear)):
            return None
    if any(parameter.dtype is not torch.float32 or not parameter.is_cpu for parameter in layer.parameters()):
        return None
    size = attention.head_dim

    def before(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
        normed = layer.input_layernorm(x)
        query, key, value = (
            getattr(attention, f"{role}_proj")(normed).view(x.shape[0], -1, 1, size) for role in "qkv"
        )
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        return *source.apply_rotary_pos_emb(query, key, cos, sin), value

    def after(x: torch.Tensor, mixed: torch.Tensor) -> torch.Tensor:
        x = x + attention.o_proj(mixed)
        return x + layer.mlp(layer.post_attention_layernorm(x))

    x, angles, mixed = (
        torch.ones(1, *shape, dtype=torch.float32, device="cpu")
        for shape in ([config.hidden_size], [1, size], [attention.o_proj.in_features])
    )
    return qbench.runtime.compile(before, (x, angles, angles)), qbench.runtime.compile(after, (x, mixed))
