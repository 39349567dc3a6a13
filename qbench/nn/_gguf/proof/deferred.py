"""A tensor that is read only when it is used, and then a few rows at a time where that will do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from qbench._torch import private

_CHUNK_ELEMENTS = 1 << 20
_aten = torch.ops.aten


class Deferred(torch.Tensor):
    """`read` takes a slice of the first dimension, and gives a tensor of any dtype and device."""

    read: Callable[[slice], torch.Tensor]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[slice], Any]) -> Deferred:
        self = private.without_storage(cls, shape, dtype)
        self.read = read
        return self

    def __init__(self, *_: object) -> None:
        pass

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return torch.nn.Parameter(self.detach(), requires_grad=False)

    def rows(self, some: Any) -> torch.Tensor:
        return self.read(some).to("cpu", self.dtype)

    def whole(self) -> torch.Tensor:
        return self.rows(slice(0, len(self)) if self.ndim else ...)

    def chunks(self) -> list[slice]:
        step = max(1, _CHUNK_ELEMENTS * len(self) // self.numel())
        return [slice(start, min(start + step, len(self))) for start in range(0, len(self), step)]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A linear layer has fallen into pieces by the time that it is dispatched."""
        if function is F.linear and not kwargs and isinstance(weight := args[1], cls):
            y = _product(args[0], weight)
            return y if len(args) < 3 or args[2] is None else y + args[2]
        return private.call_without_overrides(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls):
            if operator in (_aten.detach.default, _aten.alias.default, _aten._to_copy.default):
                return cls(first.shape, kwargs.get("dtype") or first.dtype, first.read)
            if operator is _aten.copy_.default:  # as an adapter replaces a bias
                first.read = _read(args[1]).expand(first.shape).clone().__getitem__
                return first
            if operator is _aten.set_.source_Tensor and args[1] is first:  # as an adapter wraps experts
                return first
            if operator.overloadpacket.__name__.endswith("_"):
                raise NotImplementedError(f"{operator} would change weights that stay in their file")
            if operator is _aten.select.int and args[1] == 0:  # an expert
                return first.rows(slice(at := args[2] % len(first), at + 1))[0]
            if operator is _aten.embedding.default:
                return _looked_up(first, args[1])
            if operator is _aten.equal.default and isinstance(args[1], cls) and first.shape == args[1].shape:
                return all(torch.equal(first.rows(rows), args[1].rows(rows)) for rows in first.chunks())
        elif operator in (_aten.stack.default, _aten.cat.default) and all(isinstance(x, cls) for x in first):
            axis = args[1] if len(args) > 1 else 0
            if (operator is _aten.stack.default) == (axis == 0) and axis >= 0:
                return _joined(first, axis)
        return operator(*_read(args), **{key: _read(value) for key, value in kwargs.items()})


def _read(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_read(each) for each in value]
    return value.whole() if isinstance(value, Deferred) else value


def _product(x: torch.Tensor, weight: Deferred) -> torch.Tensor:
    """One buffer takes each chunk's floats in turn, since fresh memory costs more than the arithmetic."""
    columns, chunks = x.reshape(-1, x.shape[-1]).T.contiguous(), weight.chunks()
    y, floats = x.new_empty(len(weight), columns.shape[1]), x.new_empty(chunks[0].stop, weight.shape[1])
    for rows in chunks:
        torch.mm(floats[: rows.stop - rows.start].copy_(weight.read(rows)), columns, out=y[rows])
    return y.T.contiguous().view(*x.shape[:-1], -1)


def _looked_up(table: Deferred, ids: torch.Tensor) -> torch.Tensor:
    found = torch.empty((*ids.shape, table.shape[1]), dtype=table.dtype)
    if not 0 <= ids.min() <= ids.max() < len(table):
        raise IndexError(f"a table of {len(table)} rows has no row {int(ids.max())}")
    for rows in table.chunks():
        if len(near := ids[is_near := (rows.start <= ids) & (ids < rows.stop)]):
            found[is_near] = table.rows(slice(int(near.min()), int(near.max()) + 1))[near - near.min()]
    return found


def _joined(parts: Sequence[Deferred], axis: int) -> Deferred:
    """As transformers joins experts: stacked along a new first axis, or side by side along a later one."""
    shape, dtype = list(parts[0].shape), parts[0].dtype
    if axis == 0:
        return Deferred(
            (len(parts), *shape), dtype, lambda some: torch.stack([x.whole() for x in parts[some]])
        )
    shape[axis] = sum(each.shape[axis] for each in parts)
    return Deferred(shape, dtype, lambda some: torch.cat([each.rows(some) for each in parts], axis))
