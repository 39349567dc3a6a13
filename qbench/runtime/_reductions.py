"""Sums and extremes, and the operators that are built on them: softmax, norms and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from qbench._graph.guards import holds
from qbench._graph.nodes import (
    Constant,
    PackedProduct,
    Product,
    Reduce,
    View,
    Weight,
    apply,
    as_view,
    broadcast,
    common_shape,
    same_size,
)
from qbench.runtime import _views
from qbench.runtime._views import reshape, transpose, unsqueeze
from qbench_kernels.cpu.trust import trusted_isa
from qbench_kernels.graph import dense, sizes
from qbench_kernels.graph.sizes import Size

WIDENED_LINEAR = "qbench._torch.products.widened_linear"


def _axes(x: View, dim: Any) -> list[int]:
    dims = [] if dim is None or not x.rank else _views.listed(dim)
    return sorted(_views.axis_of(one, x.rank) for one in dims) or list(range(x.rank))


def count(x: View, dim: Any) -> Size:
    return sizes.product(x.shape[axis] for axis in _axes(x, dim))


def reduce(function: str, x: View, dim: Any, keepdim: bool) -> View:
    axes = _axes(x, dim)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    result = Reduce(tuple(x.shape[axis] for axis in kept), (_views.permute(x, kept + axes),), function).view()
    for axis in axes if keepdim else ():
        result = unsqueeze(result, axis)
    return result


def extreme(function: str, x: View, dim: Any, keepdim: bool) -> View:
    holds(count(x, dim), ">", 0)  # max and min need a non-empty axis
    return reduce(function, x, dim, keepdim)


def mean(x: View, dim: Any, keepdim: bool) -> View:
    return reduce("add", x, dim, keepdim) / count(x, dim)


def softmax(x: View, dim: Any) -> View:
    powers = apply("exp", x - reduce("max", x, dim, True))
    return powers * (1 / reduce("add", powers, dim, True))


def log_softmax(x: View, dim: Any) -> View:
    shifted = x - reduce("max", x, dim, True)
    return shifted - apply("log", reduce("add", apply("exp", shifted), dim, True))


def _normalized_axes(x: View, normalized_shape: Any) -> list[int]:
    wanted = _views.listed(normalized_shape)
    for own, size in zip(x.shape[-len(wanted) :], wanted, strict=True):
        same_size(own, _views.as_size(size))
    return list(range(-len(wanted), 0))


def rms_norm(input: View, normalized_shape: Any, weight: View | None = None, eps: Any = None) -> View:
    square = mean(input * input, _normalized_axes(input, normalized_shape), True)
    result = input * (1 / apply("sqrt", square + (torch.finfo(torch.float32).eps if eps is None else eps)))
    return result if weight is None else result * weight


def layer_norm(
    input: View, normalized_shape: Any, weight: View | None = None, bias: View | None = None, eps: Any = 1e-5
) -> View:
    centred = input - mean(input, _normalized_axes(input, normalized_shape), True)
    result = rms_norm(centred, normalized_shape, weight, eps)
    return result if bias is None else result + bias


def matmul(input: View, other: View) -> View:
    if other.rank == 1:
        return _views.squeeze(matmul(input, unsqueeze(other, 1)), -1)
    if input.rank == 1:
        return _views.squeeze(matmul(unsqueeze(input, 0), other), -2)
    same_size(input.shape[-1], other.shape[-2])
    if input.rank > 2 and other.rank == 2:
        return reshape(matmul(_views.flatten(input, 0, -2), other), (*input.shape[:-1], other.shape[1]))
    target, (rows, depth), columns = trusted_isa(), input.shape[-2:], other.shape[-1]
    width = dense.panel_width(target)
    matrix = _constant_matrix(other)
    if columns == 1 or (rows == 1 and matrix is None and other.strides[-1] != 1):
        # Dot products fill the vectors along the depth, where a tile would leave them empty or need a copy.
        across = transpose(other, -1, -2) if matrix is None else as_view(matrix.T)
        return reduce("add", unsqueeze(input, -2) * unsqueeze(across, -3), -1, False)

    stack = common_shape([input.shape[:-2], other.shape[:-2]])
    input, other = (each if each.node.dtype == "float32" else each.contiguous for each in (input, other))
    a = broadcast(input, (*stack, rows, depth))
    if matrix is not None:
        padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % width)))
        b = as_view(padded.reshape(len(padded), padded.shape[1] // width, width).swapaxes(0, 1))
        b_stack, b_strides = (0,) * len(stack), (depth * width, width)
    else:
        b = broadcast(other if other.strides[-1] == 1 else other.contiguous, (*stack, depth, columns))
        b_stack, b_strides = b.strides[:-2], (width, b.strides[-2])  # type: ignore[assignment]
    shape = (*stack, rows, columns)
    stacked = sizes.collapse(stack, [sizes.dense_strides(shape)[:-2], a.strides[:-2], b_stack])
    kernel = dense.Matmul(*stacked, rows, depth, columns, (a.strides[-2], a.strides[-1]), b_strides)
    return Product(shape, (a, b), kernel).view()


def _constant_matrix(view: View) -> np.ndarray | None:
    numbers: Sequence[Any] = (*view.shape, *view.strides, view.offset)
    if isinstance(view.node, Constant) and view.rank == 2 and all(isinstance(n, int) for n in numbers):
        first = view.node.floats.reshape(-1)[numbers[4] :]
        return np.lib.stride_tricks.as_strided(first, numbers[:2], [4 * stride for stride in numbers[2:4]])
    return None


def linear(input: View, weight: View, bias: View | None = None) -> View:
    result = matmul(input, transpose(weight, 0, -1))
    return result if bias is None else result + bias


def addmm(input: View, mat1: View, mat2: View, *, beta: Any = 1, alpha: Any = 1) -> View:
    product = matmul(mat1, mat2)
    product = product if alpha == 1 else product * alpha
    # With a beta of zero, torch ignores even the NaNs of the input.
    return product + (input if beta == 1 else apply("where", beta, input * beta, 0))


def packed_linear(x: View, weight: Weight, bias: View | None, rows: int, precision: str) -> View:
    same_size(x.shape[-1], weight.shape[1])
    operands = (x.contiguous,) if bias is None else (x.contiguous, bias.contiguous)
    return PackedProduct((*x.shape[:-1], rows), operands, weight, precision).view()
