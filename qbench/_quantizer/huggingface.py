"""A Hugging Face model as a Source, without torch and without loading it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qbench import _families
from qbench._errors import blaming, import_for_models
from qbench._families import rope
from qbench._families.family import Family, Part
from qbench._families.settings import Config
from qbench._quantizer.folder import ModelFolder
from qbench._quantizer.source import Source, SourceTensor
from qbench._quantizer.vocabulary import tokenizer_metadata
from qbench.gguf import _spec
from qbench.gguf._sniff import guess_kind
from qbench.gguf._writer import row_chunks

_FLOAT32 = _spec.PLAIN["f32"]


@dataclass(frozen=True)
class _Stored:
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]

    def read(self, rows: slice) -> np.ndarray:
        # Opened anew each time, since an open file keeps every page that has been read.
        with _opened(self.path) as file:
            return file.get_slice(self.key)[rows]


def from_huggingface(source: str, pre_tokenizer: str | None = None) -> Source:
    folder = ModelFolder(source)
    given = folder.read_json("config.json")
    with blaming(f"config.json of {source}"):
        family = _families.of_checkpoint(given)
        config = family.config_from_checkpoint(given)
    metadata = {
        "general.architecture": family.architecture,
        "general.type": "model",
        "general.name": folder.name,
        **family.metadata(config),
        **tokenizer_metadata(folder, config["vocab_size"], pre_tokenizer),
    }
    files = folder.weight_files()
    stored = _stored_tensors(files)
    with blaming(source):
        tensors = _match(family, config, stored)
    if (divisors := rope.divisors(config)) is not None:
        tensors.insert(0, SourceTensor(rope.DIVISORS, _FLOAT32, divisors.shape, divisors[None].__getitem__))
    return Source(metadata, tensors, list(filter(Path.is_file, folder.path.glob("*.json"))) + files)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = import_for_models("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        with path.open("rb") as raw:
            start = raw.read(256)
        cause = f"it may be truncated ({error})" if start[8:9] == b"{" else guess_kind(start)
        raise ValueError(f"{path} is not a valid safetensors file: {cause}") from None


def _stored_tensors(files: list[Path]) -> dict[str, _Stored]:
    found = {}
    for path in files:
        with _opened(path) as file:
            for key in file.offset_keys():
                if not key.endswith("rotary_emb.inv_freq"):  # old checkpoints hold this computed table
                    part = file.get_slice(key)
                    stored = _Stored(path, key, part.get_dtype().lower(), tuple(part.get_shape()))
                    found[key.removeprefix("model.")] = stored
    return found


def _match(family: Family, config: Config, stored: dict[str, _Stored]) -> list[SourceTensor]:
    if (layers := config["num_hidden_layers"]) > len(stored):
        raise ValueError(f"config.json says {layers} layers, but there are {len(stored)} tensors")
    *parts, output = family.parts(config)
    is_tied, output_name = config["tie_word_embeddings"], _stored_name(output, "weight")
    # A tied pair may be saved under either name, or under both.
    if is_tied and (head := stored.get(output_name)):
        embedding = stored.setdefault(_stored_name(parts[0], "weight"), head)
        if _equal(embedding, head):
            del stored[output_name]
    if not is_tied or output_name in stored:
        parts.append(output)

    tensors = []
    for part in parts:
        for kind, shape in {
            "weight": part.shape,
            **({"bias": part.shape[:1]} if part.has_bias else {}),
        }.items():
            if not (found := stored.pop(name := _stored_name(part, kind), None)):
                raise ValueError(f"the tensor {name!r} is missing")
            if found.shape != shape:
                raise ValueError(
                    f"{found.key!r} has the shape {found.shape}, but config.json implies {shape}"
                )
            if found.dtype not in _spec.FLOATS:
                raise ValueError(f"{found.key!r} is {found.dtype}, not one of {', '.join(_spec.FLOATS)}")
            # llama.cpp wants norms and biases in float32.
            plain = _FLOAT32 if len(shape) == 1 else _spec.PLAIN[found.dtype]
            sources = part.row_order(shape[0], config).argsort() if part.row_order else None
            read = functools.partial(_read, found, sources, part.offset * (kind == "weight"))
            tensors.append(SourceTensor(f"{part.stem}.{kind}", plain, shape, read))
    if stored:
        extra = next(iter(stored.values())).key
        raise ValueError(f"GGUF's {family.architecture} has no place for the tensor {extra!r}")
    return tensors


def _stored_name(part: Part, kind: str) -> str:
    return f"{part.module.removeprefix('model.')}.{kind}"


def _equal(one: _Stored, other: _Stored) -> bool:
    if one is other or one.shape != other.shape or len(one.shape) != 2:
        return one is other
    return all(np.array_equal(one.read(rows), other.read(rows)) for rows in row_chunks(*one.shape))


def _read(stored: _Stored, sources: np.ndarray | None, offset: float, rows: slice) -> np.ndarray:
    """Rows of the file, each of which is the checkpoint's row in `sources`."""
    if len(stored.shape) == 1:
        vector = stored.read(slice(None)).astype(np.float32)
        vector = vector + np.float32(offset) if offset else vector
        return (vector if sources is None else vector[sources])[None]
    if sources is None:
        return stored.read(rows)
    first = int(sources[rows].min())
    return stored.read(slice(first, int(sources[rows].max()) + 1))[sources[rows] - first]
