"""One layer's low-rank change, and the form in which a step reads it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qbench._families.parts import Part
from qbench_kernels.graph.low_rank import PANEL


class Factors(NamedTuple):
    """The layer's result gains scale * x @ a.T @ b.T. For an embedding, x is a token's one-hot row."""

    a: np.ndarray  # (rank, inputs)
    b: np.ndarray  # (outputs, rank)
    scale: float
    is_embedding: bool = False

    @property
    def rank(self) -> int:
        return len(self.a)


def checked(part: Part, factors: Factors) -> Factors:
    """In float32, if they fit the part."""
    if len(part.shape) != 2 or part.attribute != "weight" or part.transform:
        raise ValueError(f"it changes {part.module}, which is not a linear layer or an embedding")
    a, b, scale, is_embedding = factors
    outputs, inputs = part.shape[::-1] if is_embedding else part.shape
    if a.ndim != 2 or not len(a) or (a.shape[1], *b.shape) != (inputs, outputs, len(a)):
        raise ValueError(
            f"it is for another model: {part.module} has {inputs} inputs and {outputs} outputs, "
            f"but its factors have the shapes {a.shape} and {b.shape}"
        )
    a, b = a.astype(np.float32), b.astype(np.float32)
    if not (np.isfinite(a).all() and np.isfinite(b).all() and np.isfinite(scale)):
        raise ValueError(f"its change to {part.module} is not finite")
    return factors._replace(a=a, b=b)


class StepFactors(NamedTuple):
    """With int8 precision a linear layer's are float16, since reading them is most of an adapter's cost.

    Each of the rank's components is scaled by a power of two, so that none overflows or underflows.
    """

    a: np.ndarray  # (rank, inputs), or for an embedding (inputs, rank)
    b: np.ndarray  # (panels of outputs, rank, PANEL), or for an embedding (outputs, rank)
    scales: np.ndarray  # float32, (rank,)

    @classmethod
    def zeros(
        cls, rank: int, inputs: int, outputs: int, precision: str, *, is_embedding: bool
    ) -> StepFactors:
        dtype = np.float16 if precision == "int8" and not is_embedding else np.float32
        shapes = (
            [(inputs, rank), (outputs, rank)]
            if is_embedding
            else [(rank, inputs), (-(-outputs // PANEL), rank, PANEL)]
        )
        return cls(np.zeros(shapes[0], dtype), np.zeros(shapes[1], dtype), np.zeros(rank, np.float32))

    def fill(self, changes: Sequence[Factors]) -> None:
        """With the sum of the changes, whose ranks together may fall short of its own."""
        start = 0
        for array in self:
            array.fill(0)
        for a, b, scale, is_embedding in changes:
            own = slice(start, start := start + len(a))
            (a, of_a), (b, of_b) = _normalized(a), _normalized(b.T)
            self.scales[own] = np.ldexp(float(scale), of_a + of_b)
            if is_embedding:
                self.a[:, own], self.b[:, own] = a.T, b.T
            else:
                padded = np.pad(b, ((0, 0), (0, -b.shape[1] % PANEL)))
                self.a[own], self.b[:, own] = a, padded.reshape(len(b), -1, PANEL).swapaxes(0, 1)

    def named(self, module: str) -> dict[str, np.ndarray]:
        """Under the names that a graph gives them."""
        return {f"{module}.lora_{key}": array for key, array in self._asdict().items()}


def step_weights(adapter: Mapping[str, Factors], precision: str) -> dict[str, np.ndarray]:
    weights: dict[str, np.ndarray] = {}
    for module, each in adapter.items():
        own = StepFactors.zeros(
            each.rank, each.a.shape[1], len(each.b), precision, is_embedding=each.is_embedding
        )
        own.fill([each])
        weights |= own.named(module)
    return weights


def _normalized(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = rows.astype(np.float32, copy=False)
    exponents = np.frexp(np.abs(rows).max(1))[1]
    return np.ldexp(rows, -exponents[:, None]), exponents
