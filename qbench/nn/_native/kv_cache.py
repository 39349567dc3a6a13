"""An ordinary `DynamicCache`, as the native step sees it: blocks of keys and values, and recurrent states.

The kernels update a recurrent state in the cache's own tensor, as transformers does.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from qbench._arrays import check_memory
from qbench._errors import import_for_models
from qbench.nn._native.kv_block import MISFIT, KVBlock, allocate
from qbench.runtime._mixers import Cached
from qbench_kernels.attention.cache import Attention, State
from qbench_kernels.attention.convolution import Convolution

_buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()


class Buffer:
    """`length` is the number of positions that it has seen."""

    def __init__(self, cached: Sequence[Cached], sequences: int) -> None:
        self.cached, self.sequences, self.length = cached, sequences, 0
        self.states = (State * (1 + max(each.slot for each in cached)))()
        by_slot: dict[int, dict[int, Attention]] = defaultdict(dict)
        for layer, shape, slot in cached:
            if isinstance(shape, Attention):
                by_slot[slot][layer] = shape
        self._growing = [self.states[slot] for slot in by_slot]
        self._blocks = [KVBlock(shapes, sequences, self.states[slot]) for slot, shapes in by_slot.items()]
        self._recurrent = [each for each in cached if each.slot not in by_slot]
        self._tensors: list[torch.Tensor] = []  # the recurrent states
        self._is_midway = False  # through a step

    def take(self, cache: Any, past: int, added: int) -> None:
        self.length, self._is_midway = past, False
        for block in self._blocks:
            block.take(cache, past, added)
        if self._recurrent:
            self._tensors = (
                [self._state_in(cache, each) for each in self._recurrent] if past else self._zeros()
            )
        for each, tensor in zip(self._recurrent, self._tensors, strict=True):
            self.states[each.slot].cache = tensor.data_ptr()

    def set_mask(self, is_seen: np.ndarray | None) -> None:
        for block in self._blocks:
            block.set_mask(is_seen)

    def begin_step(self, added: int) -> None:
        for block in self._blocks:
            block.reserve(added)
        self._is_midway = True

    def end_step(self, added: int) -> None:
        for state in self._growing:
            state.past += added
        self.length += added
        self._is_midway = False

    def publish(self, cache: Any) -> None:
        """Let the cache's layers show the positions that it has seen."""
        if self._is_midway and self._recurrent:
            self.abandon(cache)
            return
        for block in self._blocks:
            block.publish(cache)
        for each, tensor in zip(self._recurrent, self._tensors, strict=True):
            layer, name = cache.layers[each.layer], _attribute(each)
            if not getattr(layer, f"is_{name}_initialized")[0]:
                layer.lazy_initialization(**{name: tensor[:0]})
            getattr(layer, name)[0], layer.has_previous_state[0] = tensor, True
            layer.cumulative_length_linear.numpy()[...] = self.length
        _buffers[cache] = self

    def abandon(self, cache: Any) -> None:
        """After an interruption. Recurrent states cannot go back, so a cache that has any is emptied."""
        if cache is not None and self._recurrent:
            with torch.inference_mode():  # in which any tensor may be written to
                cache.reset()

    def _shape(self, cached: Any) -> tuple[int, ...]:
        return self.sequences, *cached.shape.state_shape

    def _zeros(self) -> list[torch.Tensor]:
        shapes = list(map(self._shape, self._recurrent))
        ends = np.cumsum(list(map(math.prod, shapes)))
        data = allocate(4 * int(ends[-1]), f"the recurrent state of {self.sequences} sequences")
        parts = np.split(data.view(np.float32), ends[:-1])
        with torch.inference_mode(False):
            return [torch.from_numpy(part.reshape(shape)) for part, shape in zip(parts, shapes, strict=True)]

    def _state_in(self, cache: Any, cached: Cached) -> torch.Tensor:
        layer, name = cache.layers[cached.layer], _attribute(cached)
        tensor = getattr(layer, name)[0] if layer.has_previous_state[0] else None
        if tensor is None or tensor.shape != self._shape(cached):
            raise ValueError(
                f"{MISFIT}: layer {cached.layer} needs {name} of the shape {self._shape(cached)}"
            )
        check_memory(tensor, "the cache")
        if (
            tensor.is_cpu
            and tensor.dtype is torch.float32
            and tensor.is_contiguous()
            and not tensor.requires_grad
        ):
            return tensor
        with torch.inference_mode(False):
            return tensor.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)


def _attribute(cached: Cached) -> str:
    return "conv_states" if isinstance(cached.shape, Convolution) else "recurrent_states"


def length_of(cache: Any) -> int:
    """A recurrent layer gives its count as a tensor."""
    return 0 if cache is None else int(cache.get_seq_length())


def obstacle(cache: Any, cached: Sequence[Cached]) -> str:
    """Why the step cannot fill the layers of this `DynamicCache` as transformers would; empty if it can."""
    kinds = import_for_models("transformers.cache_utils")
    sliding: dict[int, bool] = {}  # by slot
    for index, shape, slot in cached:
        layer: Any = cache.layers[index] if index < len(cache.layers) else None
        kind = cache.layer_class_to_replicate if layer is None else type(layer)
        if isinstance(shape, Attention):
            slides = kind is kinds.DynamicSlidingWindowLayer and layer.sliding_window == shape.window
            fits = (slides or kind is kinds.DynamicLayer) and sliding.setdefault(slot, slides) == slides
        else:
            fits = kind is kinds.LinearAttentionLayer
        if not fits:
            return f"layer {index} of the cache is of another kind than the step fills"
        if kind is kinds.LinearAttentionLayer and layer.record_past:
            return "the cache records its recurrent states"
    return ""


def buffer_for(cache: Any, cached: Sequence[Cached], sequences: int, added: int) -> Buffer:
    """With what the cache holds, and ready for `added` more positions. Without a cache, it starts empty."""
    buffer = _buffers.get(cache) if (past := length_of(cache)) else None
    if buffer is None or (buffer.cached, buffer.sequences) != (cached, sequences):
        buffer, used = Buffer(cached, sequences), {each.layer for each in cached}
        for index, layer in enumerate(cache.layers) if past else ():
            if index not in used and getattr(layer, "keys", None) is not None:
                raise ValueError(f"{MISFIT}: the model has no keys in layer {index}")
    buffer.take(cache, past, added)
    return buffer
