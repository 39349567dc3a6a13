"""llama.cpp's LoRA files: two factors for each tensor of the model's file, in that tensor's own order."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from qbench._errors import listed_tensors
from qbench._families.adapters.factors import Factors, checked
from qbench._families.family import Family
from qbench._families.file_tensors import floats
from qbench._families.parts import EMBEDDING, OUTPUT, Part, fusions
from qbench._families.settings import Config
from qbench._families.weights import FileWeights
from qbench.gguf import _lazy, open_gguf, save_gguf

_KIND = {"general.type": "adapter", "adapter.type": "lora"}
_ARCHITECTURE, _ALPHA, _RSLORA = "general.architecture", "adapter.lora.alpha", "adapter.lora.use_rslora"
_A, _B = ".lora_a", ".lora_b"


def read(path: Path, model: FileWeights) -> dict[str, Factors]:
    with open_gguf(path) as file:
        alpha, power = _scaling(file.metadata, model.family)
        if others := [name for name in file.tensors if not name.endswith((_A, _B))]:
            raise ValueError(f"it has more than LoRA's factors: {listed_tensors(others)}")
        tensors = {name: floats(tensor) for name, tensor in file.tensors.items()}
    names = dict.fromkeys(name.rpartition(".")[0] for name in tensors)
    holders = {part.name: [part] for part in model.parts} | dict(fusions(model.parts, names))
    found = {}
    for name in names:
        if name.startswith(model.family.spare(model.config)):
            continue
        if name not in holders:
            raise ValueError(f"it is for another model: this one has no tensor {name!r}")
        if missing := [name + end for end in (_A, _B) if name + end not in tensors]:
            raise ValueError(f"it lacks {listed_tensors(missing)}")
        a, b = np.atleast_2d(tensors[name + _A], tensors[name + _B])
        scale = alpha / max(1, b.shape[-1]) ** power if alpha else 1.0
        ends = np.cumsum([part.shape[0] for part in holders[name][:-1]], dtype=int)
        for part, rows in zip(holders[name], np.split(b, ends), strict=True):
            if part.module in found:
                raise ValueError(f"it changes {part.name!r} twice")
            found[part.module] = _from_file(part, Factors(a, rows, scale), model.config)
    return found


def write(
    path: str | os.PathLike[str],
    changes: Mapping[str, list[Factors]],
    family: Family,
    config: Config,
    names: Collection[str],
) -> None:
    """`changes` are by module, and `names` are those of the tensors in the model's file."""
    parts = family.parts(config)
    if unknown := changes.keys() - {part.module for part in parts}:
        raise ValueError(f"GGUF's {family.architecture} has no tensor for {min(unknown)}")
    holders = dict(fusions(parts, [name for name in names if name.endswith(".weight")]))
    fused = {part.name for members in holders.values() for part in members}
    holders |= {part.name: [part] for part in parts if part.name not in fused}
    tensors = {}
    for name, members in holders.items():
        # The changes to one tensor lie side by side in the rank, each in the rows of its own part.
        a, b, start, rows = [], [], 0, sum(part.shape[0] for part in members)
        for part in members:
            for each in changes.get(part.module, ()):
                own_a, own_b = _to_file(part, each, config)
                a.append(own_a)
                b.append(
                    np.pad(own_b, ((start, rows - start - part.shape[0]), (0, 0))) if members[1:] else own_b
                )
            start += part.shape[0]
        if a:
            tensors[name + _A] = np.concatenate(a, 1 if members[0].stem == EMBEDDING else 0)
            tensors[name + _B] = np.concatenate(b, 1)
    # Layers may differ in their scale, so that is in the factors. To llama.cpp, an alpha of zero says so.
    save_gguf(path, tensors, {_ARCHITECTURE: family.architecture, **_KIND, _ALPHA: np.float32(0)})


def _scaling(metadata: Mapping[str, object], family: Family) -> tuple[float, float]:
    """The factors' scale is the first, over their rank to the power of the second."""
    if any(metadata.get(key) != value for key, value in _KIND.items()):
        raise ValueError("it is a GGUF file, but not one of a LoRA adapter")
    if (architecture := metadata.get(_ARCHITECTURE)) != family.architecture:
        raise ValueError(f"it is for a {architecture!r:.40} model, and this is a {family.architecture!r} one")
    if any(key.startswith("adapter.alora.") for key in metadata):
        raise ValueError("it is an activated LoRA, which starts only at certain tokens")
    if not isinstance(alpha := metadata.get(_ALPHA, 0.0), int | float | np.number):
        raise ValueError(f"its {_ALPHA} is not a number")
    return float(alpha), 0.5 if metadata.get(_RSLORA) else 1.0


def _from_file(part: Part, factors: Factors, config: Config) -> Factors:
    if part.stem == EMBEDDING:
        return checked(part, factors._replace(a=factors.a.T, is_embedding=True))
    a, b, scale, _ = checked(part, factors)
    if part.column_groups:
        a = _lazy.regrouped(a, part.column_groups[::-1])
    return Factors(a, part.from_file(b, config), scale)


def _to_file(part: Part, factors: Factors, config: Config) -> tuple[np.ndarray, np.ndarray]:
    if part.stem in (EMBEDDING, OUTPUT) and config["tie_word_embeddings"]:
        raise ValueError(f"llama.cpp takes no adapter on {part.module}, since embedding and head are tied")
    if factors.is_embedding and part.stem != EMBEDDING:
        raise ValueError(f"llama.cpp takes no adapter on {part.module}")
    a, b, scale, _ = checked(part, factors)
    if part.column_groups:
        a = _lazy.regrouped(a, part.column_groups)
    if (order := part.rows_in_file(config)) is not None:
        b = b[order.argsort()]
    return a.T if part.stem == EMBEDDING else a, b * np.float32(scale)
