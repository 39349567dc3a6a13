"""Weights on a GPU: their storage, and the choice between the fused kernels and plain torch."""

from __future__ import annotations

import functools
import importlib
import math
import re
import warnings
from typing import Any

import numpy as np
import torch

from qbench import _cuda_tuning
from qbench._storage import CpuStorage, Rows
from qbench.tensor import QTensor
from qbench.tune import _cache
from qbench_kernels.cuda import plain
from qbench_kernels.cuda.configs import Config, Gpu, Problem
from qbench_kernels.cuda.packed import Packed
from qbench_kernels.formats.format import Format
from qbench_kernels.planes import Planes

_OLDEST_TRITON = (3, 6)
_OLDEST_CAPABILITY = 80
_CHOICES_PER_WEIGHT = 64


def checked_device(name: Any) -> torch.device:
    """The GPU of this name, with its index."""
    if not re.fullmatch(r"cuda(:(0|[1-9][0-9]*))?", str(name)):
        raise ValueError(f"cannot use the device {str(name)!r}: choose from 'cpu', 'cuda' and 'cuda:N'")
    if not torch.cuda.is_available():
        cause = "torch finds no GPU" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        raise ValueError(f"cannot use the device {str(name)!r}: {cause}")
    _, _, number = str(name).partition(":")
    index, count = int(number) if number else torch.cuda.current_device(), torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"cannot use the device {str(name)!r}: the last GPU is cuda:{count - 1}")
    return torch.device("cuda", index)


def move(w: QTensor, name: Any) -> QTensor:
    device = checked_device(name)
    return w if w.device == str(device) else place(w, device, _fused_gpu(device))


def place(w: QTensor, device: torch.device, gpu: Gpu | None) -> QTensor:
    """`w` in the GPU layout on any torch device, for the fused kernels of `gpu` or else for plain torch."""
    source = w._storage
    try:
        if isinstance(source, DeviceStorage):
            matrix = source.matrix.to(device)
        else:
            matrix = Packed.build(source.format.scheme, source.rows, source.cols, source.planes, device)
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"{device} has no room for {w.format} weights of shape {w.shape}, "
            f"which take about {w.nbytes / 1e6:,.0f} MB. {error}"
        ) from None
    return QTensor._wrap(DeviceStorage(source.format, matrix, gpu), w.shape)


@functools.cache
def _fused_gpu(device: torch.device) -> Gpu | None:
    found = torch.cuda.get_device_properties(device)
    gpu = Gpu(found.name, 10 * found.major + found.minor, found.multi_processor_count)
    if obstacle := _obstacle(gpu):
        _warn_once(f"qbench multiplies with plain torch on this GPU, which is much slower: {obstacle}")
        return None
    return gpu


def _obstacle(gpu: Gpu) -> str:
    """Why the fused kernels cannot run; empty if they can."""
    if torch.version.hip or gpu.capability < _OLDEST_CAPABILITY:
        return "the fused kernels need an NVIDIA GPU of compute capability 8.0 or later"
    advice = 'run pip install ".[cuda]" in qbench\'s source folder'
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return f"Triton is not installed; {advice}"
    if tuple(map(int, re.findall("[0-9]+", triton.__version__)[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is too old; {advice}"
    try:
        triton.runtime.driver.active.get_current_target()  # it builds a C module, if it finds a compiler
    except Exception as error:
        return f"Triton cannot start ({error})"
    return ""


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)


class DeviceStorage:
    """A matrix in the GPU layout. What takes or gives tensors never waits for the device."""

    on_device = True

    def __init__(self, fmt: Format, matrix: Packed, gpu: Gpu | None) -> None:
        self.format, self.rows, self.cols, self.matrix = fmt, matrix.rows, matrix.layout.cols, matrix
        self.device, self.gpu = str(matrix.data.device), gpu
        self._backend: Any = importlib.import_module("qbench_kernels.cuda.fused") if gpu else plain
        self._choices: dict[tuple[int, torch.dtype, int], tuple[Problem, Config]] = {}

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

    def select(self, rows: Rows) -> DeviceStorage:
        """A range shares this memory. Other rows are packed anew, by way of the CPU."""
        if isinstance(rows, slice):
            return DeviceStorage(self.format, self.matrix.view(rows), self.gpu)
        scheme, device = self.format.scheme, self.matrix.data.device
        matrix = Packed.build(scheme, len(rows), self.cols, lambda chunk: self.planes(rows[chunk]), device)
        return DeviceStorage(self.format, matrix, self.gpu)

    def to_cpu(self) -> CpuStorage:
        return CpuStorage(self.format, self.rows, self.cols, self.raw(slice(0, self.rows)))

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
        shape = (*ids.shape, self.cols)
        if not (ids.numel() and self.rows):
            return ids.new_full(shape, math.nan, dtype=dtype)
        with torch.cuda.device_of(ids):
            return self._backend.gather(self.matrix, _flat_ids(ids), dtype).view(shape)

    @torch.compiler.disable
    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None) -> torch.Tensor:
        """x @ W.T + bias. An `out` that is contiguous must not overlap a contiguous x or bias."""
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
        """grad @ W."""
        with torch.cuda.device_of(grad):
            total = self._backend.multiply_transposed(self._inputs(grad), self.matrix)
        return total.view(*grad.shape[:-1], self.cols).to(grad.dtype)

    @torch.compiler.disable
    def multiply_experts(self, x: torch.Tensor, ids: torch.Tensor, rows: int) -> torch.Tensor:
        """y[t, j] = x[t] @ W[ids[t, j]].T, for experts of `rows` rows. One that does not exist gives NaN."""
        if not (ids.numel() and self.rows):
            return x.new_full((*ids.shape, rows), math.nan)
        inputs, extra = self._inputs(x), (self.gpu,) if self.gpu else ()
        y = inputs.new_empty((*ids.shape, rows))
        with torch.cuda.device_of(x):
            self._backend.multiply_experts(inputs, self.matrix, _flat_ids(ids), y.view(-1, rows), *extra)
        return y.to(x.dtype)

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
            problem = Problem(self.gpu, self.rows, self.cols, len(x), x.dtype is torch.float32)
            # A race would wait for the device, which ends a capture.
            is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
            choice = problem, _cuda_tuning.config_for(problem, self.format, x, may_tune=not is_captured)
            if len(self._choices) >= _CHOICES_PER_WEIGHT:
                self._choices.clear()
            if not is_captured:
                self._choices[key] = choice
        return choice


def _flat_ids(ids: torch.Tensor) -> torch.Tensor:
    return ids.long().contiguous().view(-1)
