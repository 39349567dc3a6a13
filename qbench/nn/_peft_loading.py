"""Putting a PEFT adapter on a packed model, so that it applies whole or is refused.

PEFT finds tied layers and `target_parameters` among the parameters, where packed weights are not. And it only
warns of saved tensors that find no place. These hooks are on PEFT's own objects, and go when those do.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from qbench import _families
from qbench._arrays import as_numpy
from qbench._errors import blaming, listed_tensors
from qbench._families.adapters import saved_tensors
from qbench.nn._gguf.origin import Origin
from qbench.nn._modules import kinds
from qbench.nn._pickles import stored
from qbench.nn._transformers.model_methods import unpack_tied
from qbench.tensor import QTensor

_NEED_TIES = ("trainable_token_indices", "token_indices", "ensure_weight_tying")  # in an adapter's config
_SHARED = ("vblora_vector_bank", ".tinylora_v.", ".unilora_theta_d.")  # which PEFT saves under further names
_BERTS_EMBEDDING = "embeddings.word_embeddings"
_UP_TO_TEXT_MODEL = re.compile(r"^[\w.\\^]*language_model\\?\.(model\\?\.)?")


def attach_to_tuner(tuner: nn.Module) -> None:
    if "inject_adapter" not in vars(tuner):
        vars(tuner)["inject_adapter"] = functools.partial(inject_adapter, tuner)
        tuner.register_load_state_dict_pre_hook(drop_copies)
        tuner.register_load_state_dict_post_hook(check_all_applied)


def attach_to_peft_model(model: nn.Module) -> None:
    vars(model)["load_adapter"] = functools.partial(load_into_text_model, model)


@stored
def add_prompt_adapter(model: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT asks for the embedding by BERT's name, and else looks among the parameters, where it is not."""
    base = model.base_model
    embedding, usual = base.get_input_embeddings(), base.get_submodule
    vars(base)["get_submodule"] = lambda name: embedding if name == _BERTS_EMBEDDING else usual(name)
    try:
        type(model).add_adapter(model, *args, **kwargs)
    finally:
        del vars(base)["get_submodule"]


@stored
def inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    config = tuner.peft_config[adapter_name]
    if _is_text_model(model):
        _shorten_names(config)
    if any(getattr(config, key, None) for key in _NEED_TIES) and hasattr(model, "all_tied_weights_keys"):
        embedding = model.get_input_embeddings()
        unpack_tied(model, [getattr(embedding, "base_layer", embedding)])
    names_targets = getattr(config, "target_modules", None) != "all-linear" or _target_parameters(config)
    type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)
    # PEFT has now turned the names of experts' projections into `target_parameters`.
    names, targets = [f".{name}" for name in _frozen_parameters(model)], _target_parameters(config)
    if not (missed := [each for each in targets if any(name.endswith(f".{each}") for name in names)]):
        return
    if names_targets and not config.inference_mode:  # a saved adapter is judged by its tensors
        tuner.unload() if len(tuner.peft_config) == 1 else tuner.delete_adapter(adapter_name)
        raise ValueError(
            f"{min(missed)} is packed, so it takes no adapter as a parameter. Leave experts out of the "
            "targets, and name a linear layer in target_modules"
        )
    config.target_parameters = [each for each in targets if each not in missed] or None


def _target_parameters(config: Any) -> list[str]:
    return list(getattr(config, "target_parameters", None) or ())


def _frozen_parameters(model: nn.Module) -> Iterator[str]:
    """The names of the float model's parameters that are none here."""
    for name, layer in model.named_modules():
        if kinds.is_frozen(layer) and isinstance(layer, nn.Linear | nn.Embedding):
            yield f"{name.removesuffix('.base_layer')}.weight"
        elif kinds.is_frozen(layer):
            yield from (f"{name.rpartition('.')[0]}.{each}" for each in kinds.PROJECTIONS)


def _is_text_model(model: nn.Module) -> bool:
    return kinds.is_known_language_model(model) and not any(
        "language_model" in name for name, _ in model.named_modules()
    )


def _shorten_names(config: Any) -> None:
    """PEFT matches these with the end of a module's name, so what remains fits the text model alone."""
    shorten = functools.partial(_UP_TO_TEXT_MODEL.sub, "")
    if isinstance(targets := getattr(config, "target_modules", None), set | list):
        config.target_modules = set(map(shorten, targets))
    for key in ("rank_pattern", "alpha_pattern"):
        if patterns := getattr(config, key, None):
            setattr(config, key, short := {shorten(pattern): value for pattern, value in patterns.items()})
            if left := [pattern for pattern in short if "language_model" in pattern]:
                raise ValueError(f"{key} has {left[0]!r}, but this is the text model alone")


@stored
def load_into_text_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    """An adapter may have been trained on the model that also sees or hears."""
    if not kwargs.get("key_mapping") and _is_text_model(model.base_model.model):
        kwargs["key_mapping"] = saved_tensors.TO_TEXT_MODEL
    return type(model).load_adapter(model, *args, **kwargs)


@stored
def drop_copies(tuner: Any, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    """PEFT saves the float matrix of an embedding or a head beside its adapter."""
    for name, layer in tuner.named_modules(remove_duplicate=False):
        key = f"{prefix}{name}.weight"
        is_packed = key in tensors and kinds.is_frozen(layer) and isinstance(layer.weight, QTensor)
        if is_packed and tensors[key].is_floating_point():
            with blaming("this adapter does not fit the packed weights"):
                module = name.removeprefix("model.").removesuffix(".base_layer")
                saved_tensors.check_is_same(module, as_numpy(tensors.pop(key), key), layer.weight.to("cpu"))


@stored
def check_all_applied(tuner: Any, keys: Any) -> None:
    keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if not _is_idle(tuner.model, key)]
    if left_out := [key for key in keys.unexpected_keys if not any(part in key for part in _SHARED)]:
        hint = "; packed experts take no adapter" * any(".experts." in key for key in left_out)
        raise ValueError(f"the model has no place for {listed_tensors(left_out)} of this adapter{hint}")


def _is_idle(model: Any, key: str) -> bool:
    """Whether it is of a part that the text model does without, such as the one for images."""
    if not (family := _families.of_module(model)):
        return False
    config = origin.config if (origin := Origin.kept_by(model)) else model.config.to_dict()
    return not saved_tensors.in_text_model(key.removeprefix("base_model.model."), family, config)
