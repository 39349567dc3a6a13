"""The fused kernels as a client of the tuner: its keys, its candidates and its checksum."""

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

from qbench.tune import Tuner, _cache, _checksum, _key, _tuner
from qbench_kernels import cache
from qbench_kernels.cuda import configs, plain
from qbench_kernels.cuda.configs import Config, Problem
from qbench_kernels.cuda.packed import Packed
from qbench_kernels.formats.format import Format
from qbench_kernels.formats.sample import random_planes

# Not one config but the rule, so that where it wins, each shape of the bucket keeps its own default.
_DEFAULT = "default"
_MOST_TOKENS = 1024  # larger batches share this one's winner
_POOL_ROWS = 64
_MOST_COPIES = 64  # a model of matrices so small that these fit in the L2 cache may stay there too
_SECONDS = 0.002  # of single calls for each candidate; every one is the mean of a whole graph
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def config_for(problem: Problem, fmt: Format, x: torch.Tensor, *, may_tune: bool) -> Config:
    """The cached winner, else a new one if tuning is enabled, else the default."""
    tunes = may_tune and _tuner.is_enabled()
    if not tunes and _cache.is_empty():
        return configs.default(problem)
    shape = (problem.rows, problem.cols, min(problem.tokens, _MOST_TOKENS))
    largest = _resized(problem, fmt, _key.largest(shape))
    tuner = _tuner_for(largest, fmt, x.dtype, x.device)
    winner = tuner.tune(shape) if tunes else tuner.lookup(shape)
    return (winner and _contenders(largest)[winner.name]) or configs.default(problem)


def _resized(problem: Problem, fmt: Format, shape: tuple[int, ...]) -> Problem:
    rows, cols, tokens = shape
    return dataclasses.replace(problem, rows=rows, cols=cols + -cols % fmt.block_size, tokens=tokens)


def _contenders(largest: Problem) -> dict[str, Config | None]:
    """The largest problem stands for its bucket, so that every shape there knows the same candidates."""
    return {_DEFAULT: None} | {repr(config): config for config in configs.candidates(largest)}


@functools.cache
def _kernel_checksum() -> str:
    triton = importlib.import_module("triton")
    return _checksum.checksum((cache.source_digest(Path(configs.__file__).parent), triton.__version__))


@functools.lru_cache(maxsize=256)
def _tuner_for(largest: Problem, fmt: Format, dtype: torch.dtype, device: torch.device) -> Tuner:
    elapsed = [0.0]  # the tuner's clock, which moves only by what the GPU's events report

    def run(config: Config | None, trial: _Trial) -> torch.Tensor:
        y, seconds = trial.run(config or configs.default(trial.problem))
        elapsed[0] += seconds
        return y

    return Tuner(
        f"cuda qmatmul {str(dtype).removeprefix('torch.')}",
        {name: functools.partial(run, config) for name, config in _contenders(largest).items()},
        lambda shape: (_Trial(_resized(largest, fmt, shape), fmt, dtype, device),),
        reference=_Trial.exact,
        tolerance=_TOLERANCES[dtype],
        device=largest.gpu.name,
        layout=fmt.name,
        threads=0,
        checksum=_kernel_checksum(),
        seconds=_SECONDS,
        clock=lambda: elapsed[0],
    )


class _Trial:
    """A made-up matmul whose calls take turns on copies of the weights, so that these come from memory."""

    def __init__(self, problem: Problem, fmt: Format, dtype: torch.dtype, device: torch.device) -> None:
        from qbench.bench import cuda_clock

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

    def exact(self) -> torch.Tensor:
        y = self._x.new_empty((len(self._x), self.problem.rows), dtype=torch.float32)
        plain.multiply(self._x.float(), self._matrices[0], None, y)
        return y

    def run(self, config: Config) -> tuple[torch.Tensor, float]:
        """The product, and the seconds that it takes in a CUDA graph."""
        from qbench.bench import cuda_clock
        from qbench_kernels.cuda import fused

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
        return y, sampler.seconds(1)
