"""Rows in a GPU's memory, and their products."""

from __future__ import annotations

import importlib
import math
from typing import Any

import numpy as np
import torch

from qbench import _arrays
from qbench._backends.cuda.tuning import Job, client
from qbench._backends.storage import Rows, Storage, elsewhere
from qbench.tune import _cache
from qbench_kernels.cuda import plain
from qbench_kernels.cuda.configs import Config, Gpu, Problem
from qbench_kernels.cuda.packed import Packed
from qbench_kernels.formats.format import Format
from qbench_kernels.planes import Planes

_CHOICES_PER_WEIGHT = 64


class CudaStorage:
    """A matrix in the GPU layout. What takes or gives tensors never waits for the device."""

    def __init__(self, fmt: Format, matrix: Packed, gpu: Gpu | None) -> None:
        self.format, self.rows, self.cols, self.matrix = fmt, matrix.rows, matrix.layout.cols, matrix
        self.device, self.gpu = str(matrix.data.device), gpu
        self._backend: Any = importlib.import_module("qbench_kernels.cuda.fused") if gpu else plain
        self._choices: dict[tuple[int, torch.dtype, int], tuple[Problem, Config]] = {}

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
            return self._backend.decode(self.matrix.view(rows), dtype)

    @torch.compiler.disable
    def gather(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The rows that `ids` name. One that does not exist is NaN, since a check would have to wait."""
        self._check_reachable(indices=ids)
        shape = (*ids.shape, self.cols)
        if not (ids.numel() and self.rows):
            return ids.new_full(shape, math.nan, dtype=dtype)
        with torch.cuda.device_of(ids):
            return self._backend.gather(self.matrix, _flat_ids(ids), dtype).view(shape)

    @torch.compiler.disable
    def multiply(
        self, x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None, precision: str
    ) -> torch.Tensor:
        """An `out` that is contiguous must not overlap a contiguous x or bias."""
        self._check_reachable(x=x, bias=bias, out=out)
        shape, inputs = (*x.shape[:-1], self.rows), self._inputs(x)
        in_place = out is not None and out.dtype is inputs.dtype and out.is_contiguous() and not out.is_neg()
        y = out if out is not None and in_place else inputs.new_empty(shape)
        if y.numel():
            bias = None if bias is None else bias.resolve_neg().contiguous()
            with torch.cuda.device_of(x):  # also for the choice, which asks about this device's stream
                choice = self._choose(inputs) if self.gpu else ()
                self._backend.multiply(inputs, self.matrix, bias, y.detach().view(-1, self.rows), *choice)
        if out is None:
            return y.to(x.dtype)
        if not in_place:
            return out.copy_(y)
        torch.autograd.graph.increment_version(out)
        return out

    @torch.compiler.disable
    def multiply_transposed(self, grad: torch.Tensor) -> torch.Tensor:
        self._check_reachable(grad=grad)
        with torch.cuda.device_of(grad):
            total = self._backend.multiply_transposed(self._inputs(grad), self.matrix)
        return total.view(*grad.shape[:-1], self.cols).to(grad.dtype)

    @torch.compiler.disable
    def multiply_experts(self, x: torch.Tensor, ids: Any, rows: int, precision: str) -> torch.Tensor:
        """An expert that does not exist gives NaN."""
        self._check_reachable(x=x)
        ids = torch.as_tensor(ids, device=x.device)
        if not (ids.numel() and self.rows):
            return x.new_full((*ids.shape, rows), math.nan)
        inputs, extra = self._inputs(x), (self.gpu,) if self.gpu else ()
        y = inputs.new_empty((*ids.shape, rows))
        with torch.cuda.device_of(x):
            self._backend.multiply_experts(inputs, self.matrix, _flat_ids(ids), y.view(-1, rows), *extra)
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
        """As a contiguous matrix, in a type that the kernels have and that can hold the weights."""
        if x.dtype is torch.float64 or (x.dtype is torch.float16 and not self.matrix.fits_float16):
            x = x.float()
        return x.resolve_neg().contiguous().view(x.shape[:-1].numel(), x.shape[-1])

    def _choose(self, x: torch.Tensor) -> tuple[Problem, Config]:
        key = (len(x), x.dtype, _cache.generation)
        choice = self._choices.get(key)
        if choice is None:
            assert self.gpu
            job = Job(self.gpu, self.format, x.dtype, x.device, self.rows, self.cols, len(x))
            # A race would wait for the device, which ends a capture.
            is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
            choice = job.problem, client.config_for(job, may_tune=not is_captured)
            if len(self._choices) >= _CHOICES_PER_WEIGHT:
                self._choices.clear()
            if not is_captured:
                self._choices[key] = choice
        return choice


def _flat_ids(ids: torch.Tensor) -> torch.Tensor:
    return ids.long().contiguous().view(-1)
