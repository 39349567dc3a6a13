"""A transformers model's own forward, captured as a native step."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from qbench._decoding.cache import Cache
from qbench._decoding.runner import Runner
from qbench._errors import import_for_models
from qbench._families.adapters.factors import StepFactors
from qbench._families.rope import longest_text
from qbench._graph.nodes import Cached
from qbench._graph.program import Weights
from qbench._graph.step import MOST_POSITIONS, StepGraph
from qbench._heap import without_collections
from qbench._torch import private
from qbench.nn import _private
from qbench.nn._native import rotary
from qbench.nn._native.adapter import LiveAdapter, base_modules, is_lora
from qbench.nn._native.traceable import TraceableModel, is_unpatched
from qbench.runtime._decoder import Naming, capture_step

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Captured(NamedTuple):
    graph: StepGraph
    weights: Weights
    output_class: Any


@without_collections()
def capture(
    model: Any, precision: str, factors: Mapping[str, StepFactors], *, is_headless: bool = False
) -> Captured:
    """Raises ValueError, with the reason, for a model that has to run as transformers wrote it.

    A headless step gives the last hidden states of the base model, in place of logits.
    """
    _check_modules(model)
    # A bfloat16 model may need that type's range.
    cache_dtype = "bfloat16" if model.dtype is torch.bfloat16 else "float16"
    copies: list[TraceableModel] = []

    def copy_with(naming: Naming) -> TraceableModel:
        copies.append(TraceableModel(model, naming, factors, is_headless))
        return copies[-1]

    try:
        graph, weights = capture_step(
            copy_with, "float32" if precision_of(model, precision) == "float" else cache_dtype
        )
    except MemoryError:
        raise
    except Exception as error:  # a model's code can fail on a proxy in any way
        raise ValueError(f"it cannot be captured: {error}") from error
    context, short = graph.position_rows or _context(model.config), rotary.short_context(model.config)
    padding = _padding_id(model)
    context = min(context - (0 if padding is None else padding + 1), MOST_POSITIONS)
    graph = dataclasses.replace(graph, context=context, short_context=short, padding_id=padding)
    return Captured(graph, weights, copies[0].output_class)


class CacheLayout:
    """How a step's cache appears in a `DynamicCache`. It has no weights, so a cache keeps none alive."""

    def __init__(self, cache: Cache, dtype: torch.dtype) -> None:
        self.cache, self.dtype = cache, dtype
        self.layers: dict[int, list[Cached]] = defaultdict(list)  # what each holds
        for cached in (*cache.attention, *cache.recurrent):
            self.layers[cached.layer].append(cached)
        self.first, self.last = min(self.layers), max(self.layers)


class Step(Runner):
    """The runner of one model, with what its callers need to speak transformers' language."""

    def __init__(self, model: Any, precision: str) -> None:
        self.precision = precision_of(model, precision)
        self.adapter = LiveAdapter(model, self.precision)
        graph, weights, self.output_class = capture(model, precision, self.adapter.factors)
        if not graph.cached:
            raise ValueError("its attention is not plainly causal")
        super().__init__(graph, weights)
        self.layout = CacheLayout(self.cache, model.dtype)


def new_cache(model: Any) -> Any:
    return import_for_models("transformers").DynamicCache(config=model.config)


def precision_of(model: Any, default: str) -> str:
    precisions = {module.precision for module in model.modules() if hasattr(module, "precision")}
    return "float" if "float" in (precisions or {default}) else "int8"


def _padding_id(model: Any) -> int | None:
    """Of a model whose positions count on from it."""
    embeddings = getattr(model.base_model, "embeddings", None)
    return embeddings.padding_idx if hasattr(embeddings, "create_position_ids_from_input_ids") else None  # type: ignore[union-attr]


def _context(config: Any) -> int:
    return longest_text({"max_position_embeddings": MOST_POSITIONS} | vars(config))


def _check_modules(model: Any) -> None:
    if attention := _private.chosen_attention(model):
        raise ValueError(f"its attention is {attention}")
    for name, module in base_modules(model):
        if name and module.training:
            raise ValueError(f"{name} is in training mode")
        if name and not all(map(_private.is_idle_hook, private.forward_hooks(module))):
            raise ValueError(f"{name} has a hook")
        forward = type(module).forward
        is_known = forward.__module__ == type(module).__module__ if is_lora(module) else is_unpatched(forward)
        if (name and "forward" in vars(module)) or not is_known:
            raise ValueError(
                f"{name or 'the model'} has a forward that is not from transformers, torch or qbench"
            )
        if hasattr(module, "split"):
            raise ValueError("it is sharded")
        if getattr(getattr(module, "weight", None), "device", "cpu") not in ("cpu", torch.device("cpu")):
            raise ValueError(f"{name} is not on the CPU")
        for key, parameter in module.named_parameters(name, recurse=False):
            if (
                type(parameter) is not nn.Parameter
                or parameter.dtype not in _DTYPES
                or not parameter.is_contiguous()
            ):
                raise ValueError(f"{key} is not a contiguous parameter of float32, bfloat16 or float16")
