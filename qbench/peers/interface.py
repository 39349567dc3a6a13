"""What an implementation of matmul must offer to be timed beside the others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qbench.tensor import QTensor
from qbench_kernels.codegen import memory


class Unavailable(Exception):
    """The implementation is not installed, or cannot run this case. The message says which."""


@dataclass(frozen=True)
class Weights:
    """One matrix in GGUF's bytes: uint8 (rows, bytes per row), contiguous."""

    raw: np.ndarray
    format: str
    shape: tuple[int, int]

    def tensor(self) -> QTensor:
        """A new copy."""
        return QTensor.from_bytes(self.raw, self.format, self.shape)


@dataclass(frozen=True)
class Call:
    """A multiplication with all its set-up done. Each `run` takes the next copy of the weights."""

    run: Callable[[], object]
    output: Callable[[], np.ndarray]  # float32 (batch, rows), once it has run
    copies: int
    matmuls: int = 1  # in one run


@dataclass(frozen=True)
class Layout:
    """Copies of the weights as one implementation holds them, until the exit stack that made it closes."""

    name: str
    nbytes: int  # of one copy
    bind: Callable[[np.ndarray], Call]  # to contiguous float32 (batch, cols); may raise Unavailable


def placed(weights: np.ndarray) -> np.ndarray:
    """A copy on huge pages and at a cache line, as our own weights are. NumPy's starts 16 bytes past one."""
    copy = memory.zeros(weights.nbytes).view(weights.dtype).reshape(weights.shape)
    copy[...] = weights
    return copy


# How many copies of so many bytes it takes to keep the weights as cold as everybody else's.
CopyCount = Callable[[int], int]
