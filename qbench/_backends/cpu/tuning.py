"""The CPU kernels' keys, candidates and checksum in the tuner."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

import llvmlite

from qbench._backends.tuning import MatmulClient
from qbench.tune import Winner, _checksum
from qbench_kernels import cache, codegen, formats
from qbench_kernels.cpu import configs
from qbench_kernels.cpu.plan import Config, Problem

_OPERATION = "cpu qmatmul"
_FLOAT_TOLERANCE = 1e-5


class _CpuClient(MatmulClient):
    most_tokens = 512

    def default(self, problem: Problem) -> Config:
        return configs.default(problem)

    def rivals(self, problem: Problem) -> dict[str, Config]:
        def name(config: Config) -> str:
            return " ".join(f"{field}={value}" for field, value in dataclasses.asdict(config).items())

        return {name(config): config for config in configs.candidates(problem)[1:]}

    def trial(self, problem: Problem) -> tuple[Any, ...]:
        from qbench._backends.cpu.trial import Trial  # an untuned call need not import all that measures

        trial = Trial(problem)
        return trial, trial.new_output()

    def tuner_options(self, problem: Problem) -> dict[str, Any]:
        scheme = problem.layout.scheme
        names = "/".join(name for name, entry in formats.BY_NAME.items() if entry.scheme == scheme)
        return {
            "operation": f"{_OPERATION} {problem.precision}",
            "tolerance": 0 if problem.precision == "int8" else _FLOAT_TOLERANCE,
            "layout": f"{names or scheme} {problem.isa.name}",
            "threads": problem.threads,
            "checksum": _kernel_checksum(),
        }


client = _CpuClient()


def is_outdated(winner: Winner) -> bool:
    """Whether this is a CPU matmul's winner among kernels that have changed since."""
    return winner.operation.startswith(_OPERATION) and winner.checksum != _kernel_checksum()


@functools.cache
def _kernel_checksum() -> str:
    folders = (Path(str(module.__file__)).parent for module in (configs, codegen, formats))
    return _checksum.checksum((*map(cache.source_digest, folders), llvmlite.__version__))
