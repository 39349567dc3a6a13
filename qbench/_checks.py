"""The checks on a product's arguments, which are the same in a direct call and in a traced graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from qbench import _arrays
from qbench._errors import BadIndexError
from qbench.tensor import QTensor

PRECISIONS = ("int8", "float")


def check_precision(precision: str) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision must be 'int8' or 'float', not {precision!r}")


def check_product(x: Any, w: QTensor, bias: Any, precision: str) -> bool:
    """Say whether `x` is a torch tensor."""
    if not isinstance(w, QTensor):
        raise _not_packed(w)
    is_torch, shape, w_shape = _arrays.check_floats(x, "x"), x.shape, w._shape
    if len(w_shape) != 2:
        raise ValueError(f"w must be a matrix, but its shape is {w_shape}; index its leading dimensions")
    if not shape or shape[-1] != w_shape[1]:
        raise ValueError(
            f"x must have the shape (..., {w_shape[1]}) to match w {w_shape}, not {tuple(shape)}"
        )
    check_precision(precision)
    if bias is not None:
        check_bias(bias, w)
        if not is_torch and _arrays.is_torch(bias) and bias.requires_grad:
            raise TypeError(
                "bias requires a gradient, which a NumPy result cannot carry; pass x as a torch tensor"
            )
    return is_torch


def check_bias(bias: Any, w: QTensor) -> None:
    _arrays.check_floats(bias, "bias")
    if bias.shape != w._shape[:1]:
        raise ValueError(
            f"bias must have the shape {w._shape[:1]} to match w {w._shape}, not {tuple(bias.shape)}"
        )


def check_experts(x: Any, w: QTensor, precision: str) -> bool:
    """Say whether `x` is a torch tensor."""
    if not isinstance(w, QTensor):
        raise _not_packed(w)
    is_torch = _arrays.check_floats(x, "x")
    if len(w._shape) != 3:
        raise ValueError(f"w must have the shape (experts, rows, cols), not {w._shape}")
    if x.ndim != 2 or x.shape[1] != w._shape[2]:
        raise ValueError(f"x must have the shape (tokens, {w._shape[2]}) to match w, not {tuple(x.shape)}")
    check_precision(precision)
    return is_torch


def checked_ids(ids: Any, tokens: int, w: QTensor) -> Any:
    """A copy, as int64. Ids on `w`'s GPU stay there, where a check of their range would have to wait."""
    if stays := _arrays.is_torch(ids) and not ids.is_cpu and str(ids.device) == w.device:
        _arrays.check_memory(ids, "ids")
    else:
        ids = _arrays.as_numpy(ids, "ids")
    if not ("int" in str(ids.dtype) if stays else ids.dtype.kind in "iu"):
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    if ids.ndim != 2 or len(ids) != tokens:
        raise ValueError(f"ids must have the shape ({tokens}, k) to match x, not {tuple(ids.shape)}")
    if stays:
        return ids.long().clone()
    copy = ids.astype(np.int64, order="C")
    unsigned = copy.view(np.uint64)  # where a negative id is a huge one
    if copy.size and unsigned.item(unsigned.argmax()) >= w._shape[0]:
        raise BadIndexError(f"ids has {ids[unsigned >= len(w)][0]}, but w has experts 0 to {len(w) - 1}")
    return copy


def check_indices(indices: Any) -> None:
    if not _arrays.is_torch(indices) or str(indices.dtype) not in ("torch.int64", "torch.int32"):
        found = indices.dtype if _arrays.is_torch(indices) else type(indices).__name__
        raise TypeError(f"indices must be a tensor of int64 or int32, not {found}")


def check_out(out: Any, x: Any, w: QTensor, bias: Any) -> None:
    if (is_torch := _arrays.check_floats(out, "out")) != _arrays.is_torch(x):
        raise TypeError(f"out must be of the same kind as x: {type(x).__name__}, not {type(out).__name__}")
    if out.dtype != x.dtype:
        raise TypeError(f"out must have x's dtype {x.dtype}, not {out.dtype}")
    if tuple(out.shape) != (shape := (*x.shape[:-1], w._shape[0])):
        raise ValueError(f"out must have the shape {shape}, not {tuple(out.shape)}")
    sources = {name: source for name, source in (("x", x), ("bias", bias)) if source is not None}
    if is_torch and not out.is_cpu:
        overlaps_itself = out.numel() and _overlaps_itself(out.shape, out.stride(), 1)
        overlapped = [name for name, source in sources.items() if _share_addresses(out, source)]
    else:
        target = _arrays.as_numpy(out, "out")
        if not target.flags.writeable:
            raise ValueError("out is read-only")
        is_scattered = target.size and not target.flags.forc
        overlaps_itself = is_scattered and _overlaps_itself(target.shape, target.strides, target.itemsize)
        overlapped = [
            name for name, each in sources.items() if np.shares_memory(target, _arrays.as_numpy(each, name))
        ]
    if overlaps_itself:
        raise ValueError("out's elements overlap each other in memory")
    if overlapped:
        raise ValueError(f"out overlaps {overlapped[0]} in memory")


def _share_addresses(out: Any, source: Any) -> bool:
    """On a GPU, what is not contiguous goes through a copy, and so may overlap."""
    if not (
        _arrays.is_torch(source)
        and source.device == out.device
        and source.is_contiguous()
        and out.is_contiguous()
    ):
        return False
    start = max(out.data_ptr(), source.data_ptr())
    return start < min(out.data_ptr() + out.nbytes, source.data_ptr() + source.nbytes)


def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _not_packed(w: object) -> TypeError:
    return TypeError(f"w must be a QTensor, not {type(w).__name__}; see qbench.quantize")
