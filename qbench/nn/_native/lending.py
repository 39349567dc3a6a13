"""A caller's `DynamicCache`, while the step's own cache has its contents.

Copying them after each step would cost more than the step. So its layers are lent: each becomes an instance
of a subclass that knows its length, and gets its tensors and its own class back as soon as anyone touches
them. The next step then copies them in again, so whatever was done to them takes effect.

Layers change one at a time, and always between two forms of the same contents. New contents arrive in one
assignment, to the `Loan` that they share. So wherever Ctrl-C falls, the cache is right.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from qbench._arrays import as_numpy
from qbench._decoding.cache import Context
from qbench.nn import _private
from qbench.nn._native import kv_cache
from qbench.nn._native.kv_cache import PADDING, UNKNOWN, Rows
from qbench.nn._native.step import CacheLayout, Step

_LOAN = "_qbench_loan"  # in a lent layer: the loan, and the layer's number
_IDS = "_qbench_ids"  # in the first attention layer, once it is back: its keys, and the tokens that gave them
_WHOLE = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__", "device")


class Loan:
    def __init__(self, layout: CacheLayout, rows: Rows) -> None:
        self.layout, self.rows = layout, rows
        self.lent: list[Any] | None = None  # weak references to a cache's layers, while it has them all
        self._derived: tuple[Hashable, Rows, Loan] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Ctrl-C may leave one in a layer that is not lent, where it means nothing."""
        return tuple, ()

    def derived(self, change: Hashable, make: Callable[[Rows], Rows | None]) -> Loan | None:
        """A cache reorders or crops its layers one by one. They all arrive at the same new loan."""
        if not (last := self._derived) or last[0] != change or last[1] is not self.rows:
            if (rows := make(self.rows)) is None:
                return None
            last = self._derived = change, self.rows, Loan(self.layout, rows)
        return last[2]


def rows_in(step: Step, cache: Any, is_real: np.ndarray) -> Rows:
    """`is_real` is the call's mask for the positions that the cache has seen."""
    if not is_real.shape[1]:
        return Rows.empty(step, len(is_real))
    if (loan := _loan_of(step.layout, cache)) and np.array_equal((rows := loan.rows).is_real, is_real):
        return rows
    known, ids = _known_ids(cache), np.full(is_real.shape, UNKNOWN)
    if len(known) == len(ids):
        ids[:, : known.shape[1]] = np.maximum(known, UNKNOWN)
    return kv_cache.rows_of(step, cache, is_real, ids)


def anchors(step: Step, cache: Any, rows: Rows) -> Sequence[int | None]:
    """For each sequence, how far back its windows have to reach for this cache's layers."""
    windowed = _windowed(step, cache)
    if not all(layer and kv_cache.slides(layer) for layer in windowed):
        return [0] * len(rows.contexts)
    if any(map(_private.is_recording, windowed)):
        return rows.is_real[:, : rows.anchor].sum(1).tolist()
    return [None] * len(rows.contexts)


def advance(step: Step, cache: Any, rows: Rows, contexts: Sequence[Context], is_real: np.ndarray) -> Rows:
    """Give the cache, which has `rows`, the new contexts. `is_real` is the mask of the new positions."""
    is_real = np.concatenate([rows.is_real, is_real], 1)
    is_recording = any(map(_private.is_recording, _windowed(step, cache)))
    new = Rows(tuple(contexts), is_real, rows.anchor if is_recording else is_real.shape[1], rows.hidden)
    (_loan_of(step.layout, cache) or _lend(cache, Loan(step.layout, rows))).rows = new
    return new


def forget_other_text(cache: Any, ids: np.ndarray, is_real: np.ndarray) -> None:
    """Drop what the cache has read that is not a start of this text, and leave a token to read."""
    known, past = _known_ids(cache), kv_cache.length_of(cache)
    if not past or not known.size or len(known) % len(ids):
        return
    size, beams = min(known.shape[1], ids.shape[1]), len(known) // len(ids)
    known, new, is_real = known[:, :size], *(each[:, :size].repeat(beams, 0) for each in (ids, is_real))
    differs = np.where(known == PADDING, is_real, (known != new) & (known != UNKNOWN)).any(0)
    keep = min(int(differs.argmax()) if differs.any() else past, ids.shape[1] - 1)
    if keep >= past:
        return
    loan = _loan_in(cache.layers[0])
    if loan and _loan_of(loan.layout, cache) and (rows := loan.rows.cropped(loan.layout, keep)):
        loan.rows = rows
    elif keep and all(getattr(layer, "is_sliding", None) is False for layer in cache.layers):
        cache.crop(keep - past)
    else:
        cache.reset()


def _windowed(step: Step, cache: Any) -> list[Any]:
    """The layers that attend within a window. None stands for one that the cache has yet to make."""
    if cache is None or not any(step.cache.windows):
        return []
    indices = [each.layer for each in step.cache.attention if step.cache.windows[each.table]]
    return [cache.layers[index] if index < len(cache.layers) else None for index in indices]


def _known_ids(cache: Any) -> np.ndarray:
    """They hold for as long as a layer has the keys that it got with them, or a start of those."""
    for layer in cache.layers:
        if loan := _loan_in(layer):
            return loan.rows.ids()
        given, ids = _own(layer).get(_IDS, (None, None))
        if given is not None and (keys := layer.keys) is not None and _place(keys) == _place(given):
            return as_numpy(ids)[:, : kv_cache.length_of(cache)]
        if "keys" in _own(layer):
            break
    return np.empty((0, 0), int)


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.stride(), len(tensor)


def _own(layer: Any) -> dict[str, Any]:
    return object.__getattribute__(layer, "__dict__")


def _loan_in(layer: Any) -> Loan | None:
    return _own(layer)[_LOAN][0] if type(layer) in _LENT else None


def _loan_of(layout: CacheLayout, cache: Any) -> Loan | None:
    """If all layers of the layout are lent to its step, and are in their places."""
    layers = cache.layers
    if (
        len(layers) <= layout.last
        or not (loan := _loan_in(layers[layout.first]))
        or loan.layout is not layout
    ):
        return None
    if loan.lent != (references := list(map(weakref.ref, layers))):
        if not all(_loan_in(layers[n]) and _own(layers[n])[_LOAN] == (loan, n) for n in layout.layers):
            return None
        loan.lent = references
    return loan


def _lend(cache: Any, loan: Loan) -> Loan:
    while len(cache.layers) <= loan.layout.last:
        cache.layers.append(cache.layer_class_to_replicate())
    for index in loan.layout.layers:
        own = _own(layer := cache.layers[index])
        _move_to(layer, loan, index)
        _set_class(layer, _lent_class(layer.__class__))
        if "keys" in own:
            own.update(keys=None, values=None)
            own.pop(_IDS, None)
    return loan


def _move_to(layer: Any, loan: Loan, index: int) -> None:
    if old := _loan_in(layer):
        old.lent = None
    _own(layer)[_LOAN] = loan, index


def _give_back(layer: Any) -> None:
    (loan, index), kind, own = _own(layer)[_LOAN], layer.__class__, _own(layer)
    loan.lent = None
    rows, plain = loan.rows, object.__new__(kind)
    vars(plain).update(own)
    if rows.columns:
        kv_cache.fill_layer(loan.layout, rows, index, plain)
    elif "keys" in own:
        plain.reset()
    if "keys" in own and rows.columns and index == loan.layout.cache.attention[0].layer:
        vars(plain)[_IDS] = plain.keys, torch.from_numpy(rows.ids())
    own.update(vars(plain))
    _set_class(layer, kind)
    own.pop(_LOAN, None)


_set_class = vars(object)["__class__"].__set__
_LENT: set[type] = set()


@functools.cache
def _lent_class(kind: Any) -> type:
    class Lent(kind):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return kind(*args, **kwargs)

        def __getattribute__(self, name: str) -> Any:
            if name == "__class__":
                return kind
            if name == "is_initialized" and name in _own(self):
                return self.get_seq_length() > 0
            if name in _WHOLE or (name in _own(self) and name not in _private.LAYER_SETTINGS):
                _give_back(self)
            return object.__getattribute__(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name != _private.RECORDS or "keys" not in _own(self):
                _give_back(self)
            object.__setattr__(self, name, value)

        def get_seq_length(self) -> int:
            return _own(self)[_LOAN][0].rows.columns

        def reorder_cache(self, beam_idx: Any) -> None:
            if not _select(self, lambda count: beam_idx):
                kind.reorder_cache(self, beam_idx)

        def batch_select_indices(self, indices: Any) -> None:
            if not _select(self, lambda count: torch.arange(count)[indices]):
                kind.batch_select_indices(self, indices)

        def batch_repeat_interleave(self, repeats: int) -> None:
            if not _select(self, lambda count: torch.arange(count).repeat_interleave(repeats)):
                kind.batch_repeat_interleave(self, repeats)

        def crop(self, tokens_to_remove: int) -> None:
            layout, length = _own(self)[_LOAN][0].layout, self.get_seq_length()
            left = max(0, length + int(tokens_to_remove))
            is_cut_off = getattr(self, "sliding_window", np.inf) <= length and not _private.is_recording(self)
            is_plain = tokens_to_remove <= 0 and not (is_cut_off or layout.cache.recurrent)
            if not (is_plain and _move(self, left, lambda rows: rows.cropped(layout, left))):
                kind.crop(self, tokens_to_remove)

    Lent.__name__ = Lent.__qualname__ = kind.__name__
    _LENT.add(Lent)
    return Lent


def _select(layer: Any, choose: Callable[[int], Any]) -> bool:
    """`choose` gives the numbers of the new rows, from the count of the old ones."""
    numbers = choose(len(_own(layer)[_LOAN][0].rows.contexts)).reshape(-1).tolist()
    return _move(
        layer, tuple(numbers), lambda rows: rows.selected(numbers) if rows.columns and numbers else None
    )


def _move(layer: Any, change: Hashable, make: Callable[[Rows], Rows | None]) -> bool:
    loan, index = _own(layer)[_LOAN]
    if derived := loan.derived(change, make):
        _move_to(layer, derived, index)
    return bool(derived)
