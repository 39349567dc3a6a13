"""quantize_module's calibration: the chosen weights as matrices to fit, and the batches as forwards."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from qbench._calibration.calibration import Batch, Calibration, Fitted, Matrix, overriding
from qbench.nn._modules import kinds
from qbench.nn._modules.model_layers import FloatExperts
from qbench.nn._modules.stand_ins import embedding_like, experts_like
from qbench.nn._packing.choice import FormatChoice, Place
from qbench.nn._packing.encoding import encode
from qbench.tensor import QTensor

MOST_BATCHES = 128  # each takes two threads, and each of those a team of OpenMP's
_DEVICES = ("cpu", "cuda")


def calibrated(
    model: nn.Module, choice: FormatChoice, batches: Iterable[Any], precision: str
) -> dict[int, list[QTensor]]:
    """The packed weights, by the id of the tensor that they replace. Shortfalls are noted in `choice`."""
    forwards = [_batch(model, batch) for batch in _listed(batches)]
    if any(tensor.is_meta for tensor in model.parameters()):
        raise ValueError("a model on the meta device has no weights to calibrate")
    packed: dict[int, list[QTensor]] = {}
    matrices: dict[int, list[Matrix]] = {}
    tables: dict[nn.Module, Any] = {}
    stand_ins: dict[nn.Module, Any] = {}
    for places, format in choice.chosen:
        tensor = getattr(places[0].module, places[0].name)
        if all(isinstance(place.module, nn.Embedding) for place in places):
            (table,) = packed[id(tensor)] = encode(places[0], format)
            tables |= {
                place.module: embedding_like(place.module, table, _dtype(place.module)) for place in places
            }
        else:
            matrices[id(tensor)] = _matrices(places, format, stand_ins)
    store: dict[str, Fitted] = {}
    with _evaluating(model), contextlib.ExitStack() as undo:
        for device in _autocasts():  # that is for the forwards, and not for the fitting
            undo.enter_context(torch.autocast(device, enabled=False))
        for experts, stand_in in stand_ins.items():
            undo.enter_context(overriding(experts, stand_in))
        listed = list(itertools.chain(*matrices.values()))
        Calibration(model, listed, store, precision, tables).run(forwards, forwards[0])
    for fitted in store.values():
        for shortfall, names in fitted.shortfalls.items():
            choice.shortfalls[shortfall] += names
    return packed | {key: [store[matrix.name].packed for matrix in each] for key, each in matrices.items()}


def _dtype(table: Any) -> torch.dtype:
    return getattr(table, "_like", table.weight).dtype


def _listed(batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"calibration must be an iterable of batches, such as a list, not {type(batches).__name__}"
        )
    listed = list(itertools.islice(batches, MOST_BATCHES + 1))
    if not 0 < len(listed) <= MOST_BATCHES:
        raise ValueError(f"calibration needs from 1 to {MOST_BATCHES} batches, which may be of any size")
    return listed


def _batch(model: nn.Module, batch: Any) -> Batch:
    if not isinstance(batch, torch.Tensor | Mapping | tuple | list):
        raise TypeError(
            "a calibration batch is the model's input: a tensor, a tuple of arguments or a dict of keywords, "
            f"not {type(batch).__name__}"
        )
    kwargs = dict(batch) if isinstance(batch, Mapping) else {}
    args = () if isinstance(batch, Mapping) else (batch,) if isinstance(batch, torch.Tensor) else batch
    # All forwards are under way at once, and so would their caches be.
    if "use_cache" in inspect.signature(type(model).forward).parameters:
        kwargs.setdefault("use_cache", False)
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"a calibration batch must hold the model's inputs, and no labels: {error}") from None
    autocasts = _autocasts()

    def forward() -> None:
        with contextlib.ExitStack() as modes:
            for device, dtype in autocasts.items():  # a new thread starts without them
                modes.enter_context(torch.autocast(device, dtype))
            model(*map(_fresh, args), **{name: _fresh(value) for name, value in kwargs.items()})

    return Batch(forward, _masks(kwargs))


def _autocasts() -> dict[str, torch.dtype]:
    return {each: torch.get_autocast_dtype(each) for each in _DEVICES if torch.is_autocast_enabled(each)}


def _masks(inputs: dict[str, Any]) -> list[torch.Tensor]:
    """The padding masks among a batch's keywords, by transformers' names. Empty if nothing is padded."""
    masks = []
    for side in ("", "decoder_"):
        mask, ids = inputs.get(f"{side}attention_mask"), inputs.get(f"{side}input_ids")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            masks.append(mask != 0)
        elif isinstance(ids, torch.Tensor):
            masks.append(torch.ones_like(ids, dtype=torch.bool))
    return [mask for mask in masks if mask.numel()] if not all(mask.all() for mask in masks) else []


def _fresh(value: Any) -> Any:
    """A model may write to its input."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def _matrices(places: list[Place], format: str, stand_ins: dict[nn.Module, Any]) -> list[Matrix]:
    first = places[0]
    if first.name == "weight":
        (weights,) = kinds.matrices(first.module, first.name)
        layers = list(
            dict.fromkeys(place.module for place in places if not isinstance(place.module, nn.Embedding))
        )
        is_table = any(isinstance(place.module, nn.Embedding) for place in places)
        return [_matrix(first.label, format, layers, weights, is_table)]
    for experts in {place.module for place in places} - stand_ins.keys():
        # transformers' experts multiply inside one function, where nothing can pause.
        stacks = (stack for name in kinds.PROJECTIONS for stack in kinds.matrices(experts, name))
        gate, up, down = map(FloatExperts, stacks)
        stand_ins[experts] = experts_like(experts, gate, up, down, kinds.expert_biases(experts))
    found = []
    for role in kinds.PROJECTIONS[first.name]:
        layers = list(dict.fromkeys(getattr(stand_ins[place.module], role) for place in places))
        found.append(_matrix(f"{first.path}.{role}", format, layers, layers[0].weight))
    return found


def _matrix(
    name: str, format: str, layers: list[Any], weights: torch.Tensor, is_table: bool = False
) -> Matrix:
    stack = weights if weights.ndim == 3 else weights[None]
    return Matrix(name, format, layers, stack.__getitem__, len(stack) * (weights.ndim == 3), is_table)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, and none of torch's fused encoder layers, which go around their Linears."""
    modes, is_fused = (
        {each: each.training for each in model.modules()},
        torch.backends.mha.get_fastpath_enabled(),
    )
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        model.eval()
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(is_fused)
        for module, is_training in modes.items():
            module.training = is_training
