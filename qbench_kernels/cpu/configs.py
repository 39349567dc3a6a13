"""The config that a problem gets untuned, and those that a tuner should try."""

from __future__ import annotations

from qbench_kernels.cpu import arithmetic
from qbench_kernels.cpu.plan import Config, Problem


def default(problem: Problem) -> Config:
    digits = len(arithmetic.derive(problem.layout.scheme, problem.isa).digits)
    if problem.precision == "float":
        return Config(2, 6, problem.tokens > 6, 256 * (problem.tokens > 6), 128, 128, 1024)
    if problem.tokens <= 8:
        return Config(2 // digits, 4, False, 0, 256, 128, 1024)
    return Config(2 // digits, 4, True, 1024, 128, 128, 0)


def candidates(problem: Problem) -> list[Config]:
    """The default first."""
    return [default(problem)]
