"""An embedder's `pooler_output`."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

import torch

from qbench._families.pooled import normalizes
from qbench.nn._pickles import stored
from qbench_kernels.files import atomic_write


def attach(model: Any) -> None:
    """Have a model keep its config's pooling when it is saved. BERT also pools so, in its pooler's place."""
    if getattr(model.config, "pooling", "none") not in ("none", "rank"):
        if hasattr(model, "pooler"):
            model.register_forward_hook(pool, with_kwargs=True)
        vars(model)["save_pretrained"] = functools.partial(save_with_pooling, model)


@stored
def save_with_pooling(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """Also write sentence-transformers' list of steps. Without one, that takes the mean of the tokens."""
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    kinds = {"Transformer": "", "Pooling": "1_Pooling"}
    kinds |= {"Normalize": "2_Normalize"} if normalizes(vars(model.config)) else {}
    steps = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(kinds.items())
    ]
    pooling = {"word_embedding_dimension": model.config.hidden_size, "pooling_mode": model.config.pooling}
    Path(save_directory, "1_Pooling").mkdir(exist_ok=True)
    for name, content in (("1_Pooling/config.json", pooling), ("modules.json", steps)):
        with atomic_write(Path(save_directory, name)) as file:
            file.write(json.dumps(content, indent=2).encode())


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
