"""What each type would cost each tensor, in KL divergence: measured by rounding a sample of its rows."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from qbench._errors import blaming
from qbench._quantizer.budget import Budget
from qbench._quantizer.pipeline import Step
from qbench._quantizer.sensitivity import Layer, Sensitivity, measure_sensitivity
from qbench._quantizer.source import Source
from qbench.gguf import _spec
from qbench.nn._gguf.streamed import read_rows

_SAMPLED_ROWS = 32


def measure_costs(
    source: Source, budget: Budget, windows: torch.Tensor, *, seed: int, progress: Callable[[str], object]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """By free tensor: the cost of each of its types, and its importance if the step has none."""
    found = measure_sensitivity(source, windows, seed, progress)
    # A fused tensor has several layers, and so has an embedding that is the output layer too.
    layers = {layer: each for layer, each in found.items() if each.rows.any() and layer.name in budget.free}
    importance: dict[str, Any] = {}
    for layer, each in layers.items():
        if budget.free[layer.name].importance is None:
            importance[layer.name] = importance.get(layer.name, 0) + each.columns.numpy()[None]
    costs: dict[str, Any] = {}
    for number, (layer, each) in enumerate(layers.items()):
        progress(f"[{number + 1}/{len(layers)}] trying types on {layer.name}")
        step = budget.free[layer.name]
        step = replace(step, importance=importance.get(layer.name, step.importance))
        costs[layer.name] = costs.get(layer.name, 0) + _try(step, budget.types[layer.name], layer, each, seed)
    return _with_unused(costs, budget), importance


def _try(
    step: Step, kinds: Sequence[_spec.TensorType], layer: Layer, sensitivity: Sensitivity, seed: int
) -> np.ndarray:
    tensor, importance = step.source, step.importance
    assert importance is not None
    random = np.random.default_rng([seed, zlib.crc32(tensor.name.encode())])
    rows, shares = sensitivity.sample_rows(_SAMPLED_ROWS, random)
    experts, rows = np.divmod(rows, layer.shape[-2])
    weights = read_rows(tensor, experts * tensor.shape[-2] + layer.rows.start + rows)
    matrices = experts % len(importance)

    def cost(kind: _spec.TensorType) -> float:
        trial = replace(step, type=kind)
        rounded = [trial.rounded(weights[matrices == each], importance[each]) for each in np.unique(matrices)]
        return sensitivity.divergence(np.concatenate(rounded) - weights, shares)

    with blaming(f"tensor {tensor.name!r}"):
        return np.array([0 if kind is tensor.type else cost(kind) for kind in kinds])


def _with_unused(costs: Mapping[str, np.ndarray], budget: Budget) -> dict[str, np.ndarray]:
    """A tensor that the model does not run, such as a layer that drafts tokens, counts as a typical one."""

    def noise(name: str) -> np.ndarray:
        """The tensor's relative squared error in each of its types: each bit quarters it."""
        tensor = budget.free[name].source
        bits = np.array(
            [8 * kind.row_bytes(kind.block_size) / kind.block_size for kind in budget.types[name]]
        )
        return math.prod(tensor.shape) * 4.0**-bits

    typical = np.median([own[0] / noise(name)[0] for name, own in costs.items()] or [1])
    return {name: costs[name] if name in costs else typical * noise(name) for name in budget.free}
