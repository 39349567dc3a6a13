"""load_gguf: a transformers model, built without memory, and then given the file's tensors."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from qbench import _families
from qbench._backends import checked_device
from qbench._checks import check_precision
from qbench._errors import import_for_models
from qbench._families import configs, rope, tokens
from qbench._families.parts import OUTPUT, Part
from qbench._families.settings import Config
from qbench._hub import gguf_path
from qbench.gguf import _lazy, open_gguf
from qbench.nn._gguf.file_tensors import FileTensors, copied, floats
from qbench.nn._gguf.origin import Origin
from qbench.nn._modules.model_layers import FloatExperts, QExperts
from qbench.nn._modules.stand_ins import embedding_like, experts_like, linear_over, replace
from qbench.nn._native import generate as _generate
from qbench.nn._transformers.pooling import pool
from qbench.nn._transformers.pretrained import mark_packed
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

    `dtype` is that of the activations. With `fuse`, inference in float32 on the CPU is captured at its
    first call, and then runs natively. A tensor that is missing, misshapen or of no use is an error.
    """
    check_precision(precision)
    check_dtype(dtype)
    device = torch.device(checked_device(f"cuda:{device}" if type(device) is int else device))
    with open_gguf(gguf_path(path)) as file:
        shapes = {name: info.shape for name, info in file.tensors.infos.items()}
        try:
            builder = Builder(file.metadata, file.tensors, shapes, precision, device, dtype)
            origin = Origin.of(file, builder.config)
            model = builder.build()
        except ValueError as error:
            raise ValueError(f"cannot load {os.fsdecode(path)}: {error}") from None
    origin.spare, origin.unrounded = builder.spare, builder.unrounded
    origin.attach(model)
    mark_packed(model)
    if fuse and hasattr(model, "lm_head"):
        _generate.attach(model, precision)
    return model


class Builder:
    """A subclass puts other layers over the matrices by overriding `_fill` and `_projection`."""

    def __init__(
        self,
        metadata: Mapping[str, Any],
        tensors: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
        precision: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.metadata, self.precision, self.device, self.dtype = metadata, precision, device, dtype
        self.family = _families.of_file(self.metadata)
        self.config = configs.from_file(self.family, self.metadata, tensors)
        self.parts = self.family.parts(self.config)
        self.tensors = FileTensors(tensors, shapes, self.parts)
        self.spare: dict[str, Any] = {}
        self.unrounded: dict[str, Any] = {}
        for name in list(self.tensors.unused):
            if name in rope.TABLES or name.startswith(self.family.spare(self.config)):
                self.spare[name] = _detached(tensors[name])
                del self.tensors.unused[name]

    def build(self) -> Any:
        # Before transformers sees the sizes: those that tensors bear out are not absurd.
        for part in self.parts:
            if not self._is_tied(part):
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
        if self.family.is_embedder:
            if self.config["pooling"] != "none":
                model.register_forward_hook(pool, with_kwargs=True)
            return model.eval()
        generation = model.generation_config
        if generation.pad_token_id is None and generation.eos_token_id is not None:
            generation.pad_token_id = int(np.ravel(generation.eos_token_id)[0])
        if len(banned := np.ravel(self.metadata.get("tokenizer.ggml.suppress_tokens", []))):
            is_banned = np.isin(range(self.config["vocab_size"]), banned)
            generation.suppress_tokens = np.flatnonzero(is_banned).tolist()
        return model.eval()

    def _empty_model(self) -> Any:
        """Only what transformers computes from the config, such as RoPE's frequencies, has memory."""
        transformers, is_embedder = import_for_models("transformers"), self.family.is_embedder
        config = _transformers_config(
            self.config | tokens.special_ids(self.metadata, self.config["vocab_size"])
        )
        kind = transformers.AutoModel if is_embedder else transformers.AutoModelForCausalLM
        options = {"add_pooling_layer": False} if is_embedder else {}
        with torch.device("meta"):
            model = kind.from_config(config, dtype=self.dtype, **options)
        for module in model.modules():
            if buffers := list(module.named_buffers(recurse=False)):
                for name, buffer in buffers:
                    setattr(module, name, torch.zeros_like(buffer, device=self.device))
                model._init_weights(module)
        return model

    def _is_tied(self, part: Part) -> bool:
        return part.stem == OUTPUT and self.config["tie_word_embeddings"]

    def _fill(self, model: Any, part: Part) -> None:
        empty = model.get_submodule(part.module)
        if isinstance(empty, nn.Embedding):
            replace(model, part.module, embedding_like(empty, self._matrix(part), self.dtype))
        elif isinstance(empty, nn.Linear) and len(part.shape) == 2:
            weight = model.get_input_embeddings().weight if self._is_tied(part) else self._matrix(part)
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
        values = part.from_file(floats(stored).reshape(part.shape), self.config)
        return torch.from_numpy(values).to(self.device, dtype)

    def _matrix(self, part: Part) -> Any:
        """Packed weights, or floats in the file's own type."""
        tensor = self.tensors.take(part.name, part.shape)
        is_wide = isinstance(tensor, np.ndarray) and tensor.itemsize == 4
        changes_type = self.dtype is not torch.float32 if is_wide else part.is_float32
        if changes_type or tensor.shape != part.shape:
            self.unrounded[part.name] = tensor
        tensor = tensor[None] if len(tensor.shape) == 1 else tensor
        if part.column_groups and not self._stays_regrouped(tensor, part):
            tensor = _regrouped(tensor, part.column_groups[::-1])
        matrix: Any = tensor if isinstance(tensor, QTensor) else copied(tensor)
        if (order := part.rows_in_file(self.config)) is not None:
            matrix = matrix[torch.from_numpy(order)]
        if isinstance(matrix, torch.Tensor) and matrix.dtype in (self.dtype, torch.float32):
            return nn.Parameter(matrix.to(self.device, self.dtype))
        return matrix.to(self.device)

    @staticmethod
    def _stays_regrouped(weight: Any, part: Part) -> bool:
        """Where blocks span groups of columns, the layer reorders its input instead."""
        if not (part.column_groups and isinstance(weight, QTensor)):
            return False
        return not _lazy.can_regroup(weight._storage.format, part.shape[-1], part.column_groups)

    def _bias(self, part: Part) -> nn.Parameter:
        return nn.Parameter(self._small(part.bias, self.dtype))

    def _scales(self, part: Part) -> list[float] | None:
        if (name := f"{part.stem}.scale") not in self.tensors.unused:
            return None
        return floats(self.tensors.take(name, part.shape[:-2] or (1,))).reshape(-1).tolist()

    def _linear(self, weight: Any, part: Part) -> nn.Module:
        bias = self._bias(part) if part.bias.name in self.tensors.unused else None
        if self._stays_regrouped(weight, part):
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


def _regrouped(matrix: QTensor | np.ndarray, groups: tuple[int, int]) -> QTensor | np.ndarray:
    stored = _lazy.regrouped(_lazy.LazyTensor.of("", matrix).read(slice(0, len(matrix))), groups)
    return (
        QTensor._adopt(stored, matrix._storage.format, matrix.shape)
        if isinstance(matrix, QTensor)
        else stored
    )


def _transformers_config(arguments: Config) -> Any:
    configs = import_for_models("transformers").AutoConfig
    try:
        return configs.for_model(**arguments)
    except Exception as error:  # its checks raise classes of their own
        raise ValueError(f"transformers refuses its metadata: {' '.join(str(error).split())}") from error
