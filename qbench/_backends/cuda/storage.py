"""Rows in a GPU's memory, and their products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from qbench import _arrays
from qbench._backends.cuda.trust import Kernels, is_capturing
from qbench._backends.cuda.tuning import Job, allows_tf32, client
from qbench._backends.storage import Rows, Storage, elsewhere
from qbench.tune import TuningError, _cache
from qbench_kernels.cuda import plain
from qbench_kernels.cuda.configs import Gpu
from qbench_kernels.cuda.packed import Packed
from qbench_kernels.formats.format import Format
from qbench_kernels.planes import Planes

_PRODUCTS_PER_WEIGHT = 64


class CudaStorage:
    """A matrix in the GPU layout. What takes or gives tensors never waits for the device."""

    def __init__(self, fmt: Format, matrix: Packed, gpu: Gpu | None) -> None:
        self.format, self.rows, self.cols, self.matrix = fmt, matrix.rows, matrix.layout.cols, matrix
        self.device, self.gpu = str(matrix.data.device), gpu
        self._kernels = Kernels(fmt, matrix, gpu)
        self._products: dict[tuple[object, ...], plain.Product] = {}

    @classmethod
    def build(cls, source: Storage, device: torch.device, gpu: Gpu | None) -> CudaStorage:
        """On any torch device, for the fused kernels of `gpu` or else for plain torch."""
        fmt, rows, cols = source.format, source.rows, source.cols
        try:
            if isinstance(source, CudaStorage):
                return cls(fmt, source.matrix.to(device), gpu)
            return cls(fmt, Packed.build(fmt.scheme, rows, cols, source.planes, device), gpu)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                f"{device} has no room for {fmt.name} weights of shape {(rows, cols)}, "
                f"which take about {rows * fmt.row_bytes(cols) / 1e6:,.0f} MB. {error}"
            ) from None

    def planes(self, rows: Rows) -> Planes:
        return self.matrix.planes(rows if isinstance(rows, slice) else self._indices(rows))

    def raw(self, rows: Rows) -> np.ndarray:
        numbers = np.arange(self.rows)[rows]
        out, step = (
            np.empty((len(numbers), self.format.row_bytes(self.cols)), np.uint8),
            self.matrix.chunk_rows,
        )
        for start in range(0, len(out), step):
            out[start : start + step] = self.format.from_planes(self.planes(numbers[start : start + step]))
        return out

    def select(self, rows: Rows) -> CudaStorage:
        """A range shares this memory. Other rows are packed anew, by way of the CPU."""
        if isinstance(rows, slice):
            return CudaStorage(self.format, self.matrix.view(rows), self.gpu)
        scheme, device = self.format.scheme, self.matrix.data.device
        matrix = Packed.build(scheme, len(rows), self.cols, lambda chunk: self.planes(rows[chunk]), device)
        return CudaStorage(self.format, matrix, self.gpu)

    # Dynamo cannot follow the launches. It sees the layers of qbench.nn as custom operators instead.
    @torch.compiler.disable
    def dequantize(self, rows: Rows, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if not isinstance(rows, slice):
            return self.gather(self._indices(rows), dtype)
        if rows.start == rows.stop:
            return self.matrix.data.new_empty((0, self.cols), dtype=dtype)
        with torch.cuda.device_of(self.matrix.data):
            return self._kernels.decode(self.matrix.view(rows), dtype)

    @torch.compiler.disable
    def gather(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The rows that `ids` name. One that does not exist is NaN, since a check would have to wait."""
        self._check_reachable(indices=ids)
        shape = (*ids.shape, self.cols)
        if not (ids.numel() and self.rows):
            return ids.new_full(shape, math.nan, dtype=dtype)
        with torch.cuda.device_of(ids):
            return self._kernels.gather(_flat_ids(ids), dtype).view(shape)

    @torch.compiler.disable
    def multiply(
        self, x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None, precision: str
    ) -> torch.Tensor:
        """An `out` that is contiguous must not overlap a contiguous x or bias."""
        self._check_reachable(x=x, bias=bias, out=out)
        inputs, batch = self._inputs(x), x.shape[:-1]
        in_place = out is not None and out.dtype is inputs.dtype and out.is_contiguous() and not out.is_neg()
        y = out if out is not None and in_place else inputs.new_empty((*batch, self.rows))
        if self.rows and (tokens := batch.numel()):
            bias = None if bias is None else bias.resolve_neg().contiguous()
            is_tf32 = inputs.dtype is torch.float32 and allows_tf32()
            key = (tokens, inputs.dtype, None if bias is None else bias.dtype, is_tf32, _cache.generation)
            with torch.cuda.device_of(x):  # also for the choice, which asks about this device's stream
                (self._products.get(key) or self._choose(*key))(inputs, bias, y)
        if out is None:
            return y if y.dtype is x.dtype else y.to(x.dtype)
        if not in_place:
            return out.copy_(y)
        torch.autograd.graph.increment_version(out)
        return out

    @torch.compiler.disable
    def multiply_transposed(self, grad: torch.Tensor) -> torch.Tensor:
        self._check_reachable(grad=grad)
        inputs = self._inputs(grad).view(grad.shape[:-1].numel(), self.rows)
        with torch.cuda.device_of(grad):
            total = self._kernels.multiply_transposed(inputs)
        return total.view(*grad.shape[:-1], self.cols).to(grad.dtype)

    @torch.compiler.disable
    def multiply_experts(self, x: torch.Tensor, ids: Any, rows: int, precision: str) -> torch.Tensor:
        """An expert that does not exist gives NaN."""
        self._check_reachable(x=x)
        ids = torch.as_tensor(ids, device=x.device)
        if not (ids.numel() and self.rows):
            return x.new_full((*ids.shape, rows), math.nan)
        inputs = self._inputs(x)
        y = inputs.new_empty((*ids.shape, rows))
        with torch.cuda.device_of(x):
            self._kernels.multiply_experts(inputs, _flat_ids(ids), y.view(-1, rows))
        return y.to(x.dtype)

    def multiply_experts_transposed(self, grad: torch.Tensor, ids: Any, rows: int) -> torch.Tensor:
        """Every expert takes every token, since asking which are chosen would wait for the device."""
        self._check_reachable(grad=grad)
        ids = torch.as_tensor(ids, device=grad.device)[..., None]
        total = grad.new_zeros((len(grad), self.cols), dtype=torch.promote_types(grad.dtype, torch.float32))
        for expert in range(self.rows // rows if rows else 0):
            weights = self.select(slice(expert * rows, (expert + 1) * rows))
            total += weights.multiply_transposed(torch.where(ids == expert, grad, 0).sum(1))
        return total.to(grad.dtype)

    def _check_reachable(self, **operands: Any) -> None:
        for name, operand in operands.items():
            if operand is not None:
                if not isinstance(operand, torch.Tensor) or operand.device != self.matrix.data.device:
                    raise elsewhere(name, operand, self.device)
                _arrays.check_memory(operand, name)

    def _indices(self, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(rows.astype(np.int64)).to(self.matrix.data.device)

    def _inputs(self, x: torch.Tensor) -> torch.Tensor:
        """Contiguous, and in a type that the kernels have and that can hold the weights."""
        if x.dtype is torch.float64 or (x.dtype is torch.float16 and not self.matrix.fits_float16):
            x = x.float()
        return (x.resolve_neg() if x.is_neg() else x).contiguous()

    def _choose(
        self, tokens: int, dtype: torch.dtype, bias: torch.dtype | None, is_tf32: bool, generation: int
    ) -> plain.Product:
        if not self.gpu:
            return self._kernels.plain_product()
        device = self.matrix.data.device
        job = Job(self.gpu, self.format, dtype, device, self.rows, self.cols, tokens, is_tf32)
        # A race would wait for the device, which ends a capture.
        is_captured = is_capturing(device)
        try:
            config = client.config_for(job, may_tune=not is_captured)
        except TuningError:  # no candidate ran; the default's own failure says why
            config = client.default(job)
        product = self._kernels.product(job.problem, config, dtype, bias)
        if len(self._products) >= _PRODUCTS_PER_WEIGHT:
            self._products.clear()
        if not is_captured:
            self._products[tokens, dtype, bias, is_tf32, generation] = product
        return product


def _flat_ids(ids: torch.Tensor) -> torch.Tensor:
    return ids.long().contiguous().view(-1)
