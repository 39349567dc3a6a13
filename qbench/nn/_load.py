"""load_gguf: a transformers model, built without memory, and then given the file's tensors."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from qbench.gguf import GGUFFile, open_gguf
from qbench.gguf._mapped import release
from qbench.nn import _config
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
from qbench.ops import check_precision
from qbench.tensor import QTensor

_FLOAT_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_COPY_BYTES = 4 << 20


def import_transformers() -> ModuleType:
    try:
        return importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise ModuleNotFoundError(
            'models need transformers: run pip install ".[models]" in a clone of qbench', name=error.name
        ) from None


def load_gguf(
    path: str | os.PathLike[str],
    *,
    precision: str = "int8",
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    fuse: bool = True,
) -> Any:
    """A transformers causal language model, in eval mode, whose quantized weights stay packed.

    `dtype` is that of the activations. With `fuse`, inference in float32 on the CPU compiles each layer at
    its first call. A tensor that is missing, misshapen or of no use is an error.
    """
    check_precision(precision)
    check_dtype(dtype)
    device = _checked_device(device)
    with open_gguf(path) as file:
        try:
            model = _Builder(file, precision, device, dtype).build()
        except ValueError as error:
            raise ValueError(f"cannot load {os.fsdecode(path)}: {error}") from None
    if fuse and not hasattr(model.config, "num_experts_per_tok"):
        from qbench.nn import _fused  # imports transformers

        for layer in model.model.layers:
            _fused.fuse(layer)
    return model


def _checked_device(device: Any) -> torch.device:
    try:
        if torch.device(device).type in ("cpu", "cuda"):
            return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # the latter from a torch without CUDA
        raise ValueError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
    raise ValueError(f"device must be the CPU or a CUDA device, not {device!r}")


class _Builder:
    def __init__(self, file: GGUFFile, precision: str, device: torch.device, dtype: torch.dtype) -> None:
        self.metadata, self.tensors = file.metadata, file.tensors
        self.precision, self.device, self.dtype = precision, device, dtype
        self.unused = {name: info.shape for name, info in file.tensors.infos.items()}
        self.config = _transformers_config(self.metadata, self.unused)

    def build(self) -> Any:
        with torch.device("meta"):
            model = import_transformers().AutoModelForCausalLM.from_config(self.config, dtype=self.dtype)
        for name, stem in _stems(model, self.metadata["general.architecture"]).items():
            module = model.get_submodule(name)
            if isinstance(module, nn.Embedding):
                replace(model, name, self._embedding(module, stem))
            elif name == "lm_head" and self.config.tie_word_embeddings:
                replace(model, name, self._linear(model.get_input_embeddings().weight, stem))
            elif isinstance(module, nn.Linear):
                replace(model, name, self._linear(self._matrix(f"{stem}.weight", module.weight.shape), stem))
            elif name.endswith(".experts"):
                replace(model, name, self._experts(module, stem))
            else:
                module.weight = self._parameter(f"{stem}.weight", module.weight.shape)
        model.model.rotary_emb = self._rotary(type(model.model.rotary_emb))
        self._check_all_used()
        if isinstance(model.lm_head, QLinear):
            # The head shares its weights already, and transformers can tie only parameters.
            model._tied_weights_keys, model.all_tied_weights_keys = None, {}
        generation = model.generation_config
        if generation.pad_token_id is None and generation.eos_token_id is not None:
            generation.pad_token_id = int(np.ravel(generation.eos_token_id)[0])
        return model.eval()

    def _take(self, name: str, shape: tuple[int, ...]) -> QTensor | np.ndarray:
        if name not in self.unused:
            raise ValueError(f"it lacks the tensor {name!r}")
        if (found := self.unused.pop(name)) != tuple(shape):
            raise ValueError(
                f"tensor {name!r} has the shape {found}, but the metadata calls for {tuple(shape)}"
            )
        tensor = self.tensors[name]
        if not isinstance(tensor, QTensor) and tensor.dtype.name not in _FLOAT_TYPES:
            raise ValueError(f"tensor {name!r} holds {tensor.dtype}, which is no type for weights")
        return tensor

    def _floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """A small tensor, in float32 on the CPU."""
        tensor = self._take(name, shape)
        return torch.from_numpy(tensor.dequantize()) if isinstance(tensor, QTensor) else _copy(tensor).float()

    def _parameter(self, name: str, shape: tuple[int, ...]) -> nn.Parameter:
        values = self._floats(name, shape)
        values = values if (order := self._row_order(name, shape)) is None else values[order]
        return nn.Parameter(values.to(self.device, self.dtype))

    def _matrix(self, name: str, shape: tuple[int, ...]) -> Any:
        """Packed weights, or floats in the file's own type."""
        tensor = self._take(name, shape)
        matrix: Any = tensor if isinstance(tensor, QTensor) else _copy(tensor)
        matrix = matrix if (order := self._row_order(name, shape)) is None else matrix[order]
        if isinstance(matrix, torch.Tensor) and matrix.dtype in (self.dtype, torch.float32):
            return nn.Parameter(matrix.to(self.device, self.dtype))
        return matrix.to(self.device)

    def _row_order(self, name: str, shape: tuple[int, ...]) -> torch.Tensor | None:
        """The pairs that RoPE turns are neighbours in a Llama file, and half a head apart in transformers."""
        if self.metadata["general.architecture"] == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            return torch.arange(shape[0]).view(-1, self.config.head_dim // 2, 2).transpose(1, 2).flatten()
        return None

    def _scales(self, stem: str, weight: Any, count: int) -> list[float] | None:
        name = f"{stem}.scale"
        if not isinstance(weight, QTensor) or name not in self.unused:
            return None
        return self._floats(name, (count,)).tolist()

    def _embedding(self, empty: nn.Embedding, stem: str) -> nn.Module:
        weight = self._matrix(f"{stem}.weight", empty.weight.shape)
        if isinstance(weight, QTensor):
            return QEmbedding(weight, dtype=self.dtype)
        if not isinstance(weight, nn.Parameter):
            return HalfEmbedding(weight, self.dtype)
        empty.weight = weight
        return empty

    def _linear(self, weight: Any, stem: str) -> nn.Module:
        rows, cols = weight.shape
        bias = self._parameter(f"{stem}.bias", (rows,)) if f"{stem}.bias" in self.unused else None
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

    def _experts(self, empty: Any, block: str) -> nn.Module:
        count, width, hidden = empty.down_proj.shape

        def projection(role: str, rows: int, cols: int) -> nn.Module:
            stem = f"{block}.ffn_{role}_exps"
            weight = self._matrix(f"{stem}.weight", (count, rows, cols))
            if isinstance(weight, QTensor):
                return QExperts(weight, self._scales(stem, weight, count), precision=self.precision)
            return FloatExperts(weight.detach())

        gate, up = (projection(role, hidden, width) for role in ("gate", "up"))
        return GatedExperts(gate, up, projection("down", width, hidden), empty.act_fn)

    def _rotary(self, kind: Any) -> nn.Module:
        rotary = kind(self.config)
        rotary.attention_scaling *= _config.rope_attention_factor(self.metadata)
        if "rope_freqs.weight" in self.unused:  # how Llama 3 stretches its context
            divisors = self._floats("rope_freqs.weight", rotary.inv_freq.shape)
            for frequencies in set(rotary.buffers()):
                frequencies /= divisors
        return rotary.to(self.device)

    def _check_all_used(self) -> None:
        for_activations = [name for name in self.unused if name.endswith(".input_scale")]
        if others := [name for name in self.unused if not name.endswith(".input_scale")]:
            raise ValueError(f"a {self.config.model_type} model has no use for {_listed(others)}")
        if for_activations:
            message = f"not using {_listed(for_activations)}: only 4-bit activations need such scales"
            warnings.warn(message, stacklevel=4)


def _transformers_config(metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Any:
    arguments, configs = _config.config_arguments(metadata, shapes), import_transformers().AutoConfig
    try:
        return configs.for_model(**arguments)
    except Exception as error:  # its checks raise classes of their own
        raise ValueError(f"transformers refuses its metadata: {' '.join(str(error).split())}") from error


def _stems(model: nn.Module, architecture: str) -> dict[str, str]:
    """For each module with parameters, how the names of its tensors begin."""
    import gguf

    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], len(model.get_submodule("model.layers")._modules))
    stems = {}
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            stems[name] = f"blk.{name.split('.')[2]}"
        elif module._parameters:
            stems[name] = names.get_name(name) or name
    return stems


def _copy(array: np.ndarray) -> torch.Tensor:
    """Out of the mapped file, whose pages go back as they are read."""
    copy = torch.empty(array.shape, dtype=_FLOAT_TYPES[array.dtype.name], device="cpu")
    source, target = array.reshape(-1).view(np.uint8), copy.view(-1).view(torch.uint8).numpy()
    for start in range(0, len(source), _COPY_BYTES):
        target[start : start + _COPY_BYTES] = part = source[start : start + _COPY_BYTES]
        release(part)
    return copy


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(map(repr, names[:5]))}{more}"
