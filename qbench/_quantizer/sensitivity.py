"""How much an error in each tensor changes what a model predicts.

To second order, an error dW adds ½ E <G, dW>² to the KL divergence, where G is the gradient of the
log-likelihood of tokens that the model itself draws. The rounding errors of different rows are unrelated, so
that is a sum over rows. Each row is taken to have the same quadratic form, times a factor of its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from qbench._errors import import_for_models
from qbench._quantizer.source import Source
from qbench.nn._gguf.streamed import StoredMatrix, StoredTable, streamed_model

_SKETCH_ROWS = 32

Layer = StoredMatrix | StoredTable


class Sensitivity:
    """Of one layer, summed over windows of text. Experts share the sketch, which is too large for each."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.rows = torch.zeros(math.prod(shape[:-2]), shape[-2])  # the squares of G, by expert and row
        self.columns = torch.zeros(shape[-1])  # and by column
        self.sketch = torch.zeros(_SKETCH_ROWS, shape[-1])  # sums of G's rows with random signs

    def add_product(
        self, x: torch.Tensor, gradient: torch.Tensor, expert: int, random: torch.Generator
    ) -> None:
        """G is gradientᵀx, which is never formed."""
        self.sketch += (_signs((_SKETCH_ROWS, gradient.shape[1]), random) @ gradient.T) @ x
        inputs, outputs = x.square(), gradient.square()
        self.rows[expert] += inputs.sum(1) @ outputs
        self.columns += outputs.sum(1) @ inputs

    def add_lookup(self, ids: torch.Tensor, gradient: torch.Tensor, random: torch.Generator) -> None:
        rows, places = ids.unique(return_inverse=True)
        sums = gradient.new_zeros(len(rows), gradient.shape[1]).index_add_(0, places, gradient)
        self.sketch += _signs((_SKETCH_ROWS, len(rows)), random) @ sums
        self.rows[0, rows] += sums.square().sum(1)
        self.columns += sums.square().sum(0)

    def sample_rows(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the layer's flattened matrix, drawn by their factors, and the share of each."""
        ends = self.rows.flatten().double().cumsum(0).numpy()
        drawn = ends.searchsorted((np.arange(count) + random.random()) / count * ends[-1])
        rows, times = np.unique(drawn, return_counts=True)
        return rows, times / count

    def divergence(self, errors: np.ndarray, shares: np.ndarray) -> float:
        """What errors like those of the sampled rows, in all, would add to a token's KL divergence."""
        return (
            float((torch.from_numpy(errors) @ self.sketch.T).double().square().mean(1).numpy() @ shares) / 2
        )


def measure_sensitivity(
    source: Source, windows: torch.Tensor, seed: int, progress: Callable[[str], object]
) -> dict[Layer, Sensitivity]:
    """By the layers of a streamed model. The passes hold one block's activations at a time."""
    model, random, found = streamed_model(source), torch.Generator().manual_seed(seed), {}
    for module in model.modules():
        if isinstance(module, Layer):
            found[module] = Sensitivity(module.shape)
            module.register_forward_hook(functools.partial(_watch, found[module], random))
        elif isinstance(module, import_for_models("transformers").GradientCheckpointingLayer):
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    for number, window in enumerate(windows):
        progress(f"[{number + 1}/{len(windows)}] measuring how sensitive each tensor is")
        with torch.enable_grad():
            _random_sum(model(window[None], use_cache=False), len(windows), random).backward()
    for layer, each in found.items():
        if not (each.sketch.isfinite().all() and each.rows.isfinite().all()):
            raise ValueError(f"the gradient of {layer.name!r} is not finite, so the weights may be damaged")
    return found


def _random_sum(output: Any, windows: int, random: torch.Generator) -> torch.Tensor:
    """A random sum of the predictions, whose gradient's covariance is the curvature of the mean loss."""
    if "logits" in output and output.logits.ndim == 2:
        # A reranker's loss is half the squared error of its logits.
        predicted = output.logits
        factors = _signs(predicted.shape, random)
    elif "logits" in output:
        # As the gradient of a drawn token's log-likelihood, with less noise.
        predicted = output.logits.squeeze(0)
        chances = predicted.detach().softmax(-1)
        factors = _signs(chances.shape, random).mul_(chances.sqrt())
        factors.addcmul_(chances, factors.sum(1, keepdim=True), value=-1)
    else:
        # An embedder's loss is one less the cosine with the exact vector, which is half the squared distance.
        predicted = F.normalize(output.get("pooler_output", output.last_hidden_state[0]))
        factors = _signs(predicted.shape, random)
    return predicted.flatten().dot(factors.flatten()) / math.sqrt(windows * len(predicted))


def _watch(
    found: Sensitivity,
    random: torch.Generator,
    layer: Layer,
    inputs: tuple[torch.Tensor, ...],
    y: torch.Tensor,
) -> torch.Tensor:
    def add(gradient: torch.Tensor, x: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        if isinstance(layer, StoredTable):
            found.add_lookup(x.flatten(), gradient.flatten(0, -2) * layer.embed_scale, random)
        elif ids is None:
            found.add_product(x.flatten(0, -2), gradient.flatten(0, -2), 0, random)
        else:
            for expert in ids.unique().tolist():
                tokens, places = torch.where(ids == expert)
                found.add_product(x[tokens], gradient[tokens, places], expert, random)

    return _Watched.apply(add, y.requires_grad_(), *(each.detach() for each in inputs))


class _Watched(torch.autograd.Function):
    """Passes `y` on, and gives `add` its gradient. Unlike a hook's, its inputs are freed by a checkpoint."""

    @staticmethod
    def forward(
        context: Any, add: Callable[..., None], y: torch.Tensor, *inputs: torch.Tensor
    ) -> torch.Tensor:
        context.add = add
        context.save_for_backward(*inputs)
        return y.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        context.add(gradient, *(inputs := context.saved_tensors))
        return None, gradient, *(None for _ in inputs)


def _signs(shape: tuple[int, ...], random: torch.Generator) -> torch.Tensor:
    return torch.empty(shape).random_(2, generator=random).mul_(2).sub_(1)
