"""export_gguf: a transformers model as a file for llama.cpp."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from qbench._errors import blaming
from qbench._families import checkpoint, mixes, tensor_types
from qbench._families.file_tensors import floats
from qbench._families.parts import Part, fusions
from qbench._families.read_back import Unrounded, check_read_back
from qbench._families.tokens.differences import llama_cpp_differences
from qbench._families.weights import stays_regrouped
from qbench._torch.private import uncompiled, unsaved_buffers
from qbench.gguf import _lazy, _spec, open_gguf
from qbench.gguf._lazy import LazyTensor
from qbench.gguf._writer import Entry, row_chunks, write
from qbench.nn._gguf.described import describe
from qbench.nn._gguf.origin import Origin
from qbench.nn._gguf.proof import prove
from qbench.nn._gguf.proof.in_memory import InMemory
from qbench.nn._modules.model_layers import QExperts, RegroupedQLinear, ScaledQLinear
from qbench.nn.layers import QLinear
from qbench.tensor import QTensor

_Tensors = dict[str, LazyTensor]


def export_gguf(
    model: Any,
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    format: str | None = None,
    proof: bool = True,
) -> None:
    """Write a model of a family that `load_gguf` runs. Without a `format`, every matrix keeps its type.

    `format` is a mix, such as "q4_k_m", for all matrices but those that are packed as in the model's file.
    A model from `load_gguf` keeps its file's metadata and tokenizer. Any other needs a `tokenizer`.
    With `proof`, the file is compared with the model before it takes the place of `path`.
    """
    model = uncompiled(model)
    if not hasattr(model, "named_modules") or not hasattr(getattr(model, "config", None), "to_dict"):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}")
    mix, path = None if format is None else mixes.find_mix(format), Path(os.fsdecode(path))
    with blaming(f"cannot export {path}"):
        _check_is_plain(model)
        origin = Origin.kept_by(model)
        family, config, metadata, tables = describe(model, origin, tokenizer)
        parts = family.parts(config)
        tensors = {each.name: each for each in checkpoint.tensors_for_file(family, config, _held(model))}
        tensors |= {each.name: each for each in _of_special_layers(model, parts)}
        held = tensors | {each.name: each for each in _regrouped_exactly(model, parts)}
        if origin:
            tensors = _as_in_file(origin, parts, _unrounded(origin, parts, tensors, model.dtype))
            held = _as_in_file(origin, parts, held)
        tensors = {name: each for name, each in tensors.items() if name not in tables}
        tensors |= {name: LazyTensor.of(name, table) for name, table in tables.items() if table is not None}
        before = origin.types if origin else {}
        within = {part.name: before[name] for name, members in fusions(parts, before) for part in members}
        types = _types(tensors, metadata, before | within, mix)
        if before != {name: kind.name for name, kind in types.items()}:
            metadata["general.quantization_version"] = _spec.QUANTIZATION_VERSION
            metadata |= _file_type(tensors, types, mix)
        entries = [
            Entry(name, types[name], each.shape, _chunks(each, types[name])) for name, each in tensors.items()
        ]
        remarks = [] if tokenizer is None else llama_cpp_differences(metadata)

        def check(written: Path) -> None:
            with open_gguf(written) as file:
                check_read_back(file, metadata, list(map(Unrounded, tensors.values())))
                # The file may have fewer digits of a tensor than the model, or more.
                exact = [
                    held[name]
                    for name in (tensors.keys() & held.keys()) - tables.keys()
                    if held[name] is not tensors[name] or types[name] is not held[name].type
                ]
                remarks.extend(prove(file, exact, InMemory(model, tokenizer)).unchecked)

        write(path, entries, metadata, check if proof else None)
    for remark in remarks:
        warnings.warn(remark, stacklevel=2)


def _check_is_plain(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if hasattr(module, "base_layer") or type(module).__module__.startswith("peft."):
            raise ValueError("it has adapters; call merge_and_unload first, and export what that returns")
        if uncompiled(module) is not module:
            raise ValueError(f"{name} is wrapped by torch.compile; call its own compile() instead")
        if hasattr(module, "split"):
            raise ValueError(f"it is sharded, so {name} has only a part of its weights")


def _held(model: nn.Module) -> Iterator[LazyTensor]:
    """What a checkpoint would have, under the model's names. Scales come apart."""
    made: dict[int, LazyTensor] = {}  # so that tied weights are known without a comparison
    for prefix, module in model.named_modules(remove_duplicate=False):
        own: dict[str, Any] = dict(module.named_parameters(recurse=False))
        own |= {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False)
            if name not in (*unsaved_buffers(module), "scale_bits")
        }
        if isinstance(weight := getattr(module, "stacked", getattr(module, "weight", None)), QTensor):
            own["weight"] = weight
        for name, tensor in own.items():
            if str(tensor.device) == "meta":
                raise ValueError(f"{prefix}.{name} is on the meta device, and has no values")
            lazy = made.setdefault(id(tensor), LazyTensor.of(name, tensor))
            yield dataclasses.replace(lazy, name=f"{prefix}.{name}".lstrip("."))


def _module(model: Any, part: Part) -> Any:
    """None where the model has its parts under other names, as with experts in floats."""
    try:
        return model.get_submodule(part.module)
    except AttributeError:
        return None


def _of_special_layers(model: nn.Module, parts: list[Part]) -> Iterator[LazyTensor]:
    """Their scales, and the weights that are still in the file's order."""
    for part in parts:
        module = _module(model, part)
        if isinstance(module, RegroupedQLinear):
            yield LazyTensor.of(part.name, module.weight)
        elif isinstance(module, ScaledQLinear):
            yield LazyTensor.of(f"{part.stem}.scale", np.array([module.scale], np.float32))
        elif isinstance(module, QExperts) and module.scale_bits is not None:
            yield LazyTensor.of(f"{part.stem}.scale", module.scale_bits.view(torch.float32))


def _regrouped_exactly(model: nn.Module, parts: list[Part]) -> Iterator[LazyTensor]:
    """The floats of packed weights whose blocks span groups of columns. The file has them rounded again."""
    for part in parts:
        module = _module(model, part)
        if part.column_groups and type(module) is QLinear and stays_regrouped(module.weight, part):
            packed = LazyTensor.of(part.name, module.weight)

            def read(
                rows: slice, packed: LazyTensor = packed, groups: Any = part.column_groups
            ) -> np.ndarray:
                return _lazy.regrouped(packed.floats(packed.read(rows)), groups)

            yield LazyTensor(part.name, _spec.PLAIN["f32"], part.shape, read)


def _unrounded(origin: Origin, parts: list[Part], tensors: _Tensors, dtype: torch.dtype) -> _Tensors:
    """Undo what loading did to the tensors that have not changed since."""
    tensors = dict(tensors)
    for part in (*(part.bias for part in parts), *parts):
        stored = origin.unrounded.get(part.name)
        if (
            stored is not None
            and part.name in tensors
            and _is_unchanged(part, stored, tensors[part.name], dtype)
        ):
            tensors[part.name] = LazyTensor.of(part.name, stored)
    return tensors


def _as_in_file(origin: Origin, parts: list[Part], tensors: _Tensors) -> _Tensors:
    """Fused and ordered as they were, and with those that the model does without."""
    fused = dict(fusions(parts, origin.types))
    for name, members in sorted(fused.items(), key=lambda item: not item[0].endswith(".weight")):
        weight = f"{name.rpartition('.')[0]}.weight"
        if (name == weight or weight in tensors) and (whole := _fused(name, members, tensors)):
            tensors = {key: each for key, each in tensors.items() if key not in [m.name for m in members]}
            tensors[name] = whole
    tensors = tensors | {name: LazyTensor.of(name, tensor) for name, tensor in origin.spare.items()}
    return {name: tensors[name] for name in origin.types if name in tensors} | tensors


def _is_unchanged(part: Part, stored: Any, now: LazyTensor, dtype: torch.dtype) -> bool:
    """Whether `now` is what comes of loading `stored` and exporting it."""
    values = floats(stored).reshape(part.shape)
    values = part.transform.from_file(values) if part.transform else values
    for each in {torch.float32, dtype}:
        rounded = torch.from_numpy(values).to(each).float().numpy()
        if np.array_equal(part.transform.to_file(rounded) if part.transform else rounded, now.whole()):
            return True
    return False


def _fused(name: str, members: list[Part], tensors: _Tensors) -> LazyTensor | None:
    """None if the members no longer fit into one tensor. llama.cpp then reads them apart."""
    found = [tensors[part.name] for part in members if part.name in tensors]
    if len(found) < len(members) or len({each.type.name for each in found}) > 1:
        return None
    if not name.endswith(".weight"):
        vectors = [each.whole() for each in found]
        return LazyTensor.of(name, vectors[0] if name.endswith(".scale") else np.concatenate(vectors))
    scales = [tensors.get(f"{part.stem}.scale") for part in members]
    if len({each and each.whole().tobytes() for each in scales}) > 1:
        return None
    starts = np.cumsum([0, *(each.rows for each in found)])
    rows = np.concatenate(
        [start + each.numbered_rows() for start, each in zip(starts, found, strict=False)], -1
    )
    return dataclasses.replace(_lazy.joined(found, (rows.size, found[0].shape[-1])).picked(rows), name=name)


def _types(
    tensors: _Tensors, metadata: dict[str, Any], before: dict[str, str], mix: mixes.Mix | None
) -> dict[str, _spec.TensorType]:
    types = {
        name: _spec.PLAIN["f32"] if each.type.name == "f64" else each.type for name, each in tensors.items()
    }
    if mix:
        matrices = {
            name: each.shape[-1] for name, each in tensors.items() if mixes.is_quantizable(name, each.shape)
        }
        for name, choice in zip(
            matrices, tensor_types.choose(mix, list(matrices.items()), metadata), strict=True
        ):
            if types[name].name in _spec.FLOATS or types[name].name != before.get(name):
                types[name] = choice.in_file
    return types


def _file_type(
    tensors: _Tensors, types: dict[str, _spec.TensorType], mix: mixes.Mix | None
) -> dict[str, Any]:
    """The label that tools show, by the type that most weights have."""
    sizes = Counter[str]()
    for name, tensor in tensors.items():
        sizes[types[name].name] += math.prod(tensor.shape)
    fitting = [
        each for each in (mix, *mixes.MIXES.values()) if each and each.base == sizes.most_common()[0][0]
    ]
    return {"general.file_type": fitting[0].file_type} if fitting else {}


def _chunks(tensor: LazyTensor, kind: _spec.TensorType) -> Iterator[np.ndarray]:
    for rows in row_chunks(*_spec.as_matrix(tensor.shape)):
        with blaming(f"tensor {tensor.name!r}"):
            yield tensor.converted(tensor.read(rows), kind)
