"""qmatmul_experts: each token times the slices of a 3-D weight that its ids pick."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from qbench import _arrays
from qbench.ops import _multiply, check_precision
from qbench.tensor import QTensor, _BadIndexError

_views: weakref.WeakKeyDictionary[QTensor, dict[int, QTensor]] = weakref.WeakKeyDictionary()


def qmatmul_experts(x: Any, w: QTensor, ids: Any, *, precision: str = "int8") -> Any:
    """`y[t, j] = x[t] @ W[ids[t, j]].T`, for a mixture of experts.

    `x` is (tokens, cols), `w` (experts, rows, cols) and `ids` (tokens, k). The result is (tokens, k, rows),
    of `x`'s kind and dtype. Each chosen expert is read once, for all of its tokens.
    """
    if not isinstance(w, QTensor):
        raise TypeError(f"w must be a QTensor, not {type(w).__name__}; see qbench.quantize")
    _arrays.check_floats(x, "x")
    if len(w.shape) != 3:
        raise ValueError(f"w must have the shape (experts, rows, cols), not {w.shape}")
    if x.ndim != 2 or x.shape[1] != w.shape[2]:
        raise ValueError(f"x must have the shape (tokens, {w.shape[2]}) to match w, not {tuple(x.shape)}")
    check_precision(precision)
    if (device := str(x.device) if _arrays.is_torch(x) else "cpu") != w.device:
        raise ValueError(f"x is on {device}, but w is on {w.device}")
    if _arrays.is_torch(x):
        import torch

        from qbench._torch_ops import is_traced
        from qbench.nn import _experts, _ops

        if is_traced(x):  # the operator checks the ids, once they have values
            ids = ids if _arrays.is_torch(ids) else torch.as_tensor(ids, device="cpu")
            return _experts.experts(x, _ops.shared_handle(w), ids, w.shape[1], precision)
        return _experts.Experts.apply(x, w, _checked_ids(ids, len(x), w), precision)
    ids = _checked_ids(ids, len(x), w)
    with np.errstate(over="ignore"):  # what float32 or the result's type cannot hold becomes infinite
        return multiply(np.asarray(x, np.float32), w, ids, precision).astype(x.dtype, copy=False)


def _checked_ids(ids: Any, tokens: int, w: QTensor) -> Any:
    """A copy, as int64. Ids on a GPU stay there, where a check of their range would have to wait for it."""
    stays = w._storage.on_device and _arrays.is_torch(ids) and not ids.is_cpu
    if not stays:
        ids = _arrays.as_numpy(ids)
    if "int" not in str(ids.dtype):
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    if ids.ndim != 2 or len(ids) != tokens:
        raise ValueError(f"ids must have the shape ({tokens}, k) to match x, not {tuple(ids.shape)}")
    if stays:
        if str(ids.device) != w.device:
            raise ValueError(f"ids is on {ids.device}, but w is on {w.device}")
        return ids.long().clone()
    if (outside := ids[(ids < 0) | (ids >= len(w))]).size:
        raise _BadIndexError(f"ids has {outside[0]}, but w has experts 0 to {len(w) - 1}")
    return ids.astype(np.int64)


def by_expert(ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each chosen expert, with the tokens that chose it and the places in their rows of `ids`."""
    flat = ids.reshape(-1)
    order = flat.argsort(kind="stable")
    tokens, places = np.divmod(order, max(1, ids.shape[1]))
    start = 0
    for expert, count in enumerate(np.bincount(flat).tolist()):
        if count:
            yield expert, tokens[start : start + count], places[start : start + count]
            start += count


def multiply(x: np.ndarray, w: QTensor, ids: np.ndarray, precision: str) -> np.ndarray:
    """In float32, on the CPU."""
    rows = w.shape[1]
    y = np.empty((*ids.shape, rows), np.float32)
    for expert, tokens, places in by_expert(ids) if y.size else ():
        view = _view(w, expert)
        part = np.empty((len(tokens), len(view)), np.float32)
        _multiply(x[tokens], view, None, part, precision)
        y[tokens, places] = part[:, -rows:]
    return y


def _view(w: QTensor, expert: int) -> QTensor:
    """An expert in `w`'s own memory, after the few rows of others that share its first panel."""
    views = _views.setdefault(w, {})
    if expert not in views:
        _, rows, cols = w.shape
        start = expert * rows - expert * rows % w._storage.panels().isa.lanes
        storage = w._storage.select(slice(start, (expert + 1) * rows))
        views[expert] = QTensor._wrap(storage, (storage.rows, cols))
    return views[expert]
