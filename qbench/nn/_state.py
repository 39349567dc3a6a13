"""A layer's weights as they are saved, loaded and moved. Layers that share weights go on sharing them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from qbench._arrays import as_numpy
from qbench.tensor import QTensor, placeholder
from qbench_kernels.formats import BY_NAME
from qbench_kernels.formats.format import Format

# A state_dict holds tensors alone, so that any checkpoint format takes it: GGUF bytes under `weight`,
# and under `weight_format` this version and the GGUF type number.
KEYS = ("weight", "weight_format")
_VERSION = 1
_BY_TYPE_ID = {fmt.type_id: fmt for fmt in BY_NAME.values()}

# torch visits one layer at a time. These tell the next layer with the same weights what the last one did.
_saved_as: weakref.WeakKeyDictionary[QTensor, tuple[str, weakref.ref[torch.Tensor]]]
_replaced_by: weakref.WeakKeyDictionary[QTensor, weakref.ref[QTensor]]
_moved_to: weakref.WeakKeyDictionary[QTensor, weakref.ref[QTensor]]
_saved_as, _replaced_by, _moved_to = (weakref.WeakKeyDictionary() for _ in range(3))
_loads: weakref.WeakKeyDictionary[QTensor, SharedLoad] = weakref.WeakKeyDictionary()
# Weights that a copy of their layer may hold, so that casting one of the two must not change their dtype.
copied: weakref.WeakSet[QTensor] = weakref.WeakSet()


class SharedLoad:
    """One `load_state_dict`, for the layers with the same weights. A file may name only one of them."""

    def __init__(self, call: object) -> None:
        self.call = call
        self._given: tuple[weakref.ref[Any], torch.device] | None = None
        self._waiting: list[weakref.ref[Any]] = []

    @classmethod
    def of(cls, weight: QTensor, call: object) -> SharedLoad:
        if (load := _loads.get(weight)) is None or load.call is not call:
            load = _loads[weight] = cls(call)
        return load

    def give(self, layer: Any, weight: QTensor, device: torch.device) -> None:
        layers: list[Any] = [layer, *(waiting() for waiting in self._waiting)]
        for each in layers:
            each._take(weight, device)
        self._given, self._waiting = (weakref.ref(layer), device), []

    def ask(self, layer: Any) -> None:
        if self._given is None:
            self._waiting.append(weakref.ref(layer))
        else:
            giver: Any = self._given[0]()
            layer._take(giver.weight, self._given[1])


def moved(weight: QTensor, like: torch.Tensor) -> QTensor:
    """The weight on the device of `like`, and reporting its dtype."""
    stays = weight._storage.device in ("meta", str(like.device))
    if stays and (weight not in copied or weight.dtype is like.dtype):
        weight._dtype = like.dtype
        return weight
    result = _successor(_moved_to, weight)
    if result is None or (torch.device(result.device), result.dtype) != (like.device, like.dtype):
        if stays:
            result = QTensor._wrap(weight._storage, weight.shape)
        else:
            result = placeholder(weight.format, *weight.shape) if like.is_meta else weight.to(like.device)
        result._dtype, _moved_to[weight] = like.dtype, weakref.ref(result)
        if weight in copied:
            copied.add(result)
    return result


def save(weight: QTensor, destination: MutableMapping[str, Any], prefix: str) -> None:
    fmt, (rows, cols) = weight._storage.format, weight.shape
    key, earlier = _saved_as.get(weight, ("", None))
    raw = earlier and earlier()
    if raw is None or destination.get(key) is not raw:
        if weight.device == "meta":
            raw = torch.empty((rows, fmt.row_bytes(cols)), dtype=torch.uint8, device="meta")
        else:
            raw = torch.from_numpy(np.array(_bytes_of(weight)))
        _saved_as[weight] = (prefix + KEYS[0], weakref.ref(raw))
    destination[prefix + KEYS[0]] = raw
    destination[prefix + KEYS[1]] = torch.tensor([_VERSION, fmt.type_id], device="cpu")


def load(old: QTensor, source: Mapping[str, Any], prefix: str) -> QTensor:
    """The weights in `source` that replace `old`: of its shape, in any format."""
    raw, header = (source.get(prefix + key) for key in KEYS)
    if not isinstance(raw, torch.Tensor) or raw.dtype is not torch.uint8:
        raise ValueError("it is not packed; load float weights into the float model, then quantize_module")
    fmt, (rows, cols) = _saved_format(header), old.shape
    if cols % fmt.block_size or raw.shape != (rows, fmt.row_bytes(cols)):
        raise ValueError(f"{fmt.name} bytes of shape {tuple(raw.shape)} are not weights of shape {old.shape}")
    new = _successor(_replaced_by, old)
    if new is None or new.format != fmt.name or not _holds(new, raw):
        if raw.is_meta:
            new = placeholder(fmt.name, rows, cols)
        else:
            new = QTensor._adopt(as_numpy(raw).copy(), fmt, old.shape)
        _replaced_by[old] = weakref.ref(new)
    return new


def _holds(weight: QTensor, raw: torch.Tensor) -> bool:
    if raw.is_meta or weight.device == "meta":
        return raw.is_meta and weight.device == "meta"
    return np.array_equal(_bytes_of(weight), as_numpy(raw))


def _saved_format(header: Any) -> Format:
    numbers = as_numpy(header).tolist() if isinstance(header, torch.Tensor) and header.ndim == 1 else []
    if numbers and numbers[0] > _VERSION:
        raise ValueError(f"it was saved in version {numbers[0]}, which needs a newer qbench")
    if len(numbers) != 2:
        raise ValueError(f"its {KEYS[1]} is missing or damaged")
    if numbers[1] not in _BY_TYPE_ID:
        raise ValueError(f"its GGUF type {numbers[1]} is unknown to this qbench")
    return _BY_TYPE_ID[numbers[1]]


def _bytes_of(weight: QTensor) -> np.ndarray:
    return weight._storage.raw(slice(0, len(weight)))


def _successor(table: Mapping[QTensor, weakref.ref[QTensor]], weight: QTensor) -> QTensor | None:
    reference = table.get(weight)
    return None if reference is None else reference()
