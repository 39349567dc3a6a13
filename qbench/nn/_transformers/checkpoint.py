"""A packed model in a folder of transformers': its state_dict, and in the config an entry for each layer.

transformers loads only parameters. So a layer's bytes first arrive as the weight of the float layer that it
stands for, on the meta device, and then the layer is built around them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from qbench._arrays import as_numpy
from qbench._errors import blaming
from qbench.formats import _resolve
from qbench.nn import _private, _state
from qbench.nn._modules import kinds
from qbench.nn._modules.model_layers import ClampedExperts, FloatExperts, GatedExperts
from qbench.nn._modules.stand_ins import experts_like, layer_like, replace
from qbench.nn._sharding.collectives import ColumnShard, EmbeddingShard, RowShard
from qbench.nn._transformers import pooling
from qbench.tensor import QTensor

Entries = dict[str, dict[str, Any]]

_EXPERTS, _PARAMETER, _ABSENT = "experts", "parameter", "absent"  # beside the names of formats and dtypes
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_OPTIONS = ("precision", "scale", "groups")
# The entries say the same as the first two. For the last, see `saved`.
_UNREAD = {rf"\.{_state.KEYS[1]}$", r"\._extra_state$", r"\.down_proj$"}


def saved(model: nn.Module) -> tuple[dict[str, torch.Tensor], Entries]:
    """The tensors, with each shared weight once, and the entries."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if any(isinstance(each, RowShard | ColumnShard | EmbeddingShard) for each in modules.values()):
        raise ValueError("a sharded model has only this rank's share of its weights; save it before sharding")
    state, entries = (
        model.state_dict(),
        {name: entry for name, each in modules.items() if (entry := _entry(each))},
    )
    owners: dict[int, str] = {}
    for name in sorted(modules, key=entries.__contains__):  # only a layer with an entry can name an owner
        if f"{name}.weight" in state:
            owner = owners.setdefault(id(modules[name].weight), name)
            if owner != name and name in entries:
                entries[name]["tied_to"] = owner
                del state[f"{name}.weight"]
        elif entries.get(name, {}).get("format") == _EXPERTS:
            # Without qbench, transformers refuses this shape. It would make up a tensor that is missing.
            state[f"{name}.down_proj"] = torch.zeros(1, dtype=torch.uint8)
    if getattr(model, "pooler", True) is None:  # transformers would make one up
        entries["pooler"] = {"format": _ABSENT}
    return state, entries


def _entry(layer: Any) -> dict[str, Any] | None:
    if isinstance(layer, GatedExperts | ClampedExperts):
        return {"format": _EXPERTS}
    if not (kinds.is_frozen(layer) or type(layer) is nn.Linear):  # which may stand for a Conv1D
        return None
    entry = {option: getattr(layer, option) for option in _OPTIONS if hasattr(layer, option)}
    entry |= {name: True for name in ("bias", "scale_bits") if getattr(layer, name, None) is not None}
    if isinstance(weight := layer.weight, QTensor):
        return entry | {"format": weight.format}
    is_parameter = isinstance(weight, nn.Parameter)
    return entry | {"format": _PARAMETER if is_parameter else str(weight.dtype).removeprefix("torch.")}


class Loading:
    """Made before transformers loads the model's tensors, and finished afterwards."""

    def __init__(self, model: Any, entries: Entries) -> None:
        self._layers: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {}  # each one's entry and shape
        self._prepared: set[nn.Module] = set()
        if any(entry["format"] == _ABSENT for entry in entries.values()):
            _leave_out_pooler(model)
        for name, entry in entries.items():
            # A model for another task has another head.
            if entry["format"] != _ABSENT and (path := _path_in(model, name)):
                with blaming(f"cannot load {name}"):
                    self._make_room(model, path, entry)
        if not self._layers:
            raise ValueError(f"its quantization_config names no layer that {type(model).__name__} has")
        self._tie(model)
        _private.ignore_unexpected_keys(model, _UNREAD)

    def _make_room(self, model: Any, path: str, entry: dict[str, Any]) -> None:
        layer, format = model.get_submodule(path), entry["format"]
        if format == _EXPERTS:
            empty = (each for name in kinds.PROJECTIONS for each in kinds.matrices(layer, name))
            gate, up, down = map(FloatExperts, empty)
            replace(model, path, experts_like(layer, gate, up, down, kinds.expert_biases(layer)))
            return
        if layer in self._prepared:  # under another name
            return
        self._prepared.add(layer)
        (matrix,) = kinds.matrices(layer, "weight")
        shape, dtype = tuple(matrix.shape), _DTYPES.get(format, matrix.dtype)
        self._layers[path] = entry, shape
        if _is_packed(format):
            shape, dtype = (
                (math.prod(shape[:-1]), _resolve(format, shape[-1]).row_bytes(shape[-1])),
                torch.uint8,
            )
        layer.weight = nn.Parameter(matrix.new_empty(shape, dtype=dtype), requires_grad=format == _PARAMETER)
        if not entry.get("bias"):
            layer.bias = None
        elif layer.bias is None:
            layer.bias = nn.Parameter(matrix.new_empty(len(matrix)))
        if entry.get("scale_bits"):
            layer.register_buffer("scale_bits", matrix.new_empty(len(matrix), dtype=torch.int32))

    def _tie(self, model: Any) -> None:
        """Tie the weights as they were saved, whatever the model's class declares."""
        owners = {
            f"{path}.weight": _path_in(model, entry.get("tied_to"))
            for path, (entry, _) in self._layers.items()
        }
        declared = model.all_tied_weights_keys.items()
        model.all_tied_weights_keys = {
            **{tied: to for tied, to in declared if tied not in owners and not owners.get(to)},
            **{tied: f"{owner}.weight" for tied, owner in owners.items() if owner},
        }

    def finish(self, model: Any, dtype: torch.dtype) -> None:
        carriers = {path: model.get_submodule(path).weight for path in self._layers}
        weights: dict[int, tuple[Any, dict[str, Any]]] = {}
        for path, (entry, shape) in self._layers.items():
            if id(carriers[path]) not in weights:
                with blaming(f"cannot load {path}"):
                    weights[id(carriers[path])] = _weight(carriers[path], entry["format"], shape), entry
        new: dict[nn.Module, nn.Module] = {}
        for path, layer in dict(model.named_modules(remove_duplicate=False)).items():
            found = weights.get(id(getattr(layer, "weight", None)))
            if found and (
                path in self._layers or not isinstance(found[0], nn.Parameter)
            ):  # or a new, tied head
                entry = self._layers[path][0] if path in self._layers else found[1]
                options = {option: entry[option] for option in _OPTIONS if option in entry}
                if layer not in new:
                    new[layer] = layer_like(layer, found[0], dtype, **{"precision": "int8"} | options)
                replace(model, path, new[layer])


def _leave_out_pooler(model: Any) -> None:
    if model.base_model is model:
        pooling.make_room(model)
        pooling.attach(model)


def _is_packed(format: str) -> bool:
    return format != _PARAMETER and format not in _DTYPES


def _weight(carrier: nn.Parameter, format: str, shape: tuple[int, ...]) -> Any:
    if format == _PARAMETER:
        return carrier
    if not _private.was_loaded(carrier):
        raise ValueError("its weight is missing from the checkpoint, or misshapen")
    if _is_packed(format):
        return QTensor.from_bytes(as_numpy(carrier), format, shape).to(carrier.device)
    return carrier.detach().to(_DTYPES[format])


def _path_in(model: Any, name: str | None) -> str | None:
    """A base model and one with a head differ by a prefix."""
    prefix = f"{model.base_model_prefix}."
    for path in (name, name.removeprefix(prefix), prefix + name) if name else ():
        try:
            model.get_submodule(path)
        except AttributeError:
            continue
        return path
    return None
