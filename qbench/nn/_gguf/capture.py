"""The graph of a GGUF file's model, for an engine that meets it for the first time."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from qbench._families import pooled
from qbench._families.weights import FileWeights
from qbench._graph.step import StepGraph
from qbench.gguf import open_gguf
from qbench.nn._gguf.load import Builder
from qbench.nn._native.adapter import room_for
from qbench.nn._native.step import capture


def capture_file(path: str, precision: str, ranks: Mapping[str, int]) -> tuple[str, StepGraph]:
    """With the file's `identity`. An engine finds weights by name alone, so the names are checked.

    `ranks` has the modules that an adapter changes.
    """
    with open_gguf(path) as file:
        weights = FileWeights.of(file)
        model = Builder(weights, precision, torch.device("cpu"), torch.float32).build()
        factors = {name: room_for(model.get_submodule(name), rank, precision) for name, rank in ranks.items()}
        is_headless = pooled.is_pooled(weights.config) and not pooled.is_reranker(weights.config)
        graph, own, _ = capture(model, precision, factors, is_headless=is_headless)
    for name, dtype in graph.weights.items():
        if ".lora_" in name:
            continue
        found, wanted = weights.named(name, dtype), own[name]
        if found is not wanted and not (isinstance(wanted, np.ndarray) and _has_bits_of(found, wanted)):
            raise ValueError(f"its {name} is not what the file gives by that name")
    return weights.identity, graph


def _has_bits_of(found: np.ndarray, wanted: np.ndarray) -> bool:
    return np.array_equal(found.reshape(-1).view(np.uint8), wanted.reshape(-1).view(np.uint8))
