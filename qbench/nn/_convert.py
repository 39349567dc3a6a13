"""quantize_module: swapping a model's float layers for packed ones."""

from __future__ import annotations

import fnmatch
import warnings
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from qbench._checks import check_precision
from qbench._torch import private
from qbench.formats import FORMATS, _fitting
from qbench.nn._model_layers import HalfEmbedding, HalfLinear
from qbench.nn.layers import QEmbedding, QLinear
from qbench.tensor import QTensor, placeholder, quantize

_LAYERS = (nn.Linear, nn.Embedding, HalfLinear, HalfEmbedding)


def quantize_module(
    model: nn.Module, format: str, *, precision: str = "int8", skip: str | Collection[str] = ()
) -> nn.Module:
    """Swap each Linear, Embedding and GPT-2 Conv1D in `model` for a packed layer, and return the model.

    `skip` lists layers to leave, by name or pattern, such as "lm_head" or "*.gate". One warning names every
    other layer that got another format or none. Layers on the meta device become empty packed ones, for
    `load_state_dict` to fill. After an error the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_precision(precision)
    # One block, so that a format that cannot be written is refused whatever the model holds.
    format = quantize(torch.zeros(1, FORMATS[format].block_size, device="cpu"), format).format
    layers = dict(model.named_modules(remove_duplicate=False))
    skipped = _matching(layers, [skip] if isinstance(skip, str) else skip)

    packed: dict[nn.Module, nn.Module] = {}
    notes: dict[str, list[str]] = defaultdict(list)
    for names in _sharing_weights(layers):
        group = [layers[name] for name in names]
        if not any(map(_is_layer, group)) or skipped.issuperset(names):
            continue
        obstacle = _obstacle(group, is_partly_skipped=bool(skipped.intersection(names)))
        chosen = None if obstacle else _fitting(format, cols := _matrix(group[0]).shape[1])
        if obstacle:
            notes[f"left in float, as {obstacle}"] += names
        elif chosen != format:
            notes[f"{chosen or 'left in float'}, as {cols} columns are no multiple of its block"] += names
        if chosen:
            weight = _quantized(group[0], chosen, names[0])
            packed.update((layer, _packed_layer(layer, weight, precision)) for layer in group)

    if notes:
        lines = [
            f"  {note}: {', '.join(name or 'the model' for name in names)}" for note, names in notes.items()
        ]
        warnings.warn("\n".join([f"some layers are not in {format}:", *lines]), stacklevel=2)
    for name, layer in layers.items():
        if name and layer in packed:
            replace(model, name, packed[layer])
        _leave_fused_path(layer)
    return packed.get(model, model)


def replace(model: nn.Module, name: str, layer: nn.Module) -> None:
    """Put `layer` in the place of the submodule of this name, with its mode and its forward hooks."""
    parent, _, child = name.rpartition(".")
    old = model.get_submodule(name)
    private.share_hooks(old, layer)
    setattr(model.get_submodule(parent), child, layer.train(old.training))


def _matching(names: Collection[str], patterns: Collection[str]) -> set[str]:
    """The modules that a pattern names, and those inside them."""
    found = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}.*")):
            raise ValueError(f"skip has {pattern!r}, which matches no module's name")
        found.update(matches)
    return found


def _sharing_weights(layers: dict[str, nn.Module]) -> list[list[str]]:
    """For each parameter, the names of the modules that hold it; a layer counts for its weight alone."""
    holders = defaultdict(list)
    for name, layer in layers.items():
        held = (
            [_stored(layer).get("weight", layer)]
            if _is_layer(layer)
            else private.own_parameters(layer).values()
        )
        for parameter in held:
            if parameter is not None:
                holders[id(parameter)].append(name)
    return list(holders.values())


def _stored(layer: nn.Module) -> dict[str, Any]:
    return {**private.own_parameters(layer), **private.own_buffers(layer)}


def _is_conv1d(layer: nn.Module) -> bool:
    """GPT-2's Conv1D is a Linear whose weight is transposed."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _is_layer(layer: nn.Module) -> bool:
    return (isinstance(layer, _LAYERS) and not isinstance(layer, QLinear | QEmbedding)) or _is_conv1d(layer)


def _obstacle(group: list[nn.Module], *, is_partly_skipped: bool) -> str | None:
    """Why swapping these holders of one weight would change what the model computes."""
    if is_partly_skipped or not all(map(_is_layer, group)) or len(set(map(_is_conv1d, group))) > 1:
        return "the weight is tied to one that stays float"
    for layer in group:
        if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
            return "MultiheadAttention reads the weight itself"
        if "weight" not in _stored(layer) or nn.parameter.is_lazy(_stored(layer)["weight"]):
            return "the weight is computed"
        if not _is_conv1d(layer) and type(layer).forward not in [kind.forward for kind in _LAYERS]:
            return "the layer has a forward of its own"
        if getattr(layer, "max_norm", None) is not None:
            return "max_norm rewrites the weight"
    return None


def _matrix(layer: Any) -> torch.Tensor:
    return layer.weight.detach().T if _is_conv1d(layer) else layer.weight.detach()


def _quantized(layer: nn.Module, format: str, name: str) -> QTensor:
    matrix = _matrix(layer)
    if matrix.is_meta:
        return placeholder(format, *matrix.shape)
    try:
        return quantize(matrix, format).to(matrix.device)
    except ValueError as error:
        raise ValueError(f"cannot quantize {name or 'the model'}: {error}") from error


def _packed_layer(layer: Any, weight: QTensor, precision: str) -> nn.Module:
    if isinstance(layer, nn.Embedding | HalfEmbedding):
        return QEmbedding(weight, dtype=getattr(layer, "_like", layer.weight).dtype).train(layer.training)
    return QLinear(weight, layer.bias, precision=precision).train(layer.training)


def _leave_fused_path(layer: nn.Module) -> None:
    """In inference, torch's encoder hands its layers' weights to one fused operator, unless told not to."""
    if isinstance(layer, nn.TransformerEncoderLayer):
        layer.activation_relu_or_gelu = 0
    elif isinstance(layer, nn.TransformerEncoder):
        layer.use_nested_tensor = False
