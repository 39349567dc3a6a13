"""The arguments of a call to a transformers model: what they say, and whether the step can take them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from qbench._arrays import as_numpy
from qbench._errors import import_for_models
from qbench._torch import private
from qbench.nn._native import kv_cache as _kv_cache
from qbench.nn._native.step import Step
from qbench.runtime._decoder import Tokens

EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
_INPUTS = ("input_ids", "attention_mask", "position_ids")
_KNOWN = {*_INPUTS, *_CACHE_NAMES, "cache_position", "use_cache", "logits_to_keep", "return_dict", "labels"}
_INTEGERS = (torch.int64, torch.int32)


def obstacle(model: Any, given: dict[str, Any]) -> str:
    """What it is about this call that the step cannot do; empty if there is nothing."""
    if torch.is_grad_enabled() or private.has_dual_tensors():
        return "gradients are on"
    if model.training:
        return "it is in training mode"
    if private.is_traced(given.get("input_ids")) or private.is_autocast_enabled():
        return "it is under a tracer or autocast"
    if private.has_global_hooks():
        return "torch has a global hook"
    for name, value in given.items():
        if value is not None and value is not False and name not in _KNOWN:
            return f"the call has {name}"
    if any(getattr(model.config, name, False) for name in EXTRA_OUTPUTS):
        return "its config asks for further outputs"
    if type(kept := given.get("logits_to_keep", 0)) is not int or kept < 0:
        return "logits_to_keep is no count"
    return _obstacle_in_inputs(*map(given.get, _INPUTS), cache=cache_in(given))


def cache_in(given: dict[str, Any]) -> Any:
    return next((given[name] for name in _CACHE_NAMES if given.get(name) is not None), None)


def cache_field(output: Any) -> str:
    """What this class of output calls the cache."""
    return next(name for name in _CACHE_NAMES if name in output.__dataclass_fields__)


def prepare(step: Step, cache: Any, given: dict[str, Any]) -> tuple[_kv_cache.Buffer, Tokens]:
    """The cache's buffer, with its mask set, and the step's checked inputs."""
    ids, mask, positions = (
        None if given.get(name) is None else as_numpy(given[name], name) for name in _INPUTS
    )
    assert ids is not None
    buffer, length = _kv_cache.buffer_for(cache, step.cached, *ids.shape), ids.shape[1]
    buffer.set_mask(None if mask is None else mask != 0)
    positions = buffer.length + np.arange(length) if positions is None else positions
    # In transformers, a recurrent layer takes a single token whatever its mask says.
    own_mask = 1 if mask is None or length == 1 else mask[:, -length:]
    tokens = Tokens(
        ids, *(np.broadcast_to(each, ids.shape) for each in (positions, own_mask, positions.max()))
    )
    step.check(tokens)
    return buffer, tokens


def _obstacle_in_inputs(ids: Any, mask: Any, positions: Any, *, cache: Any) -> str:
    if not (_is_matrix(ids) and ids.dtype in _INTEGERS and ids.numel()):
        return "input_ids are no matrix of integers on the CPU"
    if cache is not None and not _is_dynamic(cache):
        return "the cache is no plain DynamicCache"
    total = ids.shape[1] + _kv_cache.length_of(cache)
    if mask is not None and not (_is_matrix(mask) and mask.shape == (len(ids), total)):
        return "the attention mask is no matrix of one value for each position"
    if positions is None:
        return ""
    shapes = ((1, ids.shape[1]), ids.shape)
    if not (_is_matrix(positions) and positions.dtype in _INTEGERS and positions.shape in shapes):
        return "position_ids do not have the shape of input_ids"
    if mask is None and cache is None and (np.diff(as_numpy(positions, "position_ids")) != 1).any():
        return "position_ids may mark sequences that are packed into one row"
    return ""


def _is_matrix(value: Any) -> bool:
    return type(value) is torch.Tensor and value.ndim == 2 and value.is_cpu and private.has_own_storage(value)


def _is_dynamic(cache: Any) -> bool:
    return type(cache) is import_for_models("transformers").DynamicCache and not cache.offloading
