"""The CPU kernels' keys, candidates and checksum in the tuner."""

from __future__ import annotations

import dataclasses
from typing import Any

from qbench._backends.cpu.preferences import kernel_checksum, preferences
from qbench._backends.tuning import MatmulClient
from qbench.tune import Winner
from qbench_kernels import formats
from qbench_kernels.cpu import configs
from qbench_kernels.cpu.plan import Config, Problem

_OPERATION = "cpu qmatmul"
_FLOAT_TOLERANCE = 1e-5


class _CpuClient(MatmulClient):
    most_tokens = 512

    def default(self, problem: Problem) -> Config:
        return configs.default(problem, _chosen(problem))

    def rivals(self, problem: Problem) -> dict[str, Config]:
        def name(config: Config) -> str:
            return " ".join(f"{field}={value}" for field, value in dataclasses.asdict(config).items())

        return {name(config): config for config in configs.candidates(problem, _chosen(problem))[1:]}

    def trial(self, problem: Problem) -> tuple[Any, ...]:
        from qbench._backends.cpu.trial import Trial  # an untuned call need not import all that measures

        trial = Trial(problem, self.default(problem))
        return trial, trial.new_output()

    def tuner_options(self, problem: Problem) -> dict[str, Any]:
        scheme = problem.layout.scheme
        names = "/".join(name for name, entry in formats.BY_NAME.items() if entry.scheme == scheme)
        return {
            "operation": f"{_OPERATION} {problem.precision}",
            "tolerance": 0 if problem.precision == "int8" else _FLOAT_TOLERANCE,
            "layout": f"{names or scheme} {problem.isa.name}",
            "threads": problem.threads,
            "checksum": kernel_checksum(),
        }


client = _CpuClient()


def _chosen(problem: Problem) -> configs.Choices:
    return preferences(problem.isa).chosen if problem.precision == "int8" else {}


def is_outdated(winner: Winner) -> bool:
    """Whether this is a CPU matmul's winner among kernels that have changed since."""
    return winner.operation.startswith(_OPERATION) and winner.checksum != kernel_checksum()
