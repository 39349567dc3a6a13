"""The copy of a model that is traced: the same layers and weights, with the step's operators in them.

Attention comes in through transformers' interface, and the others as functions that a layer looks up by name.
Neither the model nor transformers is changed, since other threads may be running them.
"""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qbench._errors import import_for_models
from qbench._families.adapters.factors import StepFactors
from qbench._graph.step import MOST_COPIED
from qbench._torch import private
from qbench.nn import _private
from qbench.nn._modules import kinds
from qbench.nn._modules.model_layers import FloatExperts, HalfEmbedding, HalfLinear, ScaledQLinear
from qbench.nn._modules.stand_ins import layer_like
from qbench.nn._native import adapter, rotary
from qbench.runtime import _mixers
from qbench.runtime._decoder import Naming, Tokens
from qbench.tensor import QTensor

_ATTENTION = "qbench_step"  # in transformers' registries
# Code from elsewhere may count, print or record as it runs, which a graph would not.
_OWN_PACKAGES = ("torch", "qbench", "transformers", "kernels")  # the last decorates transformers' layers
_IDLE_OPTIONS = {"position_ids", "use_cache", "cache_position", "output_router_logits", "return_dict"}
_L2_EPSILON = 1e-6  # of the delta rule's queries and keys


class TraceableModel:
    """Called, it gives the logits, or with `is_headless` the last hidden states.

    It computes in float32, whatever the model's dtype is.
    `factors` has a low-rank change for some layers, by name. They take the place of PEFT's wrappers.
    """

    output_class: Any

    def __init__(
        self, model: Any, naming: Naming, factors: Mapping[str, StepFactors], is_headless: bool
    ) -> None:
        transformers = import_for_models("transformers")
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        transformers.AttentionMaskInterface.register(_ATTENTION, _mask)
        self._naming, self._names = naming, {module: name for name, module in model.named_modules()}
        self._factors, self._is_headless = factors, is_headless
        self._original_config, self._config = model.config, copy.copy(model.config)
        _private.set_attention(self._config, _ATTENTION)
        self._model = self._clone(model)

    def __call__(self, tokens: Tokens) -> torch.Tensor:
        self._furthest = tokens.furthest
        # With a mask, transformers does not look for sequences that are packed into one row.
        inputs = {
            "input_ids": tokens.ids,
            "position_ids": tokens.positions,
            "attention_mask": tokens.ids >= 0,
        }
        if getattr(self._config, "type_vocab_size", 0):
            inputs["token_type_ids"] = tokens.types
        # A decoder's classifier would go on to pick each text's last token, which the step does itself.
        head: Any = getattr(self._model, "score", None)
        model: Any = self._model.base_model if self._is_headless or head else self._model
        output = model.forward(**inputs, use_cache=False, return_dict=True)
        self.output_class = type(output)
        if head and not self._is_headless:
            return head(output.last_hidden_state)
        return output.last_hidden_state if self._is_headless else output.logits

    def _clone(self, module: Any) -> nn.Module:
        clone = self._plain_clone(module.base_layer if adapter.is_lora(module) else module)
        if factors := self._factors.get(name := self._names[module]):
            vars(clone)["forward"] = adapter.adapted_forward(clone, name, factors, self._naming)
        return clone

    def _plain_clone(self, module: nn.Module) -> nn.Module:
        clone = private.bare_copy(_with_float32_output(module), self._clone)
        vars(clone).pop("forward", None)
        if vars(clone).get("config") is self._original_config:
            vars(clone)["config"] = self._config
        self._name_weights(clone, f"{self._names[module]}.")
        if forward := rotary.traceable_forward(module, lambda: self._furthest) or _with_operators(clone):
            vars(clone)["forward"] = forward
        return clone

    def _name_weights(self, clone: Any, prefix: str) -> None:
        """All that a file can hold goes through `naming`. Other buffers follow from the config."""
        own, unsaved = vars(clone), private.unsaved_buffers(clone)

        def named(name: str, tensor: Any) -> Any:
            if tensor is not None and name == "scale_bits":
                return self._naming(prefix + name, tensor.view(torch.float32), torch.float32)
            if tensor is None or not tensor.is_floating_point():
                return tensor
            if name in unsaved and tensor.numel() <= MOST_COPIED:
                return tensor.float()
            # These layers widen their matrix as they go, so that it never exists in float32.
            stays = name == "weight" and isinstance(clone, HalfLinear | HalfEmbedding | FloatExperts)
            return self._naming(prefix + name, tensor, tensor.dtype if stays else torch.float32)

        private.replace_tensors(clone, named)
        if isinstance(weight := own.get("weight"), QTensor):
            self._naming(f"{prefix}weight", weight, torch.float32)
            own["_like"] = torch.empty(0)
        if isinstance(clone, ScaledQLinear):
            own["scale"] = self._naming(f"{prefix}scale", torch.tensor([clone.scale]), torch.float32)


def _with_float32_output(module: Any) -> nn.Module:
    """A layer of 16-bit parameters as one that takes and gives float32."""
    weight = private.own_parameters(module).get("weight")
    if (
        weight is None
        or weight.dtype is torch.float32
        or not kinds.is_layer(module)
        or kinds.obstacle(module)
    ):
        return module
    return module if kinds.is_conv1d(module) else layer_like(module, weight.detach(), torch.float32, "float")


def is_unpatched(function: Any) -> bool:
    """A patch may borrow a function's name, but not its globals."""
    is_own = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] in _OWN_PACKAGES
    return is_own and (not hasattr(function, "__wrapped__") or is_unpatched(function.__wrapped__))


def _with_operators(module: nn.Module) -> Callable[..., Any] | None:
    """The module's own forward, in which the names of `_FUNCTIONS` mean ours. None if it uses none."""
    own = inspect.unwrap(type(module).forward)
    if not (names := _FUNCTIONS.keys() & own.__code__.co_names & own.__globals__.keys()):
        return None
    for name in names:
        function = own.__globals__[name]  # which the package `kernels` wraps in a module
        if not is_unpatched(getattr(function, "forward", function)):
            raise ValueError(f"{name} is not transformers' own")
    scope = own.__globals__ | {name: functools.partial(_FUNCTIONS[name], module) for name in names}
    forward = types.FunctionType(own.__code__, scope, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return types.MethodType(forward, module)


def _refuse_options(operator: str, options: dict[str, Any]) -> None:
    for name, given in options.items():
        if given is not None and given is not False and name not in _IDLE_OPTIONS:
            raise ValueError(f"its {operator} takes {name}")


@dataclass(frozen=True)
class _Causal:
    """Stands for a mask."""

    window: int

    def __getitem__(self, index: tuple[slice, ...]) -> _Causal:
        """A model may take the rows of the tokens whose logits it keeps, and the copy keeps all."""
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise ValueError("it takes a part of its mask")
        return self


@dataclass(frozen=True)
class _BothWays:
    """Stands for an encoder's mask."""

    reach: int


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Causal | _BothWays:
    window, reach = local_size or 0, local_size or 8
    sees_ahead = bool(mask_function(0, 0, torch.tensor(0), torch.tensor(1)))
    for query in torch.tensor([3 * reach // 2, 3 * reach - 2]):
        # Where a mask can change: at the start, at a chunk's edges, at the window's edge and at the query.
        edges = torch.stack([0 * query, query // reach * reach, query - reach, query, query + reach])
        keys = (edges[:, None] + torch.arange(-2, 3)).clamp(min=0).flatten()
        wanted = (keys <= query) & (query - keys < (window or 3 * reach))
        wanted = (query - keys).abs() <= (window or 5 * reach) if sees_ahead else wanted
        if not torch.equal(mask_function(0, 0, query, keys).expand_as(keys), wanted):
            raise ValueError("its mask is neither causal nor a sliding window")
    return _BothWays(window) if sees_ahead else _Causal(window)


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: _Causal | _BothWays,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,  # which the mask has too
    softcap: float | None = None,
    s_aux: Any = None,
    **options: Any,
) -> tuple[Any, None]:
    _refuse_options("attention", options)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if isinstance(attention_mask, _BothWays) and not (dropout or softcap) and s_aux is None:
        return _mixers.attention_both_ways(query, key, value, scale=scale, reach=attention_mask.reach), None
    if dropout or not getattr(module, "is_causal", True) or not isinstance(attention_mask, _Causal):
        raise ValueError("its attention is not plainly causal")
    settings = {
        "layer": module.layer_idx,
        "scale": scale,
        "window": attention_mask.window,
        "softcap": softcap or 0.0,
    }
    return _mixers.attention(query, key, value, s_aux, **settings), None


def _no_mask(module: Any, **_: Any) -> None:
    """A step has no padding."""


def _convolution(
    module: Any, conv1d: Any, x: Any, cache: None, layer: int, activation: str | None = None, **options: Any
) -> Any:
    """`x` is (batch, channels, tokens)."""
    _refuse_options("convolution", options)
    y = _mixers.convolution(x.transpose(1, 2), conv1d.weight.squeeze(1), layer=layer)
    if conv1d.bias is not None:
        y = y + conv1d.bias
    if activation is not None:
        y = _private.activation(activation)(y)
    return y.transpose(1, 2)


def _delta_rule(
    module: Any,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> tuple[Any, None]:
    _refuse_options("delta rule", options)
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _L2_EPSILON) for x in (q, k))
    return _mixers.delta_rule(q * q.shape[-1] ** -0.5, k, v, g.exp(), beta, layer=module.layer_idx), None


# By transformers' names. Each takes the module that calls it, and then the original's arguments.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    _private.RECURRENT_MASK: _no_mask,
    _private.CONVOLUTION: _convolution,
    _private.DELTA_RULE: _delta_rule,
}
