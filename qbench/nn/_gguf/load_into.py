"""load_into: any module, filled from a GGUF file whose tensors have the names in its state_dict."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from qbench._checks import check_precision
from qbench._errors import blaming, listed_tensors
from qbench._hub import gguf_path
from qbench._torch import private
from qbench.gguf import GGUFFile, open_gguf
from qbench.nn import _private, _state
from qbench.nn._modules import kinds
from qbench.nn._packing.choice import Place
from qbench.nn._packing.encoding import install
from qbench.nn._transformers.pretrained import mark_packed
from qbench.nn.layers import _PackedModule
from qbench.tensor import QTensor

_PREFIX = "model.diffusion_model."  # of a file that was made from a whole pipeline's checkpoint
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # of a tensor that was reshaped to fit blocks, or four dimensions


def load_into(module: nn.Module, path: str | os.PathLike[str], *, precision: str = "int8") -> nn.Module:
    """Give `module` the file's tensors, and return it. It may have been built on the meta device.

    A quantized weight of a Linear or an Embedding stays packed. Any other tensor takes the dtype that the
    module has for it. A name that is missing, misshapen or of no use is an error, which changes nothing.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    check_precision(precision)
    with open_gguf(gguf_path(path)) as file, blaming(f"cannot load {os.fsdecode(path)}"):
        groups = _saved_places(module)
        names = _names_for(groups, file)
        computed = _computed_tensors(module, {place.key for group in groups for place in group})
        values = [_read(file, found, group) for group, found in zip(groups, names, strict=True)]
    for place, tensor in computed:
        setattr(place.module, place.name, tensor)
    packed = {}
    for group, value in zip(groups, values, strict=True):
        if isinstance(value, QTensor) and not isinstance(_held(group[0]), QTensor):
            packed[id(_held(group[0]))] = [value]
            continue
        for place in group:
            if isinstance(value, QTensor):
                place.module._take(value, torch.device(value.device))
            else:
                setattr(place.module, place.name, value)
    mark_packed(module := install(module, packed, precision))
    return module


def _held(place: Place) -> Any:
    return getattr(place.module, place.name)


def _saved_places(root: nn.Module) -> list[list[Place]]:
    """For each tensor that a state_dict would have, the places that hold it."""
    groups = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        names = [name for name in kinds.stored(module) if name not in private.unsaved_buffers(module)]
        for name in [_state.KEYS[0]] * isinstance(module, _PackedModule) + names:
            groups[id(getattr(module, name))].append(Place(path, module, name))
    return list(groups.values())


def _names_for(groups: list[list[Place]], file: GGUFFile) -> list[list[str]]:
    """What the file calls each group. One name will do for tied weights."""
    names = {name: name for name in file.tensors}
    keys = {place.key for group in groups for place in group}
    if keys.isdisjoint(names):
        names = {name.removeprefix(_PREFIX): name for name in names}
    found = [[names[place.key] for place in group if place.key in names] for group in groups]
    missing = [group[0].key for group, given in zip(groups, found, strict=True) if not given]
    problems = [f"it lacks {listed_tensors(missing)}"] if missing else []
    if extra := [name for key, name in names.items() if key not in keys]:
        problems.append(f"the module has no place for {listed_tensors(extra)}")
    if problems:
        raise ValueError(", and ".join(problems))
    return found


def _read(file: GGUFFile, names: list[str], group: list[Place]) -> QTensor | torch.Tensor:
    name, old = names[0], _held(group[0])
    tensor, wanted = file.tensors[name], tuple(old.shape)
    shape = tuple(np.ravel(file.metadata.get(_TRUE_SHAPE + name, tensor.shape)).tolist())
    # ggml drops and adds dimensions of one.
    if _squeezed(shape) != _squeezed(wanted) or math.prod(shape) != math.prod(tensor.shape):
        raise ValueError(f"tensor {name!r} has the shape {shape}, but the module's is {wanted}")
    device = "cpu" if old.is_meta else old.device
    is_packable = isinstance(tensor, QTensor) and all(map(_stays_packed, group))
    if is_packable and wanted[-1] % tensor._storage.format.block_size == 0:
        if tensor.shape != wanted:
            tensor = QTensor.from_bytes(tensor.to_bytes(), tensor.format, wanted)
        return tensor.to(device)
    if isinstance(old, QTensor):
        raise ValueError(f"tensor {name!r} cannot be packed, but its layer is; load into the float module")
    values = _as_torch(tensor).reshape(wanted).to(device, old.dtype)
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _stays_packed(place: Place) -> bool:
    layer = place.module
    if place.name != "weight" or kinds.is_conv1d(layer):  # whose blocks would run along its outputs
        return False
    return isinstance(layer, _PackedModule) or (kinds.is_layer(layer) and not kinds.obstacle(layer))


def _as_torch(tensor: QTensor | np.ndarray) -> torch.Tensor:
    if isinstance(tensor, QTensor):
        return torch.from_numpy(tensor.dequantize())
    if tensor.dtype.name == "bfloat16":
        return torch.from_numpy(tensor.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(tensor.copy())


def _computed_tensors(root: Any, saved: set[str]) -> list[tuple[Place, torch.Tensor]]:
    """Values for the meta tensors that no file has, such as tables of positions, from a second module."""
    places = [
        Place(path, module, name)
        for path, module in root.named_modules()
        for name, value in (vars(module) | private.own_buffers(module)).items()
        if isinstance(value, torch.Tensor) and value.is_meta and value.numel()
    ]
    if not (places := [place for place in places if place.key not in saved]):
        return []
    if not (hasattr(root, "from_config") or _private.is_built_from_config(root)):  # the first is diffusers'
        raise ValueError(
            f"the module computes {listed_tensors([place.key for place in places])} as it is built, which it "
            "cannot on the meta device; build it under accelerate.init_empty_weights()"
        )

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    register: Any = nn.modules.module.register_module_parameter_registration_hook
    with register(on_meta), torch.device("cpu"):
        twin = root.from_config(root.config) if hasattr(root, "from_config") else type(root)(root.config)
    return [
        (each, getattr(twin.get_submodule(each.path), each.name).to(_held(each).dtype)) for each in places
    ]
