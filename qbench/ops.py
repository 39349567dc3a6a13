"""qmatmul: checks its arguments, and brings them to the float32 that the kernels take."""

from __future__ import annotations

from typing import Any

import numpy as np

from qbench import _arrays
from qbench._dispatch import plan_for
from qbench.tensor import QTensor
from qbench_kernels.codegen.memory import address

_PRECISIONS = ("int8", "float")
_FLOAT32 = np.dtype(np.float32)
_torch_ops: Any = None


def qmatmul(x: Any, w: QTensor, bias: Any = None, *, out: Any = None, precision: str = "int8") -> Any:
    """`x @ W.T + bias`, as `torch.nn.functional.linear`, without expanding the weights.

    `x` is (..., cols), from NumPy or torch, and the result is of its kind and dtype. Precision "int8"
    rounds each block of `x` to 8 bits, as llama.cpp does, and "float" does not.
    """
    if not isinstance(w, QTensor):
        raise TypeError(f"w must be a QTensor, not {type(w).__name__}; see qbench.quantize")
    is_plain = type(x) is np.ndarray and x.dtype is _FLOAT32
    is_torch = not is_plain and _arrays.check_floats(x, "x")
    shape, w_shape = x.shape, w._shape
    if len(w_shape) != 2:
        raise ValueError(f"w must be a matrix, but its shape is {w_shape}; index its leading dimensions")
    if not shape or shape[-1] != w_shape[1]:
        raise ValueError(
            f"x must have the shape (..., {w_shape[1]}) to match w {w_shape}, not {tuple(shape)}"
        )
    check_precision(precision)
    if bias is not None:
        check_bias(bias, w)
        _check_bias_gradient(bias, x)
    if out is not None:
        _check_out(out, x, w, bias)
    if is_torch:
        return (_torch_ops or _import_torch_ops()).qmatmul(x, w, bias, out, precision)
    if w._storage.on_device:
        raise ValueError(f"x is a NumPy array, but w is on {w.device}; pass a torch tensor on that device")

    if is_plain and (out is None or out.flags.c_contiguous):
        y = np.empty((*shape[:-1], w_shape[0]), _FLOAT32) if out is None else out
        _multiply(x, w, bias, y, precision)
        return y
    y = np.empty((*shape[:-1], w_shape[0]), _FLOAT32)
    with np.errstate(over="ignore"):  # what float32 or the result's type cannot hold becomes infinite
        _multiply(np.asarray(x, _FLOAT32), w, bias, y, precision)
        if out is None:
            return y.astype(x.dtype, copy=False)
        out[...] = y
    return out


def check_precision(precision: str) -> None:
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        raise ValueError(f"precision must be 'int8' or 'float', not {precision!r}")


def _import_torch_ops() -> Any:
    """On first use, as it imports torch. Dynamo can follow this, unlike importlib behind a cache."""
    global _torch_ops
    from qbench import _torch_ops as module

    _torch_ops = module
    return module


def _multiply(x: np.ndarray, w: QTensor, bias: Any, y: np.ndarray, precision: str) -> None:
    """From float32 `x` of any strides into contiguous float32 `y`."""
    rows, cols = w._shape
    if not y.size:
        return
    stride = 4 * cols
    if not x.flags.c_contiguous:
        x = x.reshape(-1, cols)
        x = x if x.strides[1] == 4 else np.ascontiguousarray(x)
        stride = x.strides[0]
    if bias is not None:
        bias = np.ascontiguousarray(_arrays.as_numpy(bias), _FLOAT32)
    panels = w._storage.panels()
    plan = plan_for(panels, y.size // rows, precision)
    plan.run(panels.address, address(x), stride, address(y), 0 if bias is None else address(bias))


def check_bias(bias: Any, w: QTensor) -> None:
    _arrays.check_floats(bias, "bias")
    if bias.shape != w._shape[:1]:
        raise ValueError(
            f"bias must have the shape {w._shape[:1]} to match w {w._shape}, not {tuple(bias.shape)}"
        )


def _check_bias_gradient(bias: Any, x: Any) -> None:
    if _arrays.is_torch(bias) and bias.requires_grad and not _arrays.is_torch(x):
        raise TypeError(
            "bias requires a gradient, which a NumPy result cannot carry; pass x as a torch tensor"
        )


def _check_out(out: Any, x: Any, w: QTensor, bias: Any) -> None:
    _arrays.check_floats(out, "out")
    if _arrays.is_torch(out) != _arrays.is_torch(x):
        raise TypeError(f"out must be of the same kind as x: {type(x).__name__}, not {type(out).__name__}")
    if out.dtype != x.dtype:
        raise TypeError(f"out must have x's dtype {x.dtype}, not {out.dtype}")
    if tuple(out.shape) != (shape := (*x.shape[:-1], w._shape[0])):
        raise ValueError(f"out must have the shape {shape}, not {tuple(out.shape)}")
    if w._storage.on_device and _arrays.is_torch(out):
        _check_device_memory(out, x, bias)
        return
    target = _arrays.as_numpy(out)
    if not target.flags.writeable:
        raise ValueError("out is read-only")
    if (
        target.size
        and not target.flags.forc
        and _overlaps_itself(target.shape, target.strides, target.itemsize)
    ):
        raise ValueError("out's elements overlap each other in memory")
    for name, source in (("x", x), ("bias", bias)):
        if source is not None and np.shares_memory(target, _arrays.as_numpy(source)):
            raise ValueError(f"out overlaps {name} in memory")


def _check_device_memory(out: Any, x: Any, bias: Any) -> None:
    """By addresses alone. What is not contiguous goes through a copy, and so may overlap."""
    if out.numel() and _overlaps_itself(out.shape, out.stride(), 1):
        raise ValueError("out's elements overlap each other in memory")
    for name, source in (("x", x), ("bias", bias)):
        if _arrays.is_torch(source) and source.is_contiguous() and out.is_contiguous():
            start = max(out.data_ptr(), source.data_ptr())
            if start < min(out.data_ptr() + out.nbytes, source.data_ptr() + source.nbytes):
                raise ValueError(f"out overlaps {name} in memory")


def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
