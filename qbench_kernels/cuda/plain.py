"""Matmul by decoding a chunk of rows at a time. It needs only torch, and runs on any device.

The fused backend has the same functions. In both, tensors are contiguous and on the matrix's device,
results are not empty, and nothing waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from qbench_kernels.cuda.packed import Packed

Decoder = Callable[[Packed, torch.dtype], torch.Tensor]


def decode(matrix: Packed, dtype: torch.dtype) -> torch.Tensor:
    out = matrix.data.new_empty((matrix.rows, matrix.layout.cols), dtype=dtype)
    for chunk in matrix.chunks():
        out[chunk] = matrix.decode(chunk)
    return out


def gather(matrix: Packed, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The rows that int64 `ids` name, with NaN for one that does not exist."""
    out = matrix.data.new_empty((len(ids), matrix.layout.cols), dtype=dtype)
    for some, part in zip(ids.split(matrix.chunk_rows), out.split(matrix.chunk_rows), strict=True):
        existing = some.clamp(0, matrix.rows - 1)
        part.copy_(matrix.decode(existing).masked_fill_((existing != some).unsqueeze(1), math.nan))
    return out


def multiply(
    x: torch.Tensor,
    matrix: Packed,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    decoder: Decoder = decode,
    chunk_weights: int | None = None,
) -> None:
    """y = x @ W.T + bias."""
    dtype = _working_type(x)
    result = y if dtype is y.dtype else torch.empty_like(y, dtype=dtype)
    inputs, offsets = x.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
    for chunk in matrix.chunks(chunk_weights):
        weights = decoder(matrix.view(chunk), x.dtype).to(dtype)
        # With `out`, autocast leaves these alone.
        if offsets is None:
            torch.mm(inputs, weights.T, out=result[:, chunk])
        else:
            torch.addmm(offsets[chunk], inputs, weights.T, out=result[:, chunk])
        del weights  # so that the next chunk takes its memory
    if result is not y:
        y.copy_(result)


def multiply_transposed(
    grad: torch.Tensor, matrix: Packed, decoder: Decoder = decode, chunk_weights: int | None = None
) -> torch.Tensor:
    """grad @ W, in float32."""
    dtype, shape = _working_type(grad), (len(grad), matrix.layout.cols)
    inputs, part = grad.detach().to(dtype), grad.new_empty(shape, dtype=dtype)
    total = grad.new_zeros(shape, dtype=torch.float32)
    for chunk in matrix.chunks(chunk_weights):
        total += torch.mm(inputs[:, chunk], decoder(matrix.view(chunk), grad.dtype).to(dtype), out=part)
    return total


def multiply_experts(x: torch.Tensor, matrix: Packed, ids: torch.Tensor, y: torch.Tensor) -> None:
    """y[i] = x[i // slots] @ W[ids[i]].T, where each expert has as many rows as y has columns.

    The ids cannot be read without waiting. So either each id's expert is gathered, or every expert
    multiplies every token, whichever decodes less.
    """
    (count, rows), slots = y.shape, len(ids) // len(x)
    experts = matrix.rows // rows
    if count < experts:
        dtype, numbers = _working_type(x), torch.arange(rows, device=ids.device)
        product = x.new_empty(rows, dtype=dtype)
        for index, first in enumerate(ids.clamp(-1, experts) * rows):
            weights = gather(matrix, first + numbers, x.dtype).to(dtype)
            y[index] = torch.mv(weights, x[index // slots].detach().to(dtype), out=product)
        return
    product, by_slot = x.new_empty((len(x), rows)), y.fill_(math.nan).view(len(x), slots, rows)
    for expert in range(experts):
        multiply(x, matrix.view(slice(expert * rows, (expert + 1) * rows)), None, product)
        torch.where((ids == expert).view(len(x), slots, 1), product.unsqueeze(1), by_slot, out=by_slot)


def _working_type(x: torch.Tensor) -> torch.dtype:
    """Float64 where cuBLAS would narrow float32. The setting is global, so it is not ours to change."""
    return torch.float64 if x.dtype is torch.float32 and _narrows_float32() else x.dtype


def _narrows_float32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # from torch 2.9 on
    return matmul.allow_tf32 if precision is None else precision == "tf32"
