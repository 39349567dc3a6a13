"""load_gguf: a transformers model, built without memory, and then given the file's tensors."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from qbench._backends import checked_device
from qbench._checks import check_precision
from qbench._errors import import_for_models
from qbench._families import pooled, tokens
from qbench._families.file_tensors import copied
from qbench._families.parts import Part
from qbench._families.settings import Config
from qbench._families.weights import FileWeights, stays_regrouped
from qbench._heap import without_collections
from qbench._hub import gguf_path
from qbench._memory import collect_if_short_of
from qbench.gguf import open_gguf
from qbench.nn import _private
from qbench.nn._gguf.origin import Origin
from qbench.nn._modules.model_layers import FloatExperts, QExperts
from qbench.nn._modules.stand_ins import embedding_like, experts_like, linear_over, replace
from qbench.nn._native import generate as _generate
from qbench.nn._transformers import pooling
from qbench.nn._transformers.pretrained import mark_packed, save_as_ours
from qbench.nn.layers import check_dtype
from qbench.tensor import QTensor


def load_gguf(
    path: str | os.PathLike[str],
    *,
    precision: str = "int8",
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    fuse: bool = True,
) -> Any:
    """A transformers causal language model or embedder, in eval mode, whose quantized weights stay packed.

    `dtype` is that of the activations. With `fuse`, inference on the CPU is captured at its
    first call, and then runs natively. A tensor that is missing, misshapen or of no use is an error.
    """
    check_precision(precision)
    check_dtype(dtype)
    device = torch.device(checked_device(f"cuda:{device}" if type(device) is int else device))
    with open_gguf(gguf_path(path)) as file, without_collections():
        collect_if_short_of(sum(info.nbytes for info in file.tensors.infos.values()))
        try:
            builder = Builder(FileWeights.of(file), precision, device, dtype)
            origin = Origin.of(file, builder.config)
            model = builder.build()
        except ValueError as error:
            raise ValueError(f"cannot load {os.fsdecode(path)}: {error}") from None
    origin.spare, origin.unrounded = builder.spare, builder.unrounded
    origin.attach(model)
    mark_packed(model)
    if builder.family.is_embedder:  # even if all is float, since transformers would make up a pooler
        save_as_ours(model)
    if fuse:
        _generate.attach(model if hasattr(model, "lm_head") else model.base_model, precision)
    return model


class Builder:
    """A subclass puts other layers over the matrices by overriding `_fill` and `_projection`."""

    def __init__(
        self, weights: FileWeights, precision: str, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.weights, self.precision, self.device, self.dtype = weights, precision, device, dtype
        self.family, self.config, self.parts = weights.family, weights.config, weights.parts
        self.tensors = weights.tensors
        self.spare = {name: _detached(tensor) for name, tensor in weights.spare.items()}
        self.unrounded: dict[str, Any] = {}

    def build(self) -> Any:
        # Before transformers sees the sizes: those that tensors bear out are not absurd.
        for part in self.parts:
            if not self.weights.is_tied(part):
                self.tensors.check(part.name, part.shape)
        model = self._empty_model()
        experts: dict[str, list[Part]] = defaultdict(list)
        for part in self.parts:
            if len(part.shape) == 3:
                experts[part.module.rpartition(".")[0]].append(part)
            else:
                self._fill(model, part)
        for name, projections in experts.items():
            replace(model, name, self._experts(model.get_submodule(name), projections))
        self.tensors.check_all_used(self.family.model_type)
        pooling.attach(model)
        if not hasattr(model, "lm_head"):
            return model.eval()
        generation = model.generation_config
        if generation.pad_token_id is None and generation.eos_token_id is not None:
            generation.pad_token_id = int(np.ravel(generation.eos_token_id)[0])
        if len(banned := self.weights.banned_tokens()):
            generation.suppress_tokens = banned.tolist()
        return model.eval()

    def _empty_model(self) -> Any:
        """Only what transformers computes from the config, such as RoPE's frequencies, has memory."""
        transformers = import_for_models("transformers")
        config = transformers_config(
            tokens.special_ids(self.weights.metadata, self.config["vocab_size"]) | self.config
        )
        kind = transformers.AutoModel if self.family.is_embedder else transformers.AutoModelForCausalLM
        kind = transformers.AutoModelForSequenceClassification if pooled.is_reranker(self.config) else kind
        with torch.device("meta"):
            model = kind.from_config(config, dtype=self.dtype)
            if self.family.is_embedder and not pooled.is_reranker(self.config):
                pooling.make_room(model)
        for module in model.modules():
            if buffers := list(module.named_buffers(recurse=False)):
                for name, buffer in buffers:
                    setattr(module, name, torch.zeros_like(buffer, device=self.device))
                _private.fill_buffers(model, module)
        return model

    def _fill(self, model: Any, part: Part) -> None:
        empty = model.get_submodule(part.module)
        if isinstance(empty, nn.Embedding):
            replace(model, part.module, embedding_like(empty, self._matrix(part), self.dtype))
        elif isinstance(empty, nn.Linear) and len(part.shape) == 2:
            weight = model.get_input_embeddings().weight if self.weights.is_tied(part) else self._matrix(part)
            replace(model, part.module, self._linear(weight, part))
        else:
            for each in (part, part.bias) if part.has_bias else (part,):
                old = getattr(empty, each.attribute)
                values = self._small(each, torch.promote_types(old.dtype, self.dtype)).reshape(old.shape)
                setattr(
                    empty, each.attribute, nn.Parameter(values) if isinstance(old, nn.Parameter) else values
                )

    def _small(self, part: Part, dtype: torch.dtype) -> torch.Tensor:
        stored = self.tensors.take(part.name, part.shape)
        is_plain = isinstance(stored, np.ndarray) and (stored.itemsize, stored.shape) == (4, part.shape)
        if part.transform or dtype is not torch.float32 or not is_plain:
            self.unrounded[part.name] = _detached(stored)
        return torch.from_numpy(self.weights.floats(part)).to(self.device, dtype)

    def _matrix(self, part: Part) -> Any:
        """Packed weights, or floats in the file's own type."""
        tensor = self.tensors.take(part.name, part.shape)
        is_wide = isinstance(tensor, np.ndarray) and tensor.itemsize == 4
        changes_type = self.dtype is not torch.float32 if is_wide else part.is_float32
        if changes_type or tensor.shape != part.shape:
            self.unrounded[part.name] = tensor
        matrix: Any = self.weights.matrix(part)
        matrix = matrix if isinstance(matrix, QTensor) else _as_tensor(matrix)
        if isinstance(matrix, torch.Tensor) and matrix.dtype in (self.dtype, torch.float32):
            return nn.Parameter(matrix.to(self.device, self.dtype))
        return matrix.to(self.device)

    def _bias(self, part: Part) -> nn.Parameter:
        return nn.Parameter(self._small(part.bias, self.dtype))

    def _scales(self, part: Part) -> list[float] | None:
        return None if (scales := self.weights.scales(part)) is None else scales.tolist()

    def _linear(self, weight: Any, part: Part) -> nn.Module:
        bias = self._bias(part) if part.bias.name in self.tensors.extras else None
        if stays_regrouped(weight, part):
            return linear_over(weight, bias, self.dtype, self.precision, groups=part.column_groups)
        scales = self._scales(part) if isinstance(weight, QTensor) else None
        return linear_over(weight, bias, self.dtype, self.precision, scale=scales[0] if scales else None)

    def _projection(self, part: Part) -> nn.Module:
        if isinstance(weight := self._matrix(part), QTensor):
            return QExperts(weight, self._scales(part), precision=self.precision)
        return FloatExperts(weight.detach())

    def _experts(self, empty: nn.Module, parts: list[Part]) -> nn.Module:
        gate, up, down = map(self._projection, parts)
        return experts_like(
            empty, gate, up, down, [self._bias(part) for part in parts if part.has_bias] or None
        )


def _detached(tensor: Any) -> Any:
    """A vector is copied, so that it does not depend on the file."""
    return tensor.copy() if isinstance(tensor, np.ndarray) and tensor.ndim == 1 else tensor


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    copy = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    copied(array, copy.view(-1).view(torch.uint8).numpy())
    return copy


def transformers_config(arguments: Config) -> Any:
    configs = import_for_models("transformers").AutoConfig
    try:
        return configs.for_model(**arguments)
    except Exception as error:  # its checks raise classes of their own
        raise ValueError(f"transformers refuses its metadata: {' '.join(str(error).split())}") from error
