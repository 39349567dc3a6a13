"""Methods of a transformers model that look only at parameters, and so miss packed weights.

They are attributes of the instance, so that its class stays transformers' own.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from qbench._errors import listed_tensors
from qbench.nn import _private
from qbench.nn._modules import kinds
from qbench.nn._modules.stand_ins import replace, unpacked
from qbench.nn._pickles import stored
from qbench.tensor import QTensor


@stored
class Anchor(nn.Module):
    """An empty parameter that is never saved. transformers asks one for the model's dtype and device."""

    def __init__(self, like: torch.Tensor) -> None:
        super().__init__()
        self.like = nn.Parameter(like.clone(), requires_grad=False)

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any) -> None:
        pass


def attach(model: Any) -> None:
    if next(model.parameters(), None) is None:  # as in OLMo, whose norms have no weights
        model.anchor = Anchor(next(each._like for each in model.modules() if hasattr(each, "_like")))
    attach_counts(model)
    for method in (resize_token_embeddings, load_adapter):
        vars(model)[method.__name__] = functools.partial(method, model)
    # Our layers share their weights already, and transformers can tie only parameters.
    ours = {
        f"{name}.weight"
        for name, each in model.named_modules(remove_duplicate=False)
        if kinds.is_frozen(each)
    }
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)} - ours
    _private.set_ties(
        model, {tied: to for tied, to in model.all_tied_weights_keys.items() if {tied, to} <= names}
    )


def attach_counts(model: nn.Module) -> None:
    """diffusers' models have these too."""
    for method in (num_parameters, get_memory_footprint):
        vars(model)[method.__name__] = functools.partial(method, model)


@stored
def refuse_to_save(*_: Any, **__: Any) -> None:
    raise ValueError(
        "diffusers could not load packed layers again; keep the GGUF file, or save the model's state_dict"
    )


def frozen_weights(model: nn.Module, *, with_embeddings: bool = True) -> list[Any]:
    """The weights that `parameters()` leaves out, each once."""
    layers: list[Any] = list(filter(kinds.is_frozen, model.modules()))
    weights = {
        id(layer.weight): layer.weight for layer in layers if not isinstance(layer.weight, nn.Parameter)
    }
    for layer in () if with_embeddings else layers:
        if isinstance(layer, nn.Embedding):
            weights.pop(id(layer.weight), None)
    return list(weights.values())


@stored
def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    frozen = [] if only_trainable else frozen_weights(model, with_embeddings=not exclude_embeddings)
    own = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    return own + sum(weight.numel() for weight in frozen)


@stored
def get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    frozen = [each for each in frozen_weights(model) if isinstance(each, QTensor) or not return_buffers]
    return type(model).get_memory_footprint(model, return_buffers) + sum(weight.nbytes for weight in frozen)


@stored
def resize_token_embeddings(
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> nn.Module:
    """If their size changes, the embedding and the head become float, so that new rows can be trained."""
    embedding = model.get_input_embeddings()
    rows = len(embedding.weight)
    if new_num_tokens in (None, rows) and rows % (pad_to_multiple_of or 1) == 0:
        return embedding
    # Gemma 4 has a further table, with a row for each token too.
    tables = [each for name, each in model.named_modules() if name.endswith("embed_tokens_per_layer")]
    unpack_tied(model, [embedding, model.get_output_embeddings(), *tables])
    return type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def unpack_tied(model: Any, ends: list[Any]) -> None:
    """Make these layers float, and those that share their weights. They stay tied."""
    layers = {
        name: each for name, each in model.named_modules(remove_duplicate=False) if kinds.is_frozen(each)
    }
    for weight in {id(end.weight): end.weight for end in filter(kinds.is_frozen, ends)}.values():
        first, *others = (name for name, each in layers.items() if getattr(each, "weight", None) is weight)
        floats = {each: unpacked(each, model.dtype) for each in {layers[name] for name in (first, *others)}}
        for name in (first, *others):
            floats[layers[name]].weight = floats[layers[first]].weight
            replace(model, name, floats[layers[name]])
        _private.set_ties(
            model, model.all_tied_weights_keys | {f"{name}.weight": f"{first}.weight" for name in others}
        )


@stored
def load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers only logs the tensors that find no place, such as those of an adapter on experts."""
    report = type(model).load_adapter(model, *args, **kwargs)
    if left_out := sorted(report.unexpected_keys):
        raise ValueError(
            f"the model has no place for {listed_tensors(left_out)} of this adapter; "
            "load the model again, and try peft.PeftModel.from_pretrained"
        )
    return report
