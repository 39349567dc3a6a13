"""An embedder's `pooler_output`."""

from __future__ import annotations

from typing import Any

import torch

from qbench.nn._pickles import stored


@stored
def pool(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """A hook, since transformers gives a pooler no attention mask."""
    tokens, mask = output[0], args[1] if len(args) > 1 else kwargs.get("attention_mask")
    if mask is not None and mask.shape != tokens.shape[:2]:
        raise ValueError("pooling needs an attention mask with one value for each token")
    is_real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask != 0
    if model.config.pooling != "mean":
        counts = is_real.cumsum(1)
        is_real = is_real & (counts == (1 if model.config.pooling == "cls" else counts[:, -1:]))
    total = tokens.where(is_real[..., None], 0).sum(1, dtype=torch.promote_types(tokens.dtype, torch.float32))
    pooled = (total / is_real.sum(1, keepdim=True).clamp(min=1)).to(tokens.dtype)
    if isinstance(output, tuple):
        return (tokens, pooled, *output[1:])
    return type(output)(**{**output, "pooler_output": pooled})
