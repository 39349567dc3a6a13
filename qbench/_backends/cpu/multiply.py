"""Arrays and tensors of any float type and strides, brought to the float32 that the kernels take."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from qbench import _arrays
from qbench._backends.cpu.plans import product_for, row_major_product
from qbench._backends.storage import elsewhere
from qbench_kernels.codegen import floats
from qbench_kernels.codegen.memory import address
from qbench_kernels.codegen.threads import get_num_threads
from qbench_kernels.cpu.panels import Panels

_FLOAT32 = np.dtype(np.float32)
_TOKEN_BLOCK_ELEMENTS = 1 << 23  # of x in one native call, which bounds the memory for its records


def multiply_arrays(panels: Panels, x: np.ndarray, bias: Any, out: Any, precision: str) -> np.ndarray:
    rows, cols = panels.rows, panels.cols
    if x.dtype is not _FLOAT32 or not (out is None or out.flags.c_contiguous):
        with np.errstate(over="ignore"):  # what float32 or the result's type cannot hold becomes infinite
            y = multiply_arrays(panels, np.asarray(x, _FLOAT32).view(_FLOAT32), bias, None, precision)
            if out is None:
                return y.astype(x.dtype, copy=False)
            out[...] = y
        return out
    y = np.empty((*x.shape[:-1], rows), _FLOAT32) if out is None else out
    if y.size:
        stride = 4 * cols
        if not x.flags.c_contiguous:
            x = np.asarray(x).reshape(-1, cols)
            x = x if x.strides[1] == 4 else np.ascontiguousarray(x)
            stride = x.strides[0]
        if bias is not None:
            bias = np.ascontiguousarray(_arrays.as_numpy(bias, "bias"), _FLOAT32)
        _run(
            panels,
            y.size // rows,
            precision,
            address(x),
            stride,
            address(y),
            0 if bias is None else address(bias),
        )
    return y


def multiply_tensors(panels: Panels, x: Any, bias: Any, out: Any, precision: str) -> Any:
    rows, cols, torch, dtype = panels.rows, panels.cols, sys.modules["torch"], x.dtype
    x, bias = plain_tensor(x, "x"), None if bias is None else plain_tensor(bias, "bias")
    in_place = False
    if out is not None:
        check_reachable(out, "out")
        in_place = dtype is torch.float32 and out.is_contiguous() and not out.is_neg()
    y = out if in_place else x.new_empty(*x.shape[:-1], rows)  # a list or a keyword would double its cost
    if count := y.numel():
        _run(
            panels,
            count // rows,
            precision,
            x.data_ptr(),
            4 * cols,
            y.data_ptr(),
            0 if bias is None else bias.data_ptr(),
        )
    if out is None:
        return y if dtype is torch.float32 else y.to(dtype)
    if not in_place:
        return out.copy_(y)
    torch.autograd.graph.increment_version(out)
    return out


def multiply_experts(panels: Panels, x: np.ndarray, ids: np.ndarray, rows: int, precision: str) -> np.ndarray:
    if x.dtype is not _FLOAT32 or not x.flags.c_contiguous:
        with np.errstate(over="ignore"):
            plain = np.ascontiguousarray(x, _FLOAT32).view(_FLOAT32)
            return multiply_experts(panels, plain, ids, rows, precision).astype(x.dtype, copy=False)
    (tokens, k), cols = ids.shape, panels.cols
    y, ids = np.empty((tokens, k, rows), _FLOAT32), ids.astype(_FLOAT32)
    if y.size:
        step = max(1, _TOKEN_BLOCK_ELEMENTS // (k * cols))
        for first in range(0, tokens, step):
            product = product_for(panels.geometry, min(step, tokens - first), precision, rows, k)
            at = 4 * first
            product.run(
                panels.address, address(x) + at * cols, 0, address(y) + at * k * rows, address(ids) + at * k
            )
    return y


def takes_row_major(x: Any, weight: Any) -> bool:
    is_matrix = (
        weight.is_cpu
        and weight.ndim == 2
        and weight.is_contiguous()
        and weight.numel()
        and not weight.is_neg()
    )
    return bool(
        is_matrix
        and str(weight.dtype).removeprefix("torch.") in floats.SIZES
        and x.shape[-1:] == weight.shape[1:]
    )


def multiply_row_major(x: Any, weight: Any) -> Any:
    """x @ weight.T in float32, for tensors that `takes_row_major` has passed."""
    check_reachable(weight, "the weight")
    x, (rows, cols) = plain_tensor(x, "x"), weight.shape
    y = x.new_empty(*x.shape[:-1], rows)
    if y.numel():
        product = row_major_product(
            str(weight.dtype).removeprefix("torch."), rows, cols, y.numel() // rows, get_num_threads()
        )
        product.run(weight.data_ptr(), x.data_ptr(), 0, y.data_ptr(), 0)
    return y


def _run(panels: Panels, tokens: int, precision: str, x: int, x_stride: int, y: int, bias: int) -> None:
    while tokens > 1 and tokens * panels.cols > _TOKEN_BLOCK_ELEMENTS:
        count = max(1, _TOKEN_BLOCK_ELEMENTS // panels.cols)
        product_for(panels.geometry, count, precision).run(panels.address, x, x_stride, y, bias)
        tokens, x, y = tokens - count, x + count * x_stride, y + count * 4 * panels.rows
    product_for(panels.geometry, tokens, precision).run(panels.address, x, x_stride, y, bias)


def check_reachable(tensor: Any, name: str) -> None:
    if not tensor.is_cpu:
        raise elsewhere(name, tensor, "cpu")
    _arrays.check_memory(tensor, name)


def plain_tensor(tensor: Any, name: str) -> Any:
    """Contiguous float32 on the CPU, whose memory holds its values."""
    check_reachable(tensor, name)
    if tensor.dtype is not sys.modules["torch"].float32 or not tensor.is_contiguous() or tensor.is_neg():
        return tensor.float().resolve_neg().contiguous()
    return tensor
