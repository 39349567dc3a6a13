"""Fitting one packed matrix: from the quantized model's inputs, it should give the float model's outputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from qbench import formats
from qbench.ops import qmatmul
from qbench.tensor import QTensor, quantize
from qbench_kernels.feedback import encode_with_feedback, nesting
from qbench_kernels.hessian import Damping, Hessian

# The whole least-squares step towards the float model's outputs overfits, the less so the more tokens.
_LEAST_CORRECTION, _TOKENS_FOR_HALF = 0.4, 24576
# Far above GPTQ's, which does worse on other texts. A few loud channels can make up most of the mean.
_DAMPING = Damping(own=0.15, mean=0.05, median=0.35)
_TABLE_DAMPING = Damping(own=0.15, mean=1.0)  # its rows are looked up too, where every direction counts
_STRIP = 512  # columns. Only the strips on and above the diagonal are multiplied


class Sample(NamedTuple):
    """One batch at a layer, as (tokens, columns). Without `exact`, the float model did not come this way."""

    actual: torch.Tensor  # the input in the quantized model
    exact: torch.Tensor | None = None  # and in the float one
    residuals: tuple[torch.Tensor, torch.Tensor] | None = None  # that the output is added to, in that order
    ids: torch.Tensor | None = None  # of each token's experts

    def picked(self, tokens: torch.Tensor) -> Sample:
        exact, ids = (None if each is None else each[tokens] for each in (self.exact, self.ids))
        residuals = self.residuals and (self.residuals[0][tokens], self.residuals[1][tokens])
        return Sample(self.actual[tokens], exact, residuals, ids)

    def of_expert(self, expert: int) -> Sample:
        assert self.ids is not None
        return self.picked((self.ids == expert).any(1))

    def input_error(self) -> torch.Tensor:
        """Zero for a token whose inputs are nothing alike, as where the two models chose other experts."""
        assert self.exact is not None
        error = self.exact.float() - self.actual.float()
        return error.mul_(error.norm(dim=1, keepdim=True) < self.actual.float().norm(dim=1, keepdim=True))


class Inputs:
    """What is known of an input. Layers that share one also share the work."""

    def __init__(self, samples: Sequence[Sample] = (), is_table: bool = False) -> None:
        self._paired = [sample for sample in samples if sample.exact is not None]
        self._is_table, self._tokens = is_table, 0
        self._upper: Any = None
        for sample in samples:
            self.add(sample.actual)

    def add(self, x: torch.Tensor) -> None:
        """Inputs that are not kept, and that have no other model's to be compared with."""
        x, cols = x.float(), x.shape[1]
        if self._upper is None:
            self._upper = x.new_zeros((cols, cols))
        for first in range(0, cols, _STRIP):
            self._upper[first : first + _STRIP, first:].addmm_(x[:, first : first + _STRIP].T, x[:, first:])
        self._tokens += len(x)

    @functools.cached_property
    def hessian(self) -> Hessian:
        matrix, self._upper = self._upper.triu_(), None
        if not matrix.diagonal().isfinite().all():
            raise ValueError("its inputs are not finite")
        matrix += matrix.triu(1).T
        return Hessian(matrix.cpu().numpy(), _TABLE_DAMPING if self._is_table else _DAMPING)

    @functools.cached_property
    def _cross(self) -> torch.Tensor:
        return sum(each.input_error().T @ each.actual.float() for each in self._paired)  # type: ignore[return-value]

    def _missing(self, weights: torch.Tensor) -> torch.Tensor:
        """What the float weights' output lacks in the quantized model, times the inputs: (rows, cols)."""
        if self._paired[0].residuals is None and 2 * len(weights) > weights.shape[1]:
            return weights @ self._cross  # the same, in the cheaper order
        # An error needs few digits, and the product in int8 is three times as fast.
        missing, rough = torch.zeros_like(weights), quantize(weights, "q8_0")
        for sample in self._paired:
            lacking = qmatmul(sample.input_error(), rough)
            if sample.residuals:
                lacking += sample.residuals[1].float() - sample.residuals[0].float()
            missing.addmm_(lacking.T, sample.actual.float())
        return missing

    def fit(self, weights: torch.Tensor, format: str) -> tuple[QTensor, str]:
        """The packed weights, and how the inputs fell short: an empty string if they did not."""
        weights, fmt = weights.float(), formats._resolve(format, weights.shape[1])
        if not self._tokens:
            return quantize(weights, format), "rounded plainly, as no token reached it"
        target, hessian = weights.cpu().numpy(), self.hessian
        # A table's rows are looked up too, so they must keep their meaning.
        if self._paired and hessian.is_usable and not self._is_table and np.isfinite(target).all():
            correction = max(_LEAST_CORRECTION, self._tokens / (self._tokens + _TOKENS_FOR_HALF))
            target = target + correction * hessian.solve(self._missing(weights).cpu().numpy(), nesting(fmt))
        raw, shortfall = encode_with_feedback(fmt, target, hessian)
        return QTensor._adopt(raw, fmt, target.shape).to(weights.device), shortfall
