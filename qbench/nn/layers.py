"""QLinear and QEmbedding. Pickles name this module, so they stay importable from here."""

# mypy: disable-error-code="override"
# torch declares the sizes of a layer as writable, and here they follow the weight.

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from qbench._arrays import check_memory
from qbench._checks import check_bias, check_precision
from qbench._torch import operators
from qbench._torch.private import is_autocast_enabled, is_traced
from qbench._torch.products import autocast, embedding
from qbench.nn import _pickles, _state
from qbench.ops import qmatmul
from qbench.tensor import QTensor, placeholder

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise TypeError(f"dtype must be one of {', '.join(map(str, _FLOATS))}, not {dtype!r}")


class _PackedModule(torch.nn.Module):
    """A module whose `weight` is a QTensor, which torch cannot save, copy or move by itself."""

    weight: Any  # a QTensor, where Linear and Embedding declare a Parameter
    _shape: tuple[int, int]  # the weight's, which a tracer can read without guarding on the QTensor
    _handle: torch.Tensor  # no buffer: it stays on the CPU, and means nothing to another process
    _like: torch.Tensor  # empty, with the dtype and device that `.to()` last asked for

    def __init__(self, weight: QTensor, dtype: torch.dtype | None = None) -> None:
        torch.nn.Module.__init__(self)  # not Linear's or Embedding's, which make float weights
        self.weight = weight
        self._like = torch.empty(0, dtype=dtype or weight._dtype, device=weight._storage.device)
        if weight._dtype not in (None, self._like.dtype):  # another layer's, which must keep its dtype
            self.weight = QTensor._wrap(weight._storage, weight.shape)
        self.weight._dtype = self._like.dtype

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if not isinstance(value, QTensor):
                raise TypeError(f"weight must be a QTensor, not {type(value).__name__}; see qbench.quantize")
            if len(value.shape) != 2:
                raise ValueError(f"weight must be a matrix, but its shape is {value.shape}")
            self.__dict__.update(weight=value, _shape=value.shape, _handle=operators.handle_for(value))
            if (like := self.__dict__.get("_like")) is not None:
                value._dtype = like.dtype
        elif name == "_like":  # Module's own way takes microseconds, which show in loading
            self.__dict__[name] = value
        else:
            if name == "precision":
                check_precision(value)
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        like = fn(self._like)
        weight, self._like = _state.moved(self.weight, like), like
        if weight is not self.weight:
            self.weight = weight
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _state.save(self.weight, destination, prefix)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + key for key in _state.KEYS]
        names = [prefix + name for name in self._parameters]
        for name in names:
            if isinstance(value := state_dict.get(name), torch.Tensor):
                check_memory(value, name)
        if self._like.is_meta and any(
            key in state_dict for key in keys
        ):  # the bias has no memory to be copied into
            local_metadata = {**local_metadata, "assign_to_params_buffers": True}
            state_dict = _with_own_copies(state_dict, names)
        unexpected: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs
        )
        unexpected_keys += [key for key in unexpected if key not in keys]
        load = _state.SharedLoad.of(self.weight, missing_keys)  # each call has one such list
        if keys[0] not in state_dict:
            missing_keys += [key for key in keys if key not in state_dict]
            load.ask(self)
            return
        try:
            weight = _state.load(self.weight, state_dict, prefix)
        except ValueError as error:
            error_msgs.append(f"cannot load {keys[0]}: {error}")
            return
        load.give(self, weight, state_dict[keys[0]].device)

    def _take(self, weight: QTensor, device: torch.device) -> None:
        if self._like.is_meta:
            self._like = torch.empty(0, dtype=self._like.dtype, device=device)
        self.weight = _state.moved(weight, self._like)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_handle"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.weight = _state.moved(self.weight, self._like)
        _state.copied.add(self.weight)


def _with_own_copies(state_dict: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    copies = {key: value.clone() for key in keys if isinstance(value := state_dict.get(key), torch.Tensor)}
    return {**state_dict, **copies}


class QLinear(_PackedModule, torch.nn.Linear):
    """`torch.nn.Linear` over packed weights. `weight` is the QTensor, and `bias` a Parameter or None."""

    bias: Any

    def __init__(
        self, w: QTensor, bias: Any = None, *, precision: str = "int8", dtype: torch.dtype | None = None
    ) -> None:
        if dtype is not None:
            check_dtype(dtype)
        super().__init__(w, dtype)
        self.precision = precision
        self.register_parameter("bias", None if bias is None else _as_parameter(bias, w))

    @classmethod
    def empty(
        cls, in_features: int, out_features: int, format: str, *, bias: bool = True, precision: str = "int8"
    ) -> Self:
        """A layer on the meta device, which allocates nothing until `load_state_dict` fills it."""
        w = placeholder(format, *_checked_sizes(out_features, in_features))
        return cls(
            w, torch.nn.Parameter(torch.empty(len(w), device="meta")) if bias else None, precision=precision
        )

    @property
    def in_features(self) -> int:
        return self._shape[1]

    @property
    def out_features(self) -> int:
        return self._shape[0]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._product(autocast(x) if is_autocast_enabled() else x, self.bias)

    def dequantize(self) -> torch.Tensor:
        """The float32 matrix that `nn.Linear` would need to compute the same."""
        return torch.as_tensor(self.weight.dequantize(), device=self.weight.device)

    W_q = property(lambda self: self.weight)  # by which PEFT knows that a layer has `dequantize`

    def _product(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if is_traced(x):
            return torch.ops.qbench.linear.default(x, self._handle, bias, self._shape[0], self.precision)
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a torch tensor, not {type(x).__name__}; qbench.qmatmul takes arrays")
        return qmatmul(x, self.weight, bias, precision=self.precision)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.weight.format}, precision={self.precision}"
        )


class FrozenEmbedding(torch.nn.Embedding):
    """The options of an embedding that is not trained."""

    padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse = None, None, 2.0, False, False
    embed_scale = 1.0  # as transformers and PEFT call the factor of Gemma's and BART's rows

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"padding_idx": self.padding_idx}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "padding_idx" not in state:  # as the first release saved it
            _pickles.complete_model_being_loaded()


class QEmbedding(_PackedModule, FrozenEmbedding):
    """`torch.nn.Embedding` over packed weights, which decodes only the rows that are asked for."""

    def __init__(self, w: QTensor, *, dtype: torch.dtype = torch.float32) -> None:
        check_dtype(dtype)
        super().__init__(w, dtype)

    @property
    def num_embeddings(self) -> int:
        return self._shape[0]

    @property
    def embedding_dim(self) -> int:
        return self._shape[1]

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        if is_traced(indices):
            rows = torch.ops.qbench.embedding.default(indices, self._handle, self._shape[1], self._like.dtype)
        else:
            rows = embedding(indices, self.weight, self._like.dtype)
        return rows if self.embed_scale == 1 else rows * self.embed_scale

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, format={self.weight.format}"


def _as_parameter(bias: Any, w: QTensor) -> torch.nn.Parameter:
    check_bias(bias, w)
    if isinstance(bias, torch.Tensor):
        check_memory(bias, "bias")
    if isinstance(bias, torch.nn.Parameter) and bias.device == torch.device(w.device):
        return bias
    values = torch.from_numpy(bias.astype(np.float32)) if isinstance(bias, np.ndarray) else bias.detach()
    return torch.nn.Parameter(values.to(w.device, copy=True))


def _checked_sizes(*sizes: int) -> list[int]:
    if min(checked := [operator.index(size) for size in sizes]) < 0:
        raise ValueError(f"a layer's sizes cannot be negative, as {min(checked)} is")
    return checked


torch.serialization.add_safe_globals([QTensor, QLinear, QEmbedding])
