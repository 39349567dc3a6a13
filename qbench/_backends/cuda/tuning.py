"""The fused kernels' keys, candidates and trials in the tuner."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qbench._backends.tuning import MatmulClient
from qbench._measure import cuda_clock
from qbench.tune import _checksum
from qbench_kernels import cache
from qbench_kernels.cuda import configs, plain
from qbench_kernels.cuda.configs import Config, Gpu, Problem
from qbench_kernels.cuda.packed import Packed
from qbench_kernels.formats.format import Format
from qbench_kernels.formats.sample import random_planes

_POOL_ROWS = 64
_MOST_COPIES = 64  # a model of matrices so small that these fit in the L2 cache may stay there too
_SECONDS = 0.002  # of single calls for each candidate; every one is the mean of a whole graph
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclasses.dataclass(frozen=True)
class Job:
    gpu: Gpu
    format: Format
    dtype: torch.dtype
    device: torch.device
    rows: int
    cols: int
    tokens: int
    is_tf32: bool = False  # whether cuBLAS may round its float32 inputs, as far as float16 would

    @property
    def block_size(self) -> int:
        return self.format.block_size

    @property
    def problem(self) -> Problem:
        return Problem(self.gpu, self.rows, self.cols, self.tokens, self.dtype is torch.float32)


class _CudaClient(MatmulClient):
    most_tokens = 1024

    def default(self, job: Job) -> Config:
        return configs.default(job.problem)

    def rivals(self, job: Job) -> dict[str, Config]:
        return {repr(config): config for config in configs.candidates(job.problem)}

    def trial(self, job: Job) -> tuple[_Trial]:
        return (_Trial(job.problem, job.format, job.dtype, job.device),)

    def tuner_options(self, job: Job) -> dict[str, Any]:
        return {
            "operation": f"cuda qmatmul {'tf32' if job.is_tf32 else str(job.dtype).removeprefix('torch.')}",
            "tolerance": _TOLERANCES[torch.float16 if job.is_tf32 else job.dtype],
            "device": job.gpu.name,
            "layout": job.format.name,
            "threads": 0,
            "checksum": kernel_checksum(),
            "seconds": _SECONDS,
            "clock": lambda: _Trial.elapsed,
        }


client = _CudaClient()


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # from torch 2.9 on
    return matmul.allow_tf32 if precision is None else precision == "tf32"


@functools.cache
def kernel_checksum() -> str:
    triton = importlib.import_module("triton")
    return _checksum.checksum((cache.source_digest(Path(configs.__file__).parent), triton.__version__))


class _Trial:
    """A made-up matmul whose calls take turns on copies of the weights, so that these come from memory."""

    elapsed = 0.0  # the tuner's clock, which moves only by what the GPU's events report

    def __init__(self, problem: Problem, fmt: Format, dtype: torch.dtype, device: torch.device) -> None:
        self.problem, random = problem, np.random.default_rng(0)
        planes = random_planes(fmt.scheme, _POOL_ROWS, problem.cols, random)
        pool = Packed.build(fmt.scheme, _POOL_ROWS, problem.cols, planes.select, device)
        data = pool.data.repeat(math.ceil(problem.rows / _POOL_ROWS), 1)
        matrix = dataclasses.replace(pool, data=data).view(slice(0, problem.rows))
        copies = min(_MOST_COPIES, math.ceil(cuda_clock.cold_bytes(device) / data.nbytes))
        self._matrices = [matrix] + [
            dataclasses.replace(matrix, data=matrix.data.clone()) for _ in range(copies - 1)
        ]
        self._x = torch.from_numpy(random.standard_normal((problem.tokens, problem.cols), np.float32))
        self._x = self._x.to(device, dtype)
        self._timed: dict[Config, tuple[torch.Tensor, Any]] = {}

    def __deepcopy__(self, memo: dict[int, object]) -> _Trial:
        return self  # each config has an output of its own

    def reference(self) -> torch.Tensor:
        """In float64, which TF32 leaves alone. The rows repeat, so the first ones give all."""
        rows = self.problem.rows
        weights = plain.decode(self._matrices[0].view(slice(0, min(rows, _POOL_ROWS))), torch.float64)
        return (self._x.double() @ weights.T).float().repeat(1, math.ceil(rows / _POOL_ROWS))[:, :rows]

    def run(self, config: Config | None) -> torch.Tensor:
        """The product, which moves the clock by the time that it takes in a CUDA graph."""
        from qbench_kernels.cuda import fused

        config = config or configs.default(self.problem)
        if config not in self._timed:
            x, problem, turns = self._x, self.problem, itertools.cycle(self._matrices)
            y = x.new_full((len(x), problem.rows), math.nan)
            self._timed[config] = (
                y,
                cuda_clock.sampler(
                    lambda: fused.multiply(x, next(turns), None, y, problem, config),
                    x.device,
                    turns=len(self._matrices),
                ),
            )
        y, sampler = self._timed[config]
        _Trial.elapsed += sampler.seconds(1)
        return y
