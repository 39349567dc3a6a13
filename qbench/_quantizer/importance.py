"""Measuring an importance matrix: the sums of the squares of what each matrix in the layers multiplies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from qbench._quantizer.imatrix import InputSums
from qbench._quantizer.source import Source
from qbench.nn._gguf.streamed import StoredMatrix, routers, streamed_model

_BATCH_TOKENS = 2048  # every weight is read once for each batch


def measure_importance(
    source: Source, chunks: torch.Tensor, progress: Callable[[str], object]
) -> dict[str, InputSums]:
    """Of the tensors that llama-imatrix covers, which are the routers too, and not the output layer."""
    model: Any = streamed_model(source)
    shapes, sums = {tensor.name: tensor.shape for tensor in source.tensors}, {}
    # The parts of a fused tensor have one input, which counts once.
    layers = {m.name: m for m in model.modules() if isinstance(m, StoredMatrix)} | routers(model)
    for name, layer in layers.items():
        if name.startswith("blk."):
            sums[name] = InputSums.zeros(shapes[name])
            layer.register_forward_pre_hook(functools.partial(_add, sums[name]))
    done = 0
    with torch.inference_mode():
        for batch in chunks.split(max(1, _BATCH_TOKENS // chunks.shape[1])):
            progress(f"[{done}/{len(chunks)}] measuring importance")
            model.base_model(batch, use_cache=False)
            done += len(batch)
    return sums


def _add(sums: InputSums, layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    squares = inputs[0].flatten(0, -2).square()
    if not (isinstance(layer, StoredMatrix) and len(layer.shape) == 3):
        sums.squares += squares.sum(0).numpy()
        sums.counts += len(squares)
        return
    for experts in inputs[1].T:
        torch.from_numpy(sums.squares).index_add_(0, experts, squares.double())
        sums.counts += experts.bincount(minlength=len(sums.counts)).numpy()
