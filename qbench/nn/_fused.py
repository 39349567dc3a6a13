"""Decoder layers that, in inference on the CPU, run as two native calls with the attention between them.

A layer is some 60 torch operators, and the weights push Python out of the caches between any two. The
runtime compiles the layer's own modules, so the result is theirs, up to the order of sums.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from qbench import runtime
from qbench._errors import import_for_models
from qbench._torch import private
from qbench._torch.private import is_traced
from qbench.nn._model_layers import ScaledQLinear
from qbench.nn.layers import QLinear

_MOST_TOKENS = 512  # in one call, since the runtime keeps the memory of its largest
_OWN_PACKAGES = ("transformers.", "kernels.")  # transformers decorates its attention with the latter
_sdpa, _DynamicCache = (
    import_for_models("transformers").AttentionInterface()["sdpa"],
    import_for_models("transformers").DynamicCache,
)


def fuse(layer: Any) -> None:
    """Give a Llama-like decoder layer the fused forward, if all its projections are packed."""
    if _has_plain_parts(layer):
        layer.__class__ = _fused_class(layer.__class__)


@functools.cache
def _fused_class(base: Any) -> Any:
    def forward(self: Any, hidden_states: torch.Tensor, *more: Any, **options: Any) -> torch.Tensor:
        if not more and not is_traced(hidden_states):
            result = _try_fused_forward(self, hidden_states, options)
            if result is not None:
                return result
        return base.forward(self, hidden_states, *more, **options)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return (
            new_layer,
            (base,),
            {key: value for key, value in self.__getstate__().items() if key != "_halves"},
        )

    # transformers knows a layer by its class's name.
    members = {"forward": forward, "__reduce_ex__": reduce, "_halves": None, "_unfused": base}
    return type(base.__name__, (base,), members)


def new_layer(base: Any) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_fused_class(base))


def _has_plain_parts(layer: Any) -> bool:
    """No adapter, shard, hook or patch, any of which has to see each call."""
    homes = (type(layer.self_attn).__module__, "transformers.activations", nn.SiLU.__module__)
    if not homes[0].startswith("transformers."):
        return False
    for name, part in list(layer.named_modules())[1:]:
        if name.endswith("_proj"):
            is_known = type(part) in (QLinear, ScaledQLinear) and part.weight.device == "cpu"
        else:
            is_known = type(part).__module__ in homes
        if not is_known or part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part):
            return False
    return all(type(p) is nn.Parameter and p.is_cpu and p.dtype is torch.float32 for p in layer.parameters())


def _is_unpatched(forward: Any) -> bool:
    """Whether this is transformers' own code. A patch may borrow its name, but not its globals."""
    is_own = getattr(forward, "__globals__", {}).get("__name__", "").startswith(_OWN_PACKAGES)
    return is_own and (not hasattr(forward, "__wrapped__") or _is_unpatched(forward.__wrapped__))


def _try_fused_forward(layer: Any, x: torch.Tensor, options: dict[str, Any]) -> torch.Tensor | None:
    halves = layer._halves
    if halves is not None and not halves.are_current():
        halves = layer._halves = None  # they would keep old weights alive
    cache = options.get("cache", options.get("past_key_values"))  # transformers has renamed it
    if (
        torch.is_grad_enabled()
        or layer.training
        or type(x) is not torch.Tensor
        or x.dtype is not torch.float32
        or not x.is_cpu
        or not x.numel()
        or private.is_autocast_enabled()
        or private.has_dual_tensors()
        or private.has_global_hooks()
        or not (cache is None or type(cache) is _DynamicCache)
        or options.get("position_embeddings") is None
        or options.get("is_causal") is not None
    ):
        return None
    if halves is None:
        halves = layer._halves = _Halves(layer)
    return halves.run(x, options["position_embeddings"], options.get("attention_mask"), cache)


class _Halves:
    """A layer compiled as it is now, and what tells whether it still is so."""

    def __init__(self, layer: Any) -> None:
        parts = [part for part in layer.modules() if part is not layer]
        self._tables = [layer._modules, *map(vars, parts)]
        for part in parts:
            self._tables += part._modules, part._parameters, part._forward_hooks, part._forward_pre_hooks
        self._saved_tables = [table.copy() for table in self._tables]
        self._parts, self._base = parts, layer._unfused
        self._saved_forwards = self._forwards()
        self._attention: Any = getattr(layer, "self_attn", None)
        # The halves stand for these two functions, and trace all others.
        replaced = (self._base.forward, getattr(type(self._attention), "forward", None))
        self._is_compiled = all(map(_is_unpatched, replaced)) and _has_plain_parts(layer)
        self._parameters = list(layer.parameters()) if self._is_compiled else []
        self._arrays = [parameter.detach().numpy() for parameter in self._parameters]
        self._saved_places, self._saved_values = self._places(), self._values()
        if self._is_compiled:
            try:
                self._before, self._after = _compile(layer)
            except ValueError:  # such as an activation that the runtime lacks
                self._is_compiled = False

    def _forwards(self) -> list[Any]:
        return [self._base.forward, *[type(part).forward for part in self._parts]]

    def _places(self) -> list[Any]:
        return [(parameter.data_ptr(), parameter.stride()) for parameter in self._parameters]

    def _values(self) -> list[bytes]:
        # The bytes themselves, since a write through `.data` leaves no other trace.
        return [array.tobytes() for array in self._arrays]

    def are_current(self) -> bool:
        try:
            return (
                self._tables == self._saved_tables
                and self._forwards() == self._saved_forwards
                # Before the values: once a parameter has moved, its array may look into freed memory.
                and self._places() == self._saved_places
                and self._values() == self._saved_values
            )
        except RuntimeError:  # a tensor was replaced, and two tensors do not compare as one truth value
            return False

    def run(self, x: torch.Tensor, cos_sin: Any, mask: Any, cache: Any) -> torch.Tensor | None:
        attention = self._attention
        if not self._is_compiled or attention.config._attn_implementation != "sdpa":
            return None
        batch, length, width = x.shape
        if batch * length == 1:  # the shapes are the example's, and each further operator would show
            q, k, v = self._before(x, *cos_sin)
        else:
            x, cos, sin = (
                each.expand(batch, length, -1).reshape(batch * length, 1, -1) for each in (x, *cos_sin)
            )
            q, k, v = (
                each.view(batch, length, -1, attention.head_dim).transpose(1, 2)
                for each in _in_parts(self._before, x, cos, sin)
            )
        if cache is not None:
            k, v = cache.update(k, v, attention.layer_idx)
        if batch * length == 1 and mask is None:
            return self._after(x, F.scaled_dot_product_attention(q, k, v, scale=attention.scaling))[0]
        q = q.reshape(batch, -1, length, attention.head_dim)
        mixed = _sdpa(attention, q, k, v, mask, scaling=attention.scaling)[0]
        mixed = mixed.view(batch * length, k.shape[1], -1, attention.head_dim)
        return _in_parts(self._after, x, mixed)[0].view(batch, length, width)


def _compile(layer: Any) -> tuple[runtime.Compiled, runtime.Compiled]:
    """Both take a batch of single tokens. Query heads are grouped by the key-value head that they share."""
    attention, size = layer.self_attn, layer.self_attn.head_dim
    groups, width = attention.k_proj.out_features // size, attention.k_proj.in_features
    heads = attention.q_proj.out_features // size
    rotate = sys.modules[type(attention).__module__].apply_rotary_pos_emb

    def before(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x = layer.input_layernorm(x)
        q = attention.q_proj(x).view(-1, groups, heads // groups, size)
        k, v = (project(x).view(-1, groups, 1, size) for project in (attention.k_proj, attention.v_proj))
        if hasattr(attention, "q_norm"):
            q, k = attention.q_norm(q), attention.k_norm(k)
        return *rotate(q, k, cos, sin), v

    def after(x: torch.Tensor, mixed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x = x + attention.o_proj(mixed.reshape(-1, 1, heads * size))
        return (x + layer.mlp(layer.post_attention_layernorm(x)),)

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(1, *shape, dtype=torch.float32, device="cpu")

    return (
        runtime.compile(before, (zeros(1, width), zeros(1, size), zeros(1, size))),
        runtime.compile(after, (zeros(1, width), zeros(groups, heads // groups, size))),
    )


def _in_parts(half: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    if len(inputs[0]) <= _MOST_TOKENS:
        return half(*inputs)
    parts = map(half, *(each.split(_MOST_TOKENS) for each in inputs))
    return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]
