"""The arguments of a call to a transformers model: what they say, and whether the step can take them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from qbench._arrays import as_numpy
from qbench._decoding.runner import Feed
from qbench._errors import import_for_models
from qbench._torch import private
from qbench.nn._native import kv_cache, lending
from qbench.nn._native.kv_cache import Rows
from qbench.nn._native.step import Step

EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
_INPUTS = ("input_ids", "attention_mask", "position_ids")
_KNOWN = {*_INPUTS, *_CACHE_NAMES, "cache_position", "use_cache", "logits_to_keep", "return_dict", "labels"}
_KNOWN.add("tokenizer")  # which transformers' loops pass on, and no model reads
_INTEGERS = (torch.int64, torch.int32)
_IGNORED_LABEL = -100


def other_purpose(model: Any, given: dict[str, Any]) -> str:
    """Why the caller cannot have expected the step; empty if they can."""
    if model.training:
        return "it is in training mode"
    if private.is_traced(ids := given.get("input_ids")) or private.is_transformed():
        return "it is under a tracer"
    inputs = given.get("inputs_embeds") if ids is None else ids
    return "" if getattr(inputs, "is_cpu", True) else "it is not on the CPU"


def obstacle(model: Any, given: dict[str, Any]) -> str:
    """What it is about this call that the step cannot do; empty if there is nothing."""
    if torch.is_grad_enabled() or private.has_dual_tensors():
        return "gradients are on"
    if private.is_autocast_enabled():
        return "it is under autocast"
    if private.has_global_hooks():
        return "torch has a global hook"
    for name, value in given.items():
        if value is not None and value is not False and name not in _KNOWN:
            return f"the call has {name}"
    if any(getattr(model.config, name, False) for name in EXTRA_OUTPUTS):
        return "its config asks for further outputs"
    if type(kept := given.get("logits_to_keep", 0)) is not int or kept < 0:
        return "logits_to_keep is not a count"
    return _obstacle_in_inputs(*map(given.get, _INPUTS), cache=cache_in(given))


def cache_in(given: dict[str, Any]) -> Any:
    return next((given[name] for name in _CACHE_NAMES if given.get(name) is not None), None)


def cache_field(output: Any) -> str:
    """What this class of output calls the cache."""
    return next(name for name in _CACHE_NAMES if name in output.__dataclass_fields__)


def obstacle_for(step: Step, given: dict[str, Any], more: int) -> str:
    """As `obstacle`, for what depends on the step. The caller will append up to `more` tokens."""
    if (cache := cache_in(given)) is not None and (reason := kv_cache.obstacle(step, cache)):
        return reason
    if given.get("attention_mask") is None or (is_real := _mask(given)).all():
        return ""
    new = is_real[:, -given["input_ids"].shape[1] :]
    if given.get("logits_to_keep") == 1 and not more and (new.any(1) & ~new[:, -1]).any():
        return "the logits that it asks for are those of padding"
    if (labels := given.get("labels")) is not None:
        predicts = as_numpy(labels, "labels")[..., 1:] != _IGNORED_LABEL
        padding = ~is_real[:, is_real.shape[1] - 1 - predicts.shape[-1] : -1]
        if predicts.shape != padding.shape or (predicts & padding).any():
            return "its labels score what follows padding"
    # In transformers, padding between tokens takes room in a window, and goes into a recurrent state.
    starts = np.diff(is_real.astype(np.int8), axis=1, prepend=0, append=min(more, 1)) > 0
    outgrows = any(0 < window < is_real.shape[1] + more for window in step.cache.windows)
    if (step.cache.recurrent or outgrows) and starts.sum(1).max() > 1:
        return "the attention mask has padding between tokens"
    return ""


class Batch(NamedTuple):
    rows: Rows  # what the cache holds
    feeds: dict[int, Feed]  # by row, without the padding; a row of nothing else has none
    is_real: np.ndarray  # of the new positions


def batch_of(step: Step, cache: Any, given: dict[str, Any], kept: int) -> Batch:
    """The tokens among the last `kept` columns get logits."""
    ids, past = as_numpy(given["input_ids"], "input_ids"), kv_cache.length_of(cache)
    has_mask, positions = given.get("attention_mask") is not None, given.get("position_ids")
    is_real = _mask(given) if has_mask else np.ones((len(ids), past + ids.shape[1]), bool)
    rows, is_real = lending.rows_in(step, cache, is_real[:, :past]), is_real[:, past:]
    positions = past + np.arange(ids.shape[1]) if positions is None else as_numpy(positions, "position_ids")
    positions, furthest = np.broadcast_to(positions, ids.shape), int(positions.max())
    feeds = {
        n: Feed(
            rows.contexts[n],
            ids[n, real].tolist(),
            int(real[-kept:].sum()),
            positions[n, real].tolist(),
            furthest,
            anchor,
        )
        for n, (real, anchor) in enumerate(zip(is_real, lending.anchors(step, cache, rows), strict=True))
        if real.any()
    }
    return Batch(rows, feeds, is_real)


def _mask(given: dict[str, Any]) -> np.ndarray:
    return as_numpy(given["attention_mask"], "attention_mask") != 0


def _obstacle_in_inputs(ids: Any, mask: Any, positions: Any, *, cache: Any) -> str:
    if not (is_integer_matrix(ids) and ids.numel()):
        return "input_ids are not a matrix of integers on the CPU"
    if cache is not None and not is_dynamic(cache):
        return "the cache is not a plain DynamicCache"
    total = ids.shape[1] + kv_cache.length_of(cache)
    if mask is not None and not (is_matrix(mask) and mask.shape == (len(ids), total)):
        return "the attention mask is not a matrix of one value for each position"
    if positions is None:
        return ""
    shapes = ((1, ids.shape[1]), ids.shape)
    if not (is_integer_matrix(positions) and positions.shape in shapes):
        return "position_ids do not have the shape of input_ids"
    if mask is None and cache is None and (np.diff(as_numpy(positions, "position_ids")) != 1).any():
        return "position_ids may mark sequences that are packed into one row"
    return ""


def is_matrix(value: Any) -> bool:
    return type(value) is torch.Tensor and value.ndim == 2 and value.is_cpu and private.has_own_storage(value)


def is_integer_matrix(value: Any) -> bool:
    return is_matrix(value) and value.dtype in _INTEGERS


def is_dynamic(cache: Any) -> bool:
    return type(cache) is import_for_models("transformers").DynamicCache and not cache.offloading
