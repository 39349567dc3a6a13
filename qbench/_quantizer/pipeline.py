"""Quantizing a whole model: choosing each tensor's type, and writing it a chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from qbench._errors import blaming
from qbench._families import mixes
from qbench._families.parts import with_same_input
from qbench._families.tensor_types import Override, choose
from qbench._hub import expanded
from qbench._quantizer.source import Source, from_gguf
from qbench.gguf import _spec
from qbench.gguf._lazy import LazyTensor
from qbench.gguf._writer import Entry, file_size, row_chunks, write

_FLOAT32 = _spec.PLAIN["f32"]


@dataclass
class Step:
    """What becomes of one tensor. The two sums grow as it is written."""

    source: LazyTensor
    type: _spec.TensorType
    wanted: str  # unlike the type's name if the rows needed a fallback
    importance: np.ndarray | None = None  # (matrices, cols)
    fitted: LazyTensor | None = None  # in `type`, by a calibration
    squared_error: float = 0.0
    squared_weights: float = 0.0

    @property
    def nbytes(self) -> int:
        return _spec.size_in_bytes(self.type, self.source.shape)

    @property
    def converts(self) -> bool:
        return self.type is not self.source.type

    @property
    def packs(self) -> bool:
        return self.converts and self.type.block_size > 1

    def encoded(self, weights: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        return replace(self.source, type=_FLOAT32).converted(weights, self.type, importance)

    def decoded(self, stored: np.ndarray) -> np.ndarray:
        return replace(self.source, type=self.type).floats(stored)

    def rounded(self, weights: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        return self.decoded(self.encoded(weights, importance))


def open_source(source: str, pre_tokenizer: str | None = None) -> Source:
    """A GGUF file, a Hugging Face model's folder, or its name on the Hub."""
    path = expanded(source)
    if path.is_dir() or not path.exists():
        from qbench._quantizer.huggingface import from_huggingface

        return from_huggingface(source, pre_tokenizer)
    opened = from_gguf(path)
    if pre_tokenizer:
        opened.metadata["tokenizer.ggml.pre"] = pre_tokenizer
    return opened


def check_is_no_input(target: Path, inputs: Iterable[Path | None]) -> None:
    if target.exists() and any(path and path.exists() and target.samefile(path) for path in inputs):
        raise ValueError(f"{target} is one of the inputs; write to another file")


def choose_types(
    source: Source,
    mix: mixes.Mix,
    *,
    overrides: Sequence[Override] = (),
    imatrix: Mapping[str, np.ndarray] | None = None,
    pure: bool = False,
    requantize: bool = False,
    calibrated: bool = False,
) -> list[Step]:
    matrices = {tensor.name: tensor.shape[-1] for tensor in source.tensors if _is_weight(tensor)}
    if not matrices:
        raise ValueError("there is nothing to quantize: no matrix of floats has a name that ends in 'weight'")
    choices = choose(
        mix.base if pure else mix,
        list(matrices.items()),
        source.metadata,
        overrides=overrides,
        has_importance=bool(imatrix) or calibrated,
    )
    chosen = dict(zip(matrices, choices, strict=True))
    # The importance matrix may be from a file that fuses other tensors than this one does.
    imatrix = imatrix or {}
    measured = {
        name: imatrix[found[0]]
        for name in matrices
        if (found := [each for each in with_same_input(name) if each in imatrix])
    }
    if imatrix and not measured:
        raise ValueError("the importance matrix is for another model: it names none of these tensors")

    steps = []
    for tensor in source.tensors:
        step = Step(tensor, tensor.type, tensor.type.name)
        if choice := chosen.get(tensor.name):
            step.type, step.wanted = choice.in_file, choice.wanted
        if tensor.name in measured:
            step.importance = _importance(tensor, measured[tensor.name])
        loses_twice = not isinstance(tensor.type, _spec.Plain) and not isinstance(step.type, _spec.Plain)
        if step.converts and loses_twice and not requantize:
            raise ValueError(
                f"tensor {tensor.name!r} is {tensor.type.name} already, and quantizing it again adds to its "
                "error. Start from a float model, or pass --allow-requantize"
                + ". --format mxfp4_moe keeps such experts as they are"
                * (tensor.type.name == "mxfp4")
            )
        steps.append(step)
    return steps


def _is_weight(tensor: LazyTensor) -> bool:
    holds_floats = not isinstance(tensor.type, _spec.Plain) or tensor.type.name in _spec.FLOATS
    return holds_floats and mixes.is_quantizable(tensor.name, tensor.shape)


def _importance(tensor: LazyTensor, values: np.ndarray) -> np.ndarray | None:
    shape = math.prod(tensor.shape[:-2]), tensor.shape[-1]
    if values.size == math.prod(shape):
        return values.reshape(shape)
    if tensor.name == "token_embd.weight":  # old tools recorded the lookup as if it were a matmul
        return None
    raise ValueError(
        f"the importance matrix is for another model: it has {values.size} values for {tensor.name!r}, "
        f"which needs {math.prod(shape)}"
    )


def output_metadata(source: Source, mix: mixes.Mix, imatrix: Path | None) -> dict[str, Any]:
    metadata = {
        key: value for key, value in source.metadata.items() if not key.startswith("quantize.imatrix.")
    }
    metadata["general.quantization_version"] = _spec.QUANTIZATION_VERSION
    metadata["general.file_type"] = mix.file_type
    if imatrix:
        metadata["quantize.imatrix.file"] = imatrix.name
    return metadata


def output_size(steps: Sequence[Step], metadata: dict[str, Any]) -> int:
    """The bytes of the whole file, with its header and padding."""
    return file_size([Entry(step.source.name, step.type, step.source.shape, ()) for step in steps], metadata)


def write_gguf(
    path: Path,
    steps: list[Step],
    metadata: dict[str, Any],
    announce: Callable[[int], None],
    check: Callable[[Path], object] | None = None,
) -> None:
    """Write the file. `announce` gets each step's index as that begins."""

    def chunks(index: int) -> Iterator[np.ndarray]:
        announce(index)
        yield from _chunks(steps[index])

    entries = [
        Entry(step.source.name, step.type, step.source.shape, chunks(i)) for i, step in enumerate(steps)
    ]
    write(path, entries, metadata, check)


def _chunks(step: Step) -> Iterator[np.ndarray]:
    tensor = step.source
    rows, cols = _spec.as_matrix(tensor.shape)
    # Each expert has an importance of its own, so then no chunk may span two.
    importances = [None] if step.importance is None else list(step.importance)
    height = rows // len(importances)
    for matrix, importance in enumerate(importances):
        if importance is not None and not importance.any():  # an expert that the calibration never used
            importance = None
        for chunk in row_chunks(height, cols):
            first = matrix * height + chunk.start
            some = slice(first, matrix * height + chunk.stop)
            stored, fitted = tensor.read(some), step.fitted.read(some) if step.fitted else None
            with blaming(f"tensor {tensor.name!r}" + f", counting from its row {first}" * bool(first)):
                converted = _convert(step, stored, importance, fitted)
            yield converted


def _convert(
    step: Step, stored: np.ndarray, importance: np.ndarray | None, fitted: np.ndarray | None
) -> np.ndarray:
    source = step.source
    if not step.converts:
        return source.converted(stored, step.type)
    with np.errstate(over="ignore", invalid="ignore"):  # `converted` reports these
        weights = source.floats(stored)
    converted = step.encoded(weights, importance) if fitted is None else fitted
    error = step.decoded(converted) - weights
    step.squared_error += _sum_of_squares(error)
    step.squared_weights += _sum_of_squares(weights)
    return converted


def _sum_of_squares(matrix: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", matrix, matrix).sum(dtype=np.float64))
