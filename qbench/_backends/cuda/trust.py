"""Trust, then use: a kernel serves a matrix only once it has got a small product right on this GPU.

The product has made-up weights of the matrix's format and column count, and so runs the same binary.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qbench._backends.cuda.tuning import kernel_checksum
from qbench_kernels import verdicts
from qbench_kernels.cuda import configs, plain
from qbench_kernels.cuda.configs import Config, Decode, Gpu, Matmul, Matvec, Problem
from qbench_kernels.cuda.packed import Packed
from qbench_kernels.formats.format import Format
from qbench_kernels.formats.sample import random_planes

_NAMES = {Matvec: "CUDA matrix-vector", Matmul: "CUDA tensor-core", Decode: "CUDA decode"}
# Of the NMSE: well above what is promised, which a few outputs may exceed, and far below any fault.
_LEAST_BOUND, _ROUNDINGS = 1e-9, 8
_SPARE = 3  # rows and tokens beyond a whole tile
_FEW_ROWS = 8

_failed: set[Gpu | None] = set()


class _CapturedError(Exception):
    """A check waits for the device, which would end the capture of a CUDA graph."""


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Kernels:
    """For each use of a matrix, the best code that can be trusted. The last resort is plain torch."""

    def __init__(self, fmt: Format, matrix: Packed, gpu: Gpu | None) -> None:
        self._format, self._matrix, self._gpu = fmt, matrix, gpu
        self._fused: Any = gpu and importlib.import_module("qbench_kernels.cuda.fused")

    def decode(self, matrix: Packed, dtype: torch.dtype) -> torch.Tensor:
        return self._best(_Sample.decodes, dtype, lambda module: module.decode(matrix, dtype))

    def gather(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self._best(_Sample.gathers, dtype, lambda module: module.gather(self._matrix, ids, dtype))

    def multiply_transposed(self, grad: torch.Tensor) -> torch.Tensor:
        return self._best(
            _Sample.decodes, grad.dtype, lambda module: module.multiply_transposed(grad, self._matrix)
        )

    def product(
        self, problem: Problem, config: Config, dtype: torch.dtype, bias: torch.dtype | None
    ) -> plain.Product:
        for each in (config, *configs.fallbacks(problem, config)):
            if isinstance(each, Decode):
                is_right = self._is_trusted(_Sample.decodes, each, dtype)
            else:
                is_right = self._is_trusted(_Sample.multiplies, each, dtype, bias)
            if is_right:
                fused = self._fused.prepare(self._matrix, problem, each)
                return functools.partial(_fused_or_plain, self._gpu, fused, self.plain_product())
        return self.plain_product()

    def plain_product(self) -> plain.Product:
        matrix = self._matrix
        return lambda x, bias, y: plain.multiply(x, matrix, bias, y)

    def multiply_experts(self, x: torch.Tensor, ids: torch.Tensor, y: torch.Tensor) -> None:
        if gpu := self._gpu:
            count, rows = y.shape
            problem = Problem(gpu, rows, x.shape[1], count, x.dtype is torch.float32)
            for config in (
                configs.default_for_experts(problem, self._matrix.rows // rows),
                configs.default_matvec(problem),
            ):
                if self._is_trusted(_Sample.multiplies_experts, config, x.dtype):
                    fused = functools.partial(self._fused.multiply_experts, gpu=gpu, config=config)
                    _fused_or_plain(gpu, fused, plain.multiply_experts, x, self._matrix, ids, y)
                    return
        plain.multiply_experts(x, self._matrix, ids, y)

    def _best(
        self, check: Callable[..., bool], dtype: torch.dtype, call: Callable[[Any], torch.Tensor]
    ) -> torch.Tensor:
        if not self._is_trusted(check, Decode(), dtype):
            return call(plain)
        return _fused_or_plain(self._gpu, lambda: call(self._fused), lambda: call(plain))

    def _is_trusted(
        self, check: Callable[..., bool], config: Config, dtype: torch.dtype, *more: object
    ) -> bool:
        if not (gpu := self._gpu):
            return False
        cols, device = self._matrix.layout.cols, self._matrix.data.device

        def run() -> bool:
            if is_capturing(device):
                raise _CapturedError
            return check(_Sample(self._fused, gpu, self._format, cols, device, config, dtype), *more)

        identity = (gpu, _software(), self._format.name, cols, check.__name__, config, dtype, more)
        try:
            return _fused_or_plain(
                gpu, lambda: verdicts.is_trusted(_NAMES[type(config)], identity, run), lambda: False
            )
        except _CapturedError:
            return False


def _fused_or_plain(
    gpu: Gpu | None, fused: Callable[..., Any], otherwise: Callable[..., Any], *args: Any
) -> Any:
    """Triton may have to build at any launch, even of a kernel that an earlier process has checked.

    After one failure nothing more is tried on that GPU, since each try takes seconds. No verdict is stored,
    so a process that finds the cause mended has the kernels again.
    """
    if not (_failed and gpu in _failed):
        try:
            return fused(*args)
        except (torch.OutOfMemoryError, _CapturedError):
            raise
        except Exception as error:  # from Triton's compiler, the assembler, the C compiler or the driver
            _failed.add(gpu)
            last_line = str(error).strip().rpartition("\n")[2]
            cause = f"{type(error).__name__}: {last_line}"
            warn_of_plain_torch(f"Triton could not build or launch a kernel ({cause})")
    return otherwise(*args)


@functools.cache
def warn_of_plain_torch(cause: str) -> None:
    message = f"qbench multiplies with plain torch on this GPU, which is much slower: {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=6)


@functools.cache
def _software() -> tuple[object, ...]:
    return kernel_checksum(), torch.version.cuda


class _Sample:
    """Made-up weights for a little more than one tile, and the checks on them against NumPy's float64."""

    def __init__(
        self,
        fused: Any,
        gpu: Gpu,
        fmt: Format,
        cols: int,
        device: torch.device,
        config: Config,
        dtype: torch.dtype,
    ) -> None:
        self._fused, self._gpu, self._config, self._dtype, self._device = fused, gpu, config, dtype, device
        rows, tokens = (config.rows, config.tokens) if isinstance(config, Matmul) else (_FEW_ROWS, 0)
        self._rows, self._tokens, self._random = rows + _SPARE, tokens + _SPARE, np.random.default_rng(0)
        planes = random_planes(fmt.scheme, self._rows, cols, self._random)
        self._matrix = Packed.build(fmt.scheme, self._rows, cols, planes.select, device)
        self._weights = np.add(*planes.terms(), dtype=np.float64)

    def decodes(self) -> bool:
        return self._is_close(self._fused.decode(self._matrix, self._dtype), self._weights)

    def gathers(self) -> bool:
        ids = self._random.permutation(self._rows)
        found = self._fused.gather(self._matrix, torch.from_numpy(ids).to(self._device), self._dtype)
        return self._is_close(found, self._weights[ids])

    def multiplies(self, bias_type: torch.dtype | None) -> bool:
        x, exact = self._product()
        bias = None if bias_type is None else self._draw(bias_type, self._rows) * x.shape[1] ** 0.5
        exact += 0 if bias is None else _doubles(bias)
        # A GPU with one processor does not split the columns.
        for gpu in self._gpu, dataclasses.replace(self._gpu, processors=1):
            problem = Problem(gpu, self._rows, x.shape[1], self._tokens, self._dtype is torch.float32)
            y = x.new_full(exact.shape, torch.nan)
            self._fused.multiply(x, self._matrix, bias, y, problem, self._config)
            if not self._is_close(y, exact):
                return False
        return True

    def multiplies_experts(self) -> bool:
        """Each token takes both halves of the rows, in an order of its own."""
        (x, exact), rows = self._product(), self._rows // 2
        ids = self._random.permuted(np.tile(np.arange(2, dtype=np.int64), (len(x), 1)), axis=1)
        exact = np.take_along_axis(exact[:, : 2 * rows].reshape(len(x), 2, rows), ids[..., None], 1)
        y, matrix = x.new_full((ids.size, rows), torch.nan), self._matrix.view(slice(0, 2 * rows))
        on_device = torch.from_numpy(ids.ravel()).to(self._device)
        self._fused.multiply_experts(x, matrix, on_device, y, self._gpu, self._config)
        return self._is_close(y, exact.reshape(y.shape))

    def _product(self) -> tuple[torch.Tensor, np.ndarray]:
        x = self._draw(self._dtype, self._tokens, self._weights.shape[1])
        return x, _doubles(x) @ self._weights.T

    def _draw(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32)).to(self._device, dtype)

    def _is_close(self, found: torch.Tensor, exact: np.ndarray) -> bool:
        """Row by row, so that one wrong token does not hide among the others."""
        errors = np.square(_doubles(found) - exact).mean(1)
        bound = max(_LEAST_BOUND, (_ROUNDINGS * torch.finfo(self._dtype).eps) ** 2)
        return bool((errors <= bound * np.square(exact).mean()).all())


def _doubles(tensor: torch.Tensor) -> np.ndarray:
    return tensor.cpu().double().numpy()
