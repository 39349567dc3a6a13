"""An embedder's `pooler_output`."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

import torch

from qbench._errors import import_for_models
from qbench._families.pooled import dense_shapes, normalizes
from qbench.nn._modules import kinds
from qbench.nn._modules.stand_ins import unpacked
from qbench.nn._pickles import stored
from qbench_kernels.files import atomic_write

_PLAIN_DENSE = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}


def make_room(model: Any) -> None:
    """Give an empty encoder the layers of a file: no pooler, and perhaps Dense steps."""
    model.pooler = None
    for name, (rows, cols) in dense_shapes(vars(model.config)).items():
        setattr(model, name, torch.nn.Linear(cols, rows, bias=False, device="meta", dtype=model.dtype))


def attach(model: Any) -> None:
    """Have a model keep its config's pooling when it is saved. An encoder's `pooler_output` follows it."""
    if getattr(model.config, "pooling", "none") not in ("none", "rank"):
        if hasattr(model, "pooler"):
            model.register_forward_hook(pool, with_kwargs=True)
        vars(model)["save_pretrained"] = functools.partial(save_with_pooling, model)


@stored
def save_with_pooling(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """Also write sentence-transformers' list of steps. Without one, that takes the mean of the tokens."""
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    config, shapes = model.config, dense_shapes(vars(model.config))
    names = ["Transformer", "Pooling", *["Dense"] * len(shapes), *["Normalize"] * normalizes(vars(config))]
    files: dict[str, Any] = {
        "1_Pooling/config.json": {
            "word_embedding_dimension": config.hidden_size,
            "pooling_mode": config.pooling,
        }
    }
    for n, (name, (rows, cols)) in enumerate(shapes.items(), 2):
        layer = unpacked(layer, model.dtype) if kinds.is_frozen(layer := getattr(model, name)) else layer
        weights = {"linear.weight": layer.weight.detach().cpu().contiguous()}
        files[f"{n}_Dense/model.safetensors"] = import_for_models("safetensors.torch").save(weights)
        files[f"{n}_Dense/config.json"] = {"in_features": cols, "out_features": rows, **_PLAIN_DENSE}
    files["modules.json"] = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{name}" * bool(n),
            "type": f"sentence_transformers.models.{name}",
        }
        for n, name in enumerate(names)
    ]
    for name, content in files.items():
        Path(save_directory, name).parent.mkdir(exist_ok=True)
        with atomic_write(Path(save_directory, name)) as file:
            file.write(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode())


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
    for name in dense_shapes(vars(model.config)):
        pooled = getattr(model, name)(pooled)
    if isinstance(output, tuple):
        return (tokens, pooled, *output[1:])
    kind = import_for_models("transformers.modeling_outputs").BaseModelOutputWithPoolingAndCrossAttentions
    return kind(**{**output, "pooler_output": pooled})
