"""A Hugging Face model as a Source, without torch and without loading it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qbench.gguf import _spec
from qbench.gguf._architecture import Architecture, Weight
from qbench.gguf._folder import ModelFolder, require
from qbench.gguf._sniff import guess_kind
from qbench.gguf._source import Source, SourceTensor
from qbench.gguf._vocabulary import tokenizer_metadata
from qbench.gguf._writer import blaming, row_chunks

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
    config = folder.read_json("config.json")
    with blaming(f"config.json of {source}"):
        architecture = Architecture(config)
    metadata = {
        "general.architecture": architecture.family,
        "general.type": "model",
        "general.name": folder.name,
        **architecture.metadata,
        **tokenizer_metadata(folder, architecture.vocabulary, pre_tokenizer),
    }
    files = folder.weight_files()
    stored = _stored_tensors(files)
    with blaming(source):
        tensors = _match(architecture, stored)
    if (factors := architecture.rope_factors) is not None:
        tensors.insert(
            0, SourceTensor("rope_freqs.weight", _FLOAT32, factors.shape, factors[None].__getitem__)
        )
    return Source(metadata, tensors, list(filter(Path.is_file, folder.path.glob("*.json"))) + files)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = require("safetensors")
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


def _match(architecture: Architecture, stored: dict[str, _Stored]) -> list[SourceTensor]:
    if architecture.layers > len(stored):
        raise ValueError(
            f"config.json says {architecture.layers} layers, but there are {len(stored)} tensors"
        )
    weights, output = architecture.weights(), architecture.output()
    # A tied pair may be saved under either name, or under both.
    if architecture.tied and (head := stored.get(output.stored_name)):
        embedding = stored.setdefault(weights[0].stored_name, head)
        if _equal(embedding, head):
            del stored[output.stored_name]
    if not architecture.tied or output.stored_name in stored:
        weights.append(output)

    tensors = []
    for weight in weights:
        if not (found := stored.pop(weight.stored_name, None)):
            raise ValueError(f"the tensor {weight.stored_name!r} is missing")
        if found.shape != weight.shape:
            raise ValueError(
                f"{found.key!r} has the shape {found.shape}, but config.json implies {weight.shape}"
            )
        if found.dtype not in _spec.FLOATS:
            raise ValueError(f"{found.key!r} is {found.dtype}, not one of {', '.join(_spec.FLOATS)}")
        # llama.cpp wants norms and biases in float32.
        kind = _FLOAT32 if len(weight.shape) == 1 else _spec.PLAIN[found.dtype]
        read = functools.partial(_read, found, weight, architecture.head)
        tensors.append(SourceTensor(weight.name, kind, weight.shape, read))
    if stored:
        extra = next(iter(stored.values())).key
        raise ValueError(f"GGUF's {architecture.family} has no place for the tensor {extra!r}")
    return tensors


def _equal(one: _Stored, other: _Stored) -> bool:
    if one is other or one.shape != other.shape or len(one.shape) != 2:
        return one is other
    return all(np.array_equal(one.read(rows), other.read(rows)) for rows in row_chunks(*one.shape))


def _read(stored: _Stored, weight: Weight, head: int, rows: slice) -> np.ndarray:
    if len(weight.shape) == 1:
        vector = stored.read(slice(None)).astype(np.float32)
        return (_interleaved(vector, head) if weight.interleave else vector)[None]
    if not weight.interleave:
        return stored.read(rows)
    start, stop = rows.start - rows.start % head, rows.stop + -rows.stop % head
    return _interleaved(stored.read(slice(start, stop)), head)[rows.start - start : rows.stop - start]


def _interleaved(heads: np.ndarray, head: int) -> np.ndarray:
    return heads.reshape(len(heads) // head, 2, head // 2, -1).swapaxes(1, 2).reshape(heads.shape)
