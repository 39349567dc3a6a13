"""Whole models in float32, through transformers' `generate`."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import nn

from qbench._evaluate.models import use_threads
from qbench.nn import load_gguf
from qbench.nn._modules import stand_ins
from qbench.nn._modules.model_layers import ClampedExperts, GatedExperts, QExperts
from qbench.nn._native import calls
from qbench.peers.engine import SnapshotEngine


class Transformers(SnapshotEngine):
    """Our loader decodes the weights, as transformers' own drops settings and lacks families."""

    _text: torch.Tensor | None  # what the cache has seen
    _cache: dict[str, Any]  # under the name that `generate` takes it by

    def __init__(self, path: Path, threads: int) -> None:
        super().__init__()
        use_threads(threads)
        self._model = in_floats(load_gguf(path, fuse=False))
        gc.collect()
        self._clear()

    @torch.inference_mode()
    def run(self, ids: np.ndarray, steps: int) -> np.ndarray | None:
        text = torch.from_numpy(ids)
        if not self._model.can_generate():
            return self._model(text).last_hidden_state[:, -1].numpy()
        text = text if self._text is None else torch.cat([self._text, text], 1)
        result = self._model.generate(
            text,
            attention_mask=torch.ones_like(text),
            max_new_tokens=steps,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_logits=steps == 1,
            **self._cache,
        )
        self._text, name = result.sequences[:, :-1], calls.cache_field(type(result))
        self._cache = {name: result[name]}
        return result.logits[0].numpy() if steps == 1 else None

    def _reserve(self, sequences: int, length: int) -> None:
        """The cache grows by itself."""

    def _clear(self) -> None:
        self._text, self._cache = None, {}

    def _save(self, file: BinaryIO) -> None:
        torch.save((self._text, self._cache), file)

    def _restore(self, file: BinaryIO) -> None:
        self._text, self._cache = torch.load(file, weights_only=False)


@torch.no_grad()
def in_floats(model: Any) -> Any:
    with torch.device("meta"):
        empty = type(model)(model.config)
    for name, module in list(model.named_modules()):
        if isinstance(module, GatedExperts | ClampedExperts):
            stand_ins.replace(model, name, _float_experts(module, empty.get_submodule(name)))
        elif isinstance(module, nn.Linear | nn.Embedding) and not isinstance(module.weight, nn.Parameter):
            stand_ins.replace(model, name, stand_ins.unpacked(module, torch.float32))
    if model.can_generate() and model.config.tie_word_embeddings:
        model.lm_head.weight = model.get_input_embeddings().weight
    return model


def _float_experts(ours: Any, theirs: Any) -> nn.Module:
    gate, up, down = map(_decoded, (ours.gate, ours.up, ours.down))
    if isinstance(ours, ClampedExperts):  # gpt-oss alternates the two, and transposes
        weights = {
            "gate_up_proj": torch.stack([gate.mT, up.mT], -1).flatten(-2),
            "gate_up_proj_bias": torch.stack([ours.gate_bias, ours.up_bias], -1).flatten(-2),
            "down_proj": down.mT.contiguous(),
            "down_proj_bias": ours.down_bias,
        }
    else:
        weights = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
    theirs.load_state_dict(weights, assign=True)
    return theirs


def _decoded(projection: Any) -> torch.Tensor:
    if not isinstance(projection, QExperts):
        return projection.weight.float()
    values, bits = torch.as_tensor(projection.stacked.dequantize()), projection.scale_bits
    return values if bits is None else values * bits.view(torch.float32)[:, None, None]
