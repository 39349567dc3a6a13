"""load_gguf: a transformers model, built without memory, and then given the file's tensors."""

from __future__ import annotations

import os
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from qbench import _families
from qbench._backends import checked_device
from qbench._checks import check_precision
from qbench._errors import import_for_models, listed_tensors
from qbench._families import rope, tokens
from qbench._families.family import EMBEDDING, OUTPUT, Part
from qbench._families.settings import Config, MetadataKeys
from qbench._hub import gguf_path
from qbench.gguf import GGUFFile, open_gguf
from qbench.gguf._mapped import release
from qbench.nn import _generate
from qbench.nn._convert import replace
from qbench.nn._model_layers import (
    FloatExperts,
    GatedExperts,
    HalfEmbedding,
    HalfLinear,
    QExperts,
    ScaledQLinear,
)
from qbench.nn.layers import QEmbedding, QLinear, check_dtype
from qbench.tensor import QTensor

_FLOAT_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_COPY_BYTES = 4 << 20


def load_gguf(
    path: str | os.PathLike[str],
    *,
    precision: str = "int8",
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    fuse: bool = True,
) -> Any:
    """A transformers causal language model, in eval mode, whose quantized weights stay packed.

    `dtype` is that of the activations. With `fuse`, inference in float32 on the CPU is captured at its
    first call, and then runs natively. A tensor that is missing, misshapen or of no use is an error.
    """
    check_precision(precision)
    check_dtype(dtype)
    device = torch.device(checked_device(f"cuda:{device}" if type(device) is int else device))
    with open_gguf(gguf_path(path)) as file:
        try:
            model = _Builder(file, precision, device, dtype).build()
        except ValueError as error:
            raise ValueError(f"cannot load {os.fsdecode(path)}: {error}") from None
    if fuse:
        _generate.attach(model, precision)
    return model


class _Builder:
    def __init__(self, file: GGUFFile, precision: str, device: torch.device, dtype: torch.dtype) -> None:
        self.metadata, self.tensors = file.metadata, file.tensors
        self.precision, self.device, self.dtype = precision, device, dtype
        self.unused = {name: info.shape for name, info in file.tensors.infos.items()}
        self.family = _families.of_file(self.metadata)
        self.config = self.family.config_from_file(self.metadata, self.unused)

    def build(self) -> Any:
        parts = self.family.parts(self.config)
        for part in parts:  # before transformers sees the sizes: those that tensors bear out cannot be absurd
            if part.stem != OUTPUT or not self.config["tie_word_embeddings"]:
                self._check_shape(f"{part.stem}{'_up_exps' * (len(part.shape) == 3)}.weight", part.shape)
        config = _transformers_config(
            self.config | tokens.special_ids(self.metadata, self.config["vocab_size"])
        )
        with torch.device("meta"):
            model = import_for_models("transformers").AutoModelForCausalLM.from_config(
                config, dtype=self.dtype
            )
        for part in parts:
            replace(model, part.module, self._filled(model, part))
        model.model.rotary_emb = self._rotary(type(model.model.rotary_emb)(config))
        self._check_all_used()
        if isinstance(model.lm_head, QLinear):
            # The head shares its weights already, and transformers can tie only parameters.
            model._tied_weights_keys, model.all_tied_weights_keys = None, {}
        generation = model.generation_config
        if generation.pad_token_id is None and generation.eos_token_id is not None:
            generation.pad_token_id = int(np.ravel(generation.eos_token_id)[0])
        return model.eval()

    def _filled(self, model: Any, part: Part) -> nn.Module:
        empty, name = model.get_submodule(part.module), f"{part.stem}.weight"
        if part.stem == EMBEDDING:
            return self._embedding(empty, self._matrix(name, part.shape))
        if part.stem == OUTPUT and self.config["tie_word_embeddings"]:
            return self._linear(model.get_input_embeddings().weight, part)
        if isinstance(empty, nn.Linear):
            return self._linear(self._matrix(name, part.shape, self._row_order(part)), part)
        if len(part.shape) == 3:
            return self._experts(empty, part)
        empty.weight = self._parameter(name, part.shape, self._row_order(part), part.offset)
        return empty

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.unused:
            raise ValueError(f"it lacks the tensor {name!r}")
        if (found := self.unused[name]) != tuple(shape):
            raise ValueError(
                f"tensor {name!r} has the shape {found}, but the metadata calls for {tuple(shape)}"
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> QTensor | np.ndarray:
        self._check_shape(name, shape)
        del self.unused[name]
        tensor = self.tensors[name]
        if not isinstance(tensor, QTensor) and tensor.dtype.name not in _FLOAT_TYPES:
            raise ValueError(f"tensor {name!r} holds {tensor.dtype}, which is no type for weights")
        return tensor

    def _floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """A small tensor, in float32 on the CPU."""
        tensor = self._take(name, shape)
        return torch.from_numpy(tensor.dequantize()) if isinstance(tensor, QTensor) else _copy(tensor).float()

    def _parameter(self, name: str, shape: tuple[int, ...], order: Any, offset: float = 0.0) -> nn.Parameter:
        values = self._floats(name, shape) - offset
        values = values if order is None else values[order]
        return nn.Parameter(values.to(self.device, self.dtype))

    def _matrix(self, name: str, shape: tuple[int, ...], order: Any = None) -> Any:
        """Packed weights, or floats in the file's own type."""
        tensor = self._take(name, shape)
        matrix: Any = tensor if isinstance(tensor, QTensor) else _copy(tensor)
        matrix = matrix if order is None else matrix[order]
        if isinstance(matrix, torch.Tensor) and matrix.dtype in (self.dtype, torch.float32):
            return nn.Parameter(matrix.to(self.device, self.dtype))
        return matrix.to(self.device)

    def _row_order(self, part: Part) -> torch.Tensor | None:
        return torch.from_numpy(part.row_order(part.shape[0], self.config)) if part.row_order else None

    def _scales(self, stem: str, weight: Any, count: int) -> list[float] | None:
        name = f"{stem}.scale"
        if not isinstance(weight, QTensor) or name not in self.unused:
            return None
        return self._floats(name, (count,)).tolist()

    def _embedding(self, empty: nn.Embedding, weight: Any) -> nn.Module:
        if isinstance(weight, QTensor):
            return QEmbedding(weight, dtype=self.dtype)
        if not isinstance(weight, nn.Parameter):
            return HalfEmbedding(weight, self.dtype)
        empty.weight = weight
        return empty

    def _linear(self, weight: Any, part: Part) -> nn.Module:
        (rows, cols), stem = weight.shape, part.stem
        bias = (
            self._parameter(f"{stem}.bias", (rows,), self._row_order(part))
            if f"{stem}.bias" in self.unused
            else None
        )
        if scales := self._scales(stem, weight, 1):
            return ScaledQLinear(weight, bias, scales[0], precision=self.precision)
        if isinstance(weight, QTensor):
            return QLinear(weight, bias, precision=self.precision)
        if not isinstance(weight, nn.Parameter):
            return HalfLinear(weight, bias)
        layer = nn.Linear(cols, rows, bias=False, device="meta")
        layer.weight = weight
        layer.register_parameter("bias", bias)
        return layer

    def _experts(self, empty: Any, part: Part) -> nn.Module:
        count, hidden, width = part.shape

        def projection(role: str, rows: int, cols: int) -> nn.Module:
            stem = f"{part.stem}_{role}_exps"
            weight = self._matrix(f"{stem}.weight", (count, rows, cols))
            if isinstance(weight, QTensor):
                return QExperts(weight, self._scales(stem, weight, count), precision=self.precision)
            return FloatExperts(weight.detach())

        gate, up = (projection(role, hidden, width) for role in ("gate", "up"))
        return GatedExperts(gate, up, projection("down", width, hidden), empty.act_fn)

    def _rotary(self, rotary: Any) -> nn.Module:
        rotary.attention_scaling *= rope.attention_factor(
            MetadataKeys(self.metadata, self.family.architecture)
        )
        if rope.DIVISORS in self.unused:
            divisors = self._floats(rope.DIVISORS, rotary.inv_freq.shape)
            for frequencies in set(rotary.buffers()):
                frequencies /= divisors
        return rotary.to(self.device)

    def _check_all_used(self) -> None:
        for_activations = [name for name in self.unused if name.endswith(".input_scale")]
        if others := [name for name in self.unused if not name.endswith(".input_scale")]:
            raise ValueError(f"a {self.family.model_type} model has no use for {listed_tensors(others)}")
        if for_activations:
            message = f"not using {listed_tensors(for_activations)}: only 4-bit activations need such scales"
            warnings.warn(message, stacklevel=4)


def _transformers_config(arguments: Config) -> Any:
    configs = import_for_models("transformers").AutoConfig
    try:
        return configs.for_model(**arguments)
    except Exception as error:  # its checks raise classes of their own
        raise ValueError(f"transformers refuses its metadata: {' '.join(str(error).split())}") from error


def _copy(array: np.ndarray) -> torch.Tensor:
    """Out of the mapped file, whose pages go back as they are read."""
    copy = torch.empty(array.shape, dtype=_FLOAT_TYPES[array.dtype.name], device="cpu")
    source, target = array.reshape(-1).view(np.uint8), copy.view(-1).view(torch.uint8).numpy()
    for start in range(0, len(source), _COPY_BYTES):
        target[start : start + _COPY_BYTES] = part = source[start : start + _COPY_BYTES]
        release(part)
    return copy
