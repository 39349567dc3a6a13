"""The keys and values of the attention layers of one window, with room to grow behind them.

The tensors of the cache's layers become views of one allocation, which the kernels append to. Anything may be
done to the cache between steps. If its tensors are then no longer those views, they are copied to a new one.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from qbench._arrays import check_memory
from qbench._measure import machine
from qbench._torch import private
from qbench_kernels.attention.cache import SLACK, Attention, State
from qbench_kernels.codegen import memory

MISFIT = "the cache does not fit this model and batch"
_LEAST_ROOM = 128  # positions; a longer cache grows by an eighth
_ASKING_BYTES = 64 << 20  # below this, asking the system for its free memory costs more than it is worth


def allocate(nbytes: int, purpose: str) -> np.ndarray:
    if nbytes > _ASKING_BYTES and nbytes > (free := machine.available_memory()):
        raise MemoryError(f"{purpose} takes {nbytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")
    return memory.zeros(nbytes)


class KVBlock:
    """Its state's `past` positions are filled. They follow `_dropped` that have slid out of the window."""

    def __init__(self, shapes: dict[int, Attention], sequences: int, state: State) -> None:
        self._shapes, self._sequences, self._state = shapes, sequences, state  # shapes by layer
        self._dtype: torch.dtype = getattr(torch, next(iter(shapes.values())).dtype)
        self._window = next(iter(shapes.values())).window
        self._is_seen: np.ndarray | None = None
        self._first = self._dropped = 0  # the cache's layers show the positions from `_first` on
        self._published = 0  # the `past` that the cache was last given
        self._slides = False  # whether the cache keeps only what the next token sees

    def take(self, cache: Any, past: int, added: int) -> None:
        """Hold the `past` positions that the cache has seen, and prepare for `added` more."""
        layers = [
            cache.layers[index] for index in self._shapes if cache is not None and index < len(cache.layers)
        ]
        self._is_seen, self._slides = None, self._window > 1 and (cache is None or _slide(layers))
        added *= not self._slides  # it then grows chunk by chunk
        tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)] if past else []
        count = self._checked_count(tensors, past) if past else 0
        if past and self._resume(tensors, count, past):
            self.reserve(added)
            return
        self._allocate(count, added, past - count)
        for view, tensor in zip(self._views(), tensors, strict=False):
            check_memory(tensor, "the cache")
            view.copy_(tensor.detach())

    def reserve(self, added: int) -> None:
        if self._state.past + added + SLACK > self._state.capacity:
            self._slide()
            old = self._views()
            self._allocate(self._state.past - self._first, added, self._dropped + self._first)
            for view, tensor in zip(self._views(), old, strict=True):
                view.numpy()[...] = tensor.numpy()  # torch's own copy hangs in a forked child

    def set_mask(self, is_seen: np.ndarray | None) -> None:
        """For the first positions of each sequence. Those that follow are all seen."""
        self._is_seen, self._mask, capacity = is_seen, None, self._state.capacity
        if is_seen is not None and not (own := is_seen[:, self._dropped :][:, :capacity]).all():
            self._mask = np.zeros((self._sequences, capacity), np.float32)
            self._mask[:, : own.shape[1]][~own] = -np.inf
        self._state.mask = 0 if self._mask is None else memory.address(self._mask)

    def publish(self, cache: Any) -> None:
        while len(cache.layers) <= max(self._shapes):
            cache.layers.append(cache.layer_class_to_replicate())
        self._slide()
        views = iter(self._views())
        for index, keys, values in zip(self._shapes, views, views, strict=True):
            if not (layer := cache.layers[index]).is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = self._dropped + self._state.past
        self._published = self._state.past

    def _slide(self) -> None:
        if self._slides:
            self._first = max(self._first, self._state.past - self._window + 1)

    def _checked_count(self, tensors: Sequence[Any], past: int) -> int:
        """The number of positions in each tensor."""
        shapes = [tuple(getattr(tensor, "shape", ())) for tensor in tensors]
        fewest = min(past, self._window - 1) if self._window else past
        count = min(past, max(fewest, shapes[0][2])) if shapes and len(shapes[0]) == 4 else past
        wanted = [
            (self._sequences, each.kv_heads, count, each.size) for each in self._shapes.values() for _ in "kv"
        ]
        for number, (found, shape) in enumerate(itertools.zip_longest(shapes, wanted)):
            if found != shape:
                layer = list(self._shapes)[number // 2]
                raise ValueError(f"{MISFIT}: layer {layer} needs keys and values of the shape {shape}")
        return count

    def _resume(self, tensors: Sequence[torch.Tensor], count: int, past: int) -> bool:
        """Whether these are its own views, and appending would overwrite nothing that anyone can see."""
        if not self._published:
            return False
        start, size = self._state.cache, self._dtype.itemsize
        self._first = (tensors[0].data_ptr() - start) // next(iter(self._shapes.values())).row_bytes
        self._state.past = stop = self._first + count
        is_shared = private.storage_users(self._data) > self._own_users + len(tensors)
        if self._dropped + stop != past or stop > self._published or (stop < self._published and is_shared):
            return False
        return self._first >= 0 and all(
            (tensor.data_ptr(), tensor.stride(), tensor.dtype)
            == (start + offset * size, strides, self._dtype)
            for tensor, (_, strides, offset) in zip(tensors, self._places(), strict=True)
        )

    def _allocate(self, filled: int, added: int, dropped: int) -> None:
        length, state = filled + added, self._state
        capacity = length + max(_LEAST_ROOM, length // 8) + SLACK
        nbytes = self._sequences * capacity * sum(each.position_bytes for each in self._shapes.values())
        data = allocate(nbytes, f"the KV cache for {self._sequences} x {length:,} tokens")
        with torch.inference_mode(False):  # or the cache could be used in no other mode
            self._data = torch.from_numpy(data).view(self._dtype)
        state.cache, state.capacity = self._data.data_ptr(), capacity
        state.sequences, state.past = self._sequences, filled
        self._first, self._dropped, self._published = 0, dropped, 0
        self._own_users = private.storage_users(self._data)
        self.set_mask(self._is_seen)

    def _places(self) -> Sequence[tuple[tuple[int, ...], tuple[int, ...], int]]:
        """The shape, strides and offset of each layer's keys, and then of its values."""
        found, offset = [], 0
        for layer in self._shapes.values():
            head = self._state.capacity * layer.size
            shape = (self._sequences, layer.kv_heads, self._state.past - self._first, layer.size)
            strides = (layer.kv_heads * head, head, layer.size, 1)
            for _ in "kv":
                found.append((shape, strides, offset + self._first * layer.size))
                offset += self._sequences * strides[0]
        return found

    def _views(self) -> list[torch.Tensor]:
        return list(itertools.starmap(self._data.as_strided, self._places()))


def _slide(layers: Sequence[Any]) -> bool:
    """A layer that records its past, so that it can be cropped, keeps everything until it is."""
    return bool(layers) and all(
        each.is_sliding and not getattr(each, "record_past", False) for each in layers
    )
