"""mark_packed: what a transformers model needs once its layers have been swapped for ours."""

from __future__ import annotations

import sys

from torch import nn

from qbench.nn._modules import kinds
from qbench.nn._native import generate
from qbench.nn._transformers import model_methods


def mark_packed(model: nn.Module) -> None:
    """Have each transformers model in `model` count its packed weights, and save them so that they load."""
    for module in model.modules():
        if _is_model_of("diffusers.models", "ModelMixin", module):
            model_methods.attach_counts(module)
            vars(module)["save_pretrained"] = model_methods.refuse_to_save
        elif _is_model_of("transformers", "PreTrainedModel", module):
            model_methods.attach(module)
            save_as_ours(module)


def save_as_ours(model: nn.Module) -> None:
    """Have `save_pretrained` describe its layers, so that `from_pretrained` builds the same ones."""
    from qbench.nn._transformers.quantizer import QbenchConfig, QbenchQuantizer

    vars(model).setdefault("hf_quantizer", QbenchQuantizer(QbenchConfig.from_dict({"format": None})))


def adopt(model: nn.Module) -> None:
    """Have a model with layers of ours behave as one from `load_gguf`, unless it is marked already."""
    if "hf_quantizer" in vars(model) or not any(map(kinds.is_frozen, model.modules())):
        return
    mark_packed(model)
    if kinds.is_known_language_model(model) and "forward" not in vars(model):
        precisions = (each.precision for each in model.modules() if hasattr(each, "precision"))
        generate.attach(model, str(next(precisions, "float")))


def _is_model_of(package: str, base: str, module: nn.Module) -> bool:
    """With layers of ours. A package that nobody has imported has no models."""
    kind = getattr(sys.modules.get(f"{package}.modeling_utils"), base, ())
    return isinstance(module, kind) and any(map(kinds.is_frozen, module.modules()))
