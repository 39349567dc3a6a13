"""Copying between the tensors of a `DynamicCache` and the step's own cache, which holds no padding.

NumPy does the copies, since torch's own hang in a forked child.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import torch

from qbench._arrays import as_numpy
from qbench._decoding import cache as paged
from qbench._decoding.cache import Context
from qbench._decoding.runner import OVERFLOW
from qbench._errors import import_for_models
from qbench._graph.nodes import Cached
from qbench.nn import _private
from qbench.nn._native.step import CacheLayout, Step
from qbench_kernels.attention.convolution import Convolution
from qbench_kernels.attention.pages import Attention
from qbench_kernels.locks import lock_of

UNKNOWN, PADDING = -1, -2
_MISFIT = "the cache does not fit this model and batch"


@dataclass(frozen=True)
class Rows:
    """A batch's contexts. Its columns are the positions that transformers counts, with the padding."""

    contexts: tuple[Context, ...]
    is_real: np.ndarray  # (sequences, columns)
    anchor: int = 0  # a sliding layer shows what the token in this column sees, and all that follows
    # By layer, the first column and the keys and values that a mask has hidden, and may show again.
    hidden: Mapping[int, tuple[int, np.ndarray]] = field(default_factory=dict)

    @classmethod
    def empty(cls, step: Step, sequences: int) -> Rows:
        return cls((step.cache.empty,) * sequences, np.empty((sequences, 0), bool))

    @property
    def columns(self) -> int:
        return self.is_real.shape[1]

    def ids(self) -> np.ndarray:
        """With PADDING, and UNKNOWN for a token that came from elsewhere."""
        ids = np.full(self.is_real.shape, PADDING, np.int32)
        ids[self.is_real] = np.concatenate([context.ids for context in self.contexts])
        return ids

    def selected(self, numbers: list[int]) -> Rows:
        hidden = {layer: (first, both[:, numbers]) for layer, (first, both) in self.hidden.items()}
        return Rows(tuple(self.contexts[n] for n in numbers), self.is_real[numbers], self.anchor, hidden)

    def cropped(self, layout: CacheLayout, columns: int) -> Rows | None:
        """None if a context cannot go back so far."""
        is_real = self.is_real[:, :columns]
        contexts: Any = tuple(map(layout.cache.trimmed, self.contexts, is_real.sum(1).tolist()))
        hidden = {n: (at, both[..., : max(0, columns - at), :]) for n, (at, both) in self.hidden.items()}
        return None if None in contexts else Rows(contexts, is_real, columns, hidden)


def length_of(cache: Any) -> int:
    """A recurrent layer gives its count as a tensor."""
    return 0 if cache is None else int(cache.get_seq_length())


def slides(layer: Any) -> bool:
    """transformers keeps everything for a window of one."""
    return layer.is_sliding and layer.sliding_window > 1


def obstacle(step: Step, cache: Any) -> str:
    """Why the step cannot fill the layers of this `DynamicCache` as transformers would; empty if it can."""
    kinds = import_for_models("transformers.cache_utils")
    for index, shape, *_ in step.graph.cached:
        layer: Any = cache.layers[index] if index < len(cache.layers) else None
        kind = cache.layer_class_to_replicate if layer is None else layer.__class__
        if not isinstance(shape, Attention):
            fits = kind is kinds.LinearAttentionLayer
        elif kind is kinds.DynamicSlidingWindowLayer:
            fits = layer.sliding_window == shape.window
        else:
            fits = kind is kinds.DynamicLayer
        if not fits:
            return f"layer {index} of the cache is of another kind than the step fills"
        if not isinstance(shape, Attention) and _private.is_recording(layer):
            return "the cache records its recurrent states"
    return ""


def fill_layer(layout: CacheLayout, rows: Rows, index: int, layer: Any) -> None:
    """Give a layer the tensors that transformers would have left in it."""
    for cached in layout.layers[index]:
        if isinstance(shape := cached.shape, Attention):
            first = max(0, rows.anchor - shape.window + 1) if slides(layer) else 0
            dtype = shape.dtype if layout.dtype is torch.float32 else _name(layout.dtype)
            keys, values = (_as_tensor(each, dtype) for each in _keys_and_values(rows, cached, first))
            _private.set_keys(layer, keys, values, rows.columns)
            continue
        states = np.zeros((len(rows.contexts), *shape.state_shape), np.float32)
        for state, context in zip(states, rows.contexts, strict=True):
            if context.length:
                stored = shape.to_stored(state)
                stored[...] = paged.state(context, cached).reshape(stored.shape)
        dtype = _name(layout.dtype) if isinstance(shape, Convolution) else "float32"
        _private.set_recurrent_state(layer, _attribute(cached), _as_tensor(states, dtype), rows.columns)


def _keys_and_values(rows: Rows, cached: Cached, first: int) -> list[np.ndarray]:
    """From a column on. Those of padding are zeros."""
    shape = cached.shape
    assert isinstance(shape, Attention)
    dims, dtype = (len(rows.contexts), shape.kv_heads, rows.columns - first, shape.size), _dtype(shape.dtype)
    both = [np.zeros(dims, dtype) for _ in "kv"]  # apart, since a pickle takes a view's whole memory
    start, hidden = rows.hidden.get(cached.layer, (0, ()))
    for target, source in zip(both, hidden, strict=False):
        source = source[:, :, max(0, first - start) :]
        target[:, :, max(0, start - first) :][:, :, : source.shape[2]] = source
    for row, (context, is_real) in enumerate(zip(rows.contexts, rows.is_real[:, first:], strict=True)):
        if count := int(is_real.sum()):
            for target, source in zip(both, paged.read(context, cached, count).view(dtype), strict=True):
                target[row][:, _columns(is_real)] = source
    return both


def rows_of(step: Step, cache: Any, is_real: np.ndarray, ids: np.ndarray) -> Rows:
    """A copy of what the layers hold. `is_real` and `ids` have a value for each of their positions."""
    for index, layer in enumerate(cache.layers):
        if index not in step.layout.layers and getattr(layer, "keys", None) is not None:
            raise ValueError(f"{_MISFIT}: the model has no keys in layer {index}")
    past, counts = is_real.shape[1], dict[int, int]()  # by table
    for cached in step.cache.attention:
        counts[cached.table] = _checked_count(cache, cached, is_real.shape, counts.get(cached.table))
    firsts = [past - counts[table] for table in range(len(counts))]
    with lock_of(step):
        contexts = [
            step.cache.blank(
                own[real], [int(real[:first].sum()) for first in firsts], step.takes_long_rope(past)
            )
            for own, real in zip(ids, is_real, strict=True)
        ]
    anchors = (first + window - 1 for first, window in zip(firsts, step.cache.windows, strict=True) if first)
    rows, hidden = Rows(tuple(contexts), is_real, max(anchors, default=0)), {}
    for cached in step.cache.attention:
        both, first = _narrowed(cache.layers[cached.layer], cached), firsts[cached.table]
        for row, (context, real) in enumerate(zip(contexts, is_real[:, first:], strict=True)):
            if context.length:
                paged.write(context, cached, both[:, row][:, :, _columns(real)].view(f"u{both.itemsize}"))
        if both.transpose(1, 3, 0, 2, 4)[~is_real[:, first:]].any():
            hidden[cached.layer] = (
                first,
                both[..., : np.flatnonzero(~is_real[:, first:].all(0))[-1] + 1, :].copy(),
            )
    for cached in step.cache.recurrent:
        _take_states(rows, cached, cache.layers[cached.layer])
    return dataclasses.replace(rows, hidden=hidden)


def _checked_count(cache: Any, cached: Cached, batch: tuple[int, ...], count: int | None) -> int:
    """The positions in a layer's tensors. Those of one window all need the same `count`."""
    shape = cached.shape
    assert isinstance(shape, Attention)
    (sequences, past), layer = batch, cache.layers[cached.layer] if cached.layer < len(cache.layers) else None
    found = [tuple(getattr(getattr(layer, name, None), "shape", ())) for name in ("keys", "values")]
    if count is None:
        fewest = min(past, shape.window - 1) if shape.window else past
        count = min(past, max(fewest, found[0][2])) if len(found[0]) == 4 else past
    if found != [wanted := (sequences, shape.kv_heads, count, shape.size)] * 2:
        raise ValueError(f"{_MISFIT}: layer {cached.layer} needs keys and values of the shape {wanted}")
    return count


def _narrowed(layer: Any, cached: Cached) -> np.ndarray:
    shape = cached.shape
    assert isinstance(shape, Attention)
    both = [as_numpy(each, "the cache") for each in (layer.keys, layer.values)]
    try:
        with np.errstate(over="raise", under="ignore"):
            return np.stack([each.astype(_dtype(shape.dtype), copy=False) for each in both])
    except FloatingPointError:
        raise ValueError(OVERFLOW) from None


def _take_states(rows: Rows, cached: Cached, layer: Any) -> None:
    shape = cached.shape
    assert not isinstance(shape, Attention)
    states, wanted = (
        _private.recurrent_state(layer, _attribute(cached)),
        (len(rows.contexts), *shape.state_shape),
    )
    if states is None or states.shape != wanted:
        raise ValueError(f"{_MISFIT}: layer {cached.layer} needs {_attribute(cached)} of the shape {wanted}")
    for context, state in zip(rows.contexts, as_numpy(states, "the cache"), strict=True):
        if context.length:
            paged.state(context, cached)[:] = shape.to_stored(state).ravel()


def _columns(is_real: np.ndarray) -> Any:
    """A slice is many times as fast."""
    (places,) = is_real.nonzero()
    is_run = len(places) and places[-1] - places[0] + 1 == len(places)
    return slice(places[0], places[-1] + 1) if is_run else places


def _attribute(cached: Cached) -> str:
    return "conv_states" if isinstance(cached.shape, Convolution) else "recurrent_states"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def _as_tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    array = array.astype(_dtype(dtype), copy=False)
    with torch.inference_mode(False):  # or the cache could be used in no other mode
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, dtype))
