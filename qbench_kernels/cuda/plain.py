"""Matmul by decoding a chunk of rows at a time. It needs only torch, and runs on any device.

The fused backend has the same functions. In both, tensors are contiguous and on the matrix's device,
results are not empty, and nothing waits for the device. cuBLAS follows torch's settings, such as TF32.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from qbench_kernels.cuda.packed import Packed

Decoder = Callable[[Packed, torch.dtype], torch.Tensor]
Product = Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor], None]  # of x and a bias, into y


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
    """y = x @ W.T + bias, with any leading dimensions."""
    inputs, result = x.detach().view(-1, matrix.layout.cols), y.detach().view(-1, matrix.rows)
    offsets = None if bias is None else bias.detach().to(x.dtype)
    for chunk in matrix.chunks(chunk_weights):
        weights = decoder(matrix.view(chunk), x.dtype)
        # With `out`, autocast leaves these alone.
        if offsets is None:
            torch.mm(inputs, weights.T, out=result[:, chunk])
        else:
            torch.addmm(offsets[chunk], inputs, weights.T, out=result[:, chunk])
        del weights  # so that the next chunk takes its memory


def multiply_transposed(
    grad: torch.Tensor, matrix: Packed, decoder: Decoder = decode, chunk_weights: int | None = None
) -> torch.Tensor:
    """grad @ W, in float32."""
    inputs, part = grad.detach(), grad.new_empty((len(grad), matrix.layout.cols))
    total = torch.zeros_like(part, dtype=torch.float32)
    for chunk in matrix.chunks(chunk_weights):
        total += torch.mm(inputs[:, chunk], decoder(matrix.view(chunk), grad.dtype), out=part)
    return total


def multiply_experts(x: torch.Tensor, matrix: Packed, ids: torch.Tensor, y: torch.Tensor) -> None:
    """y[i] = x[i // slots] @ W[ids[i]].T, where each expert has as many rows as y has columns.

    The ids cannot be read without waiting. So either each id's expert is gathered, or every expert
    multiplies every token, whichever decodes less.
    """
    (count, rows), slots = y.shape, len(ids) // len(x)
    experts = matrix.rows // rows
    if count < experts:
        numbers = torch.arange(rows, device=ids.device)
        for index, first in enumerate(ids.clamp(-1, experts) * rows):
            weights = gather(matrix, first + numbers, x.dtype)
            torch.mv(weights, x[index // slots].detach(), out=y[index])
        return
    product, by_slot = x.new_empty((len(x), rows)), y.fill_(math.nan).view(len(x), slots, rows)
    for expert in range(experts):
        multiply(x, matrix.view(slice(expert * rows, (expert + 1) * rows)), None, product)
        torch.where((ids == expert).view(len(x), slots, 1), product.unsqueeze(1), by_slot, out=by_slot)
