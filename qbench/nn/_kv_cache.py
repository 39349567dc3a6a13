"""The KV cache of the native step: room to grow behind the tensors of an ordinary `DynamicCache`.

The layers' keys and values become views of one allocation, which the kernels append to. Anything may be done
to the cache between steps. If its tensors are then no longer those views, they are copied into a new one.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from qbench._arrays import check_memory
from qbench._measure import machine
from qbench._torch import private
from qbench_kernels.attention.cache import SLACK, Attention, State
from qbench_kernels.codegen import memory

_LEAST_ROOM = 128  # positions; a longer cache grows by an eighth
_ASKING_BYTES = 64 << 20  # below this, asking the system for its free memory costs more than it is worth

_buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()


class Buffer:
    """`length` is the number of positions that are filled."""

    def __init__(self, layers: Sequence[Attention], sequences: int, length: int) -> None:
        self.layers, self.sequences, self.length = layers, sequences, 0
        self.state = State(sequences=sequences)
        self._dtype: torch.dtype = getattr(torch, layers[0].dtype)
        self._published = 0  # the length that the cache was last given
        self._allocate(length)

    def reserve(self, length: int) -> None:
        if length + SLACK > self.state.capacity:
            old = self._views()
            self._allocate(length)
            for view, tensor in zip(self._views(), old, strict=True):
                view.numpy()[...] = tensor.numpy()  # torch's own copy hangs in a forked child

    def set_mask(self, is_seen: np.ndarray | None) -> None:
        """For the first positions of each sequence. Those that follow are all seen."""
        self._mask = None
        if is_seen is not None and not is_seen.all():
            self._mask = np.zeros((self.sequences, self.state.capacity), np.float32)
            self._mask[:, : is_seen.shape[1]][~is_seen] = -np.inf
        self.state.mask = 0 if self._mask is None else memory.address(self._mask)

    def publish(self, cache: Any) -> None:
        """Let the cache's layers show the positions that are filled."""
        while len(cache.layers) < len(self.layers):
            cache.layers.append(cache.layer_class_to_replicate())
        views = iter(self._views())
        for layer, keys, values in zip(cache.layers, views, views, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        self._published, _buffers[cache] = self.length, self

    def _allocate(self, length: int) -> None:
        capacity = length + max(_LEAST_ROOM, length // 8) + SLACK
        nbytes = self.sequences * capacity * sum(layer.position_bytes for layer in self.layers)
        if nbytes > _ASKING_BYTES and nbytes > (free := machine.available_memory()):
            raise MemoryError(
                f"the KV cache for {self.sequences} x {length:,} tokens takes {nbytes / 1e9:,.1f} GB, "
                f"and {free / 1e9:,.1f} GB are free"
            )
        is_seen = None if not self.state.mask or self._mask is None else self._mask == 0
        with torch.inference_mode(False):  # or the cache could be used in no other mode
            self._data = torch.from_numpy(memory.zeros(nbytes)).view(self._dtype)
        self.state.cache, self.state.capacity = self._data.data_ptr(), capacity
        self._own_users = private.storage_users(self._data)
        self.set_mask(is_seen)

    def _places(self) -> Sequence[tuple[tuple[int, ...], tuple[int, ...], int]]:
        """The shape, strides and offset of each layer's keys, and then of its values."""
        found, offset = [], 0
        for layer in self.layers:
            head = self.state.capacity * layer.size
            shape = (self.sequences, layer.kv_heads, self.length, layer.size)
            strides = (layer.kv_heads * head, head, layer.size, 1)
            found += [(shape, strides, offset), (shape, strides, offset + self.sequences * strides[0])]
            offset += 2 * self.sequences * strides[0]
        return found

    def _views(self) -> list[torch.Tensor]:
        return list(itertools.starmap(self._data.as_strided, self._places()))

    def _is_behind(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these are its own views, and appending would overwrite nothing that anyone can see."""
        is_shared = private.storage_users(self._data) > self._own_users + len(tensors)
        if self.length > self._published or (self.length < self._published and is_shared):
            return False
        start, size = self.state.cache, self._dtype.itemsize
        return all(
            (tensor.data_ptr(), tensor.shape, tensor.stride()) == (start + offset * size, shape, strides)
            for tensor, (shape, strides, offset) in zip(tensors, self._places(), strict=True)
        )


def buffer_for(cache: Any, layers: Sequence[Attention], sequences: int, added: int) -> Buffer:
    """With what the cache holds, and room for `added` more positions. Without a cache, it starts empty."""
    if not (past := 0 if cache is None else cache.get_seq_length()):
        return Buffer(layers, sequences, added)
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    buffer = _buffers.get(cache)
    if buffer and (buffer.layers, buffer.sequences, 2 * len(layers)) == (layers, sequences, len(tensors)):
        buffer.length = past
        if buffer._is_behind(tensors):
            buffer.reserve(past + added)
            return buffer
    wanted = [(sequences, layer.kv_heads, past, layer.size) for layer in layers for _ in "kv"]
    if [getattr(tensor, "shape", None) for tensor in tensors] != wanted:
        raise ValueError(
            f"the cache does not fit this model and batch: each of {len(layers)} layers "
            f"needs keys and values of the shape {wanted[0]}"
        )
    for tensor in tensors:
        check_memory(tensor, "the cache")
    buffer = Buffer(layers, sequences, past + added)
    buffer.length = past
    for view, tensor in zip(buffer._views(), tensors, strict=True):
        view.copy_(tensor.detach())
    return buffer
