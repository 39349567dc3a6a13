"""The CPU matmul as a client of the tuner: its keys, its candidates and its checksum."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

import llvmlite
import numpy as np

from qbench.tune import _checksum, _key, _tuner
from qbench.tune._cache import Winner
from qbench.tune._key import Shape
from qbench_kernels import cache, formats
from qbench_kernels.cpu import configs
from qbench_kernels.cpu.plan import Config, Problem

if TYPE_CHECKING:
    from qbench.tune._trial import Trial


# Not one config but the rule, so that where it wins, each shape of the bucket keeps its own default.
DEFAULT = "default"

_OPERATION = "cpu qmatmul"
_MOST_TOKENS = 512  # a larger batch runs as a series of token blocks, and shares this one's winner
_FLOAT_TOLERANCE = 1e-5


def config_of(problem: Problem, winner: Winner | None) -> Config:
    return (winner and _contenders(largest(problem))[winner.name]) or configs.default(problem)


def lookup(problem: Problem) -> Winner | None:
    return _tuner_for(largest(problem)).lookup(_shape(problem))


def tune(problem: Problem, *, force: bool = False) -> Winner:
    return _tuner_for(largest(problem)).tune(_shape(problem), force=force)


def is_outdated(winner: Winner) -> bool:
    """Whether this is a CPU matmul's winner among kernels that have changed since."""
    return winner.operation.startswith(_OPERATION) and winner.checksum != _kernel_checksum()


@functools.cache
def _kernel_checksum() -> str:
    folders = (Path(configs.__file__).parent, Path(formats.__file__).parent)
    return _checksum.checksum((*map(cache.source_digest, folders), llvmlite.__version__))


def _shape(problem: Problem) -> Shape:
    return problem.rows, problem.cols, min(problem.tokens, _MOST_TOKENS)


def _resized(problem: Problem, shape: Shape) -> Problem:
    rows, cols, tokens = shape
    return dataclasses.replace(
        problem, rows=rows, cols=cols + -cols % problem.layout.scheme.block_size, tokens=tokens
    )


def largest(problem: Problem) -> Problem:
    """It stands for its bucket, so that every shape there knows the same candidates."""
    return _resized(problem, _key.largest(_shape(problem)))


@functools.lru_cache(maxsize=256)
def _contenders(problem: Problem) -> dict[str, Config | None]:
    def name(config: Config) -> str:
        return " ".join(f"{field}={value}" for field, value in dataclasses.asdict(config).items())

    return {DEFAULT: None} | {name(config): config for config in configs.candidates(problem)[1:]}


@functools.lru_cache(maxsize=256)
def _tuner_for(problem: Problem) -> _tuner.Tuner:
    def inputs(shape: Shape) -> tuple[Trial, np.ndarray]:
        from qbench.tune._trial import Trial

        trial = Trial(_resized(problem, shape))
        return trial, trial.new_output()

    def candidate(config: Config | None) -> _tuner.Candidate:
        return lambda trial, out: trial.run(config, out)

    scheme = problem.layout.scheme
    names = "/".join(name for name, entry in formats.BY_NAME.items() if entry.scheme == scheme)
    return _tuner.Tuner(
        f"{_OPERATION} {problem.precision}",
        {name: candidate(config) for name, config in _contenders(problem).items()},
        inputs,
        reference=lambda trial, out: trial.verified(out),
        tolerance=0 if problem.precision == "int8" else _FLOAT_TOLERANCE,
        layout=f"{names or scheme} {problem.isa.name}",
        threads=problem.threads,
        checksum=_kernel_checksum(),
    )
