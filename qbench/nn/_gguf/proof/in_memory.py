"""A model that is being exported, as the proof's source. It runs a twin, so the model is not touched."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qbench._families.pooled import DENSE
from qbench._torch import private
from qbench.nn import _private
from qbench.nn._gguf.proof.deferred import Deferred
from qbench.nn._gguf.proof.original import UncheckedError, asking
from qbench.nn._modules import kinds
from qbench.nn._modules.stand_ins import embedding_scale


class InMemory:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.has_tokenizer, self.is_embedder = tokenizer is not None, "pooling" in model.config

    def tokenizers(self) -> Iterator[Any]:
        yield self._tokenizer

    def stated_ids(self) -> dict[str, int]:
        return {}

    def config(self) -> Any:
        return self._model.config.get_text_config()

    def generation_config(self) -> Any:
        return getattr(self._model, "generation_config", None) or self.config()

    def pooling(self) -> str:
        if type(self._model).__name__.endswith("ForSequenceClassification"):
            return "rank"
        return getattr(self._model.config, "pooling", "mean")  # as sentence-transformers would

    def dense_steps(self) -> list[Any]:
        return [_twin(getattr(self._model, name), {}) for name in DENSE]

    def answers(self) -> list[int]:
        raise UncheckedError("it does not say which tokens it answers with")

    def model(self) -> Any:
        is_masked = type(self._model).__name__.endswith("ForMaskedLM")  # whose head no file has
        with asking("copying the model"):
            return _twin(self._model.base_model if is_masked else self._model, {})


def _twin(module: Any, configs: dict[int, Any]) -> Any:
    """In eval mode and float32, without hooks. It shares the matrices, and widens them as it goes."""
    twin: Any = private.bare_copy(module, lambda child: _twin(child, configs))
    own = vars(twin)
    own.pop("forward", None)  # the native step, or accelerate's
    own["training"] = False
    if hasattr(own.get("config"), "get_text_config"):
        own["config"] = copy.deepcopy(module.config, configs)
        _private.set_eager(twin.config)
        if "rope_type" in own:  # its frequencies may have been rounded, or the config changed since
            return type(module)(twin.config)
    if kinds.is_frozen(module):
        return _in_float32(twin)
    private.replace_tensors(twin, lambda _, tensor: None if tensor is None else _widened(tensor))
    if "embed_scale" in private.own_buffers(twin):
        twin.embed_scale = torch.tensor(float(embedding_scale(module)))
    return twin


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    tensor, dtype = tensor.detach(), torch.float32 if tensor.is_floating_point() else tensor.dtype
    return Deferred(tensor.shape, dtype, tensor.__getitem__) if tensor.ndim > 1 else tensor.to("cpu", dtype)


def _in_float32(layer: Any) -> nn.Module:
    """A layer of ours runs where its weights are, and does not round its inputs."""
    device, own = layer.weight.device, vars(layer)
    private.replace_tensors(
        layer, lambda name, old: old.float() if name in ("bias", "_like") and old is not None else old
    )
    own |= {name: new for name, new in (("precision", "float"), ("_like", torch.empty(0))) if name in own}
    own["forward"] = lambda *inputs: type(layer).forward(layer, *(x.to(device) for x in inputs)).cpu()
    return layer
