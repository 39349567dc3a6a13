"""A layer's Hessian, xᵀx: damped, put in the order of rounding, and factorized for error feedback."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

# A column is independent if the others leave this share of its energy unexplained: float32 resolves no less.
_INDEPENDENT = 1e-5
_FULL_RANK = 0.9  # of the live columns. A norm or a constant input takes a few dimensions from any text
_LEAST_RANK = 1 / 16
_UNSEEN_DAMPING = 0.1  # for each missing dimension to one that is there


class Damping(NamedTuple):
    """What is added to each entry of the diagonal, as shares of itself, and of the mean and the median."""

    own: float = 0.0
    mean: float = 0.0
    median: float = 0.0


_LIGHT = Damping(mean=0.01)


class Factors(NamedTuple):
    """All in the order of rounding. A row's loss is the sum of pivot * miss² over its columns."""

    order: np.ndarray  # the column that is rounded at each turn
    damped: np.ndarray
    carry: np.ndarray  # above the diagonal: how much of column j's miss is added to column k
    pivots: np.ndarray


class Hessian:
    """From a symmetric, finite (cols, cols) with no negative diagonal entry.

    Inputs that the calibration happened to lack must not become free to spoil. So the diagonal is raised by
    `damping`, and by more where the rank is low.
    """

    def __init__(self, matrix: np.ndarray, damping: Damping = _LIGHT) -> None:
        self._unit = float(matrix.diagonal().mean(dtype=np.float64)) or 1.0
        self._matrix = (matrix / self._unit).astype(np.float32, copy=False)
        energy = self._matrix.diagonal()
        rank, live = _rank(self._matrix), np.count_nonzero(energy)
        self.is_usable, self.shortfall = rank > _LEAST_RANK * live, ""
        if not self.is_usable:
            self.shortfall = (
                "rounded plainly, as the Hessian is singular: it has far too few different inputs"
            )
        elif rank < _FULL_RANK * live:
            self.shortfall = (
                "partly rounded plainly, as the Hessian is singular: it has too few different inputs"
            )
        elif live < len(energy):
            self.shortfall = "partly rounded plainly, as some input channels are dead"
        unseen = _UNSEEN_DAMPING * (live / rank - 1) if rank else 0
        # A dead column has no share in the feedback, and is rounded like an ordinary one.
        self._diagonal = np.where(energy > 0, energy, 1) * (1 + damping.own + unseen) + damping.mean + unseen
        self._diagonal += damping.median * np.median(energy[energy > 0]) if live else 0
        self._factors: tuple[tuple[int, ...], Factors] | None = None

    def factors(self, nesting: tuple[int, ...]) -> Factors:
        """`nesting` has the falling sizes of the sets of columns that must stay together."""
        if not self._factors or self._factors[0] != nesting:
            self._factors = None  # before the next take as much memory
            self._factors = nesting, self._factorize(_loudest_first(self._matrix.diagonal(), nesting))
        return self._factors[1]

    def solve(self, rows: np.ndarray, nesting: tuple[int, ...]) -> np.ndarray:
        """Rows times the inverse of the damped matrix. Any `nesting` gives the same."""
        order, _, carry, pivots = self.factors(nesting)
        solved = np.empty_like(rows)
        solved[:, order] = (rows[:, order] / self._unit @ carry.T / pivots) @ carry
        return solved

    def _factorize(self, order: np.ndarray) -> Factors:
        damped = self._matrix.take(order, 0).take(order, 1)
        np.fill_diagonal(damped, self._diagonal[order])
        # Backwards, a Cholesky factor's inverse is the factor of the inverse, which is what GPTQ needs.
        factor, failed = lapack.spotrf(np.array(damped[::-1, ::-1]).T, lower=True, overwrite_a=True)
        if failed:
            raise ValueError("the Hessian is not positive semidefinite, so it is no xᵀx")
        roots = factor.diagonal()[::-1].copy()
        inverse, _ = lapack.strtri(factor, lower=True, overwrite_c=True)
        return Factors(order, damped, np.multiply(inverse[::-1, ::-1], -roots[:, None], order="C"), roots**2)


def _rank(matrix: np.ndarray) -> int:
    roots = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    correlations = matrix / roots
    correlations /= roots[:, None]
    return int(lapack.spstrf(correlations.T, tol=_INDEPENDENT, overwrite_a=True)[2])


def _loudest_first(energy: np.ndarray, nesting: tuple[int, ...]) -> np.ndarray:
    """The loudest columns go first, while many others are left to make up for their errors."""
    order, outer = np.arange(len(energy)), len(energy)
    for size in nesting:
        sets = order.reshape(-1, outer // size, size)
        ranks = np.argsort(-energy[sets].max(-1), axis=-1, kind="stable")
        order, outer = np.take_along_axis(sets, ranks[..., None], 1).ravel(), size
    return order
