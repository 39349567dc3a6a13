"""A view of a packed weight. It looks into a float copy, so a write to it would be lost, and is refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qbench._tensorlike import TensorLike, refuse_write
from qbench._torch import private
from qbench._torch.private import pytree


class ReadOnly(torch.Tensor):
    """Its own views are read-only too. Any other result is a plain tensor."""

    # Here, since torch turns a TypeError in these into NotImplemented, and Python then makes a new tensor.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = refuse_write
    __setitem__ = refuse_write

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check_reads_only(function, args, kwargs := kwargs or {})
        return call_on_copies(function, args, kwargs, private.plain_tensor, ReadOnly)


def check_reads_only(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name, given = function.__name__.partition(".")[0], [*args, *kwargs.values()]
    if name in ("requires_grad_", "__set__") and given[-1] is False:
        return
    is_in_place = name == "__set__" or (name.endswith("_") and not name.endswith("__"))
    written = [kwargs.get("out"), given[0] if is_in_place or kwargs.get("inplace") else None]
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        written.append(given[1])
    if any(isinstance(each, TensorLike | ReadOnly) for each in pytree.tree_leaves(written)):
        refuse_write()


def call_on_copies(
    function: Callable[..., Any], args: Any, kwargs: Any, values_of: Callable[[Any], torch.Tensor], kind: type
) -> Any:
    """With the values of each argument of this kind. A result that shares their memory is read-only."""
    copies: list[torch.Tensor] = []

    def copy(each: Any) -> torch.Tensor:
        copies.append(values_of(each))
        return copies[-1]

    def guarded(result: Any) -> Any:
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        is_view = type(result) is torch.Tensor and any(private.shares_memory(result, each) for each in copies)
        return result.as_subclass(ReadOnly) if is_view else result

    args, kwargs = pytree.tree_map_only(kind, copy, (args, kwargs))
    result = function(*args, **kwargs)
    return tuple(map(guarded, result)) if type(result) is tuple else guarded(result)
