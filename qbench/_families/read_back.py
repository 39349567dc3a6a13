"""Whether a written file holds the metadata and the tensors that were meant, up to their rounding."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qbench.gguf import GGUFFile, _spec
from qbench.gguf._lazy import LazyTensor
from qbench.gguf._values import encode_value
from qbench.tensor import quantize

_SPANS, _SPAN_WEIGHTS = 8, 1 << 14  # the sample of a tensor's rows
_SLACK = 1.1  # over the error of rounding the same rows once more
_NOISE = 1e-6  # the last digits of weights with a merged adapter depend on which rows are read together
_LEAST_LIKENESS = 0.5  # of calibrated rows to their source, as a share of that of plainly rounded ones


class MismatchError(ValueError):
    """The written file is another model than its source."""

    def __init__(self, place: str) -> None:
        super().__init__(f"the file was not written, as it would differ from its source in {place}")


class Unrounded(NamedTuple):
    """A tensor as it went into the writer."""

    tensor: LazyTensor
    importance: np.ndarray | None = None  # (matrices, cols), or one row that a whole stack shares
    is_calibrated: bool = False


def check_read_back(file: GGUFFile, metadata: Mapping[str, Any], tensors: Sequence[Unrounded]) -> None:
    for key in {**metadata, **file.metadata}:
        if key not in metadata or key not in file.metadata or not _same(file.metadata[key], metadata[key]):
            raise MismatchError(f"the metadata key {key!r}")
    shapes = {each.tensor.name: each.tensor.shape for each in tensors}
    for name in {**shapes, **file.tensors.infos}:
        if name not in file.tensors or shapes.get(name) != file.tensors.infos[name].shape:
            raise MismatchError(f"the shape or presence of the tensor {name!r}")
    for each in tensors:
        _check_rows(LazyTensor.of(each.tensor.name, file.tensors[each.tensor.name]), each)


def _same(one: Any, other: Any) -> bool:
    if (
        isinstance(one, list)
        and isinstance(other, list)
        and all(type(each) is str for each in (*one, *other))
    ):
        return one == other  # a vocabulary is slow to encode
    return encode_value(one) == encode_value(other)


def _check_rows(written: LazyTensor, unrounded: Unrounded) -> None:
    source, given = unrounded.tensor, unrounded.importance
    for matrix, rows in _spans(source.shape):
        stored, meant = written.read(rows), source.read(rows)
        if written.type is source.type and source.type.name != "f32":
            is_right = stored.tobytes() == meant.tobytes()
        else:
            importance = None if given is None else given[matrix % len(given)]
            weights, found = source.floats(meant), written.floats(stored)
            plain = _rounded(weights, written.type, importance)
            if unrounded.is_calibrated:  # which moves weights on purpose
                is_right = _cosine(found, weights) >= _LEAST_LIKENESS * _cosine(plain, weights)
            else:
                is_right = _length(found - weights) <= _SLACK * _length(plain - weights) + _NOISE * _length(
                    weights
                )
        if not is_right:
            raise MismatchError(f"rows {rows.start} to {rows.stop - 1} of the tensor {source.name!r}")


def _spans(shape: tuple[int, ...]) -> list[tuple[int, slice]]:
    """From the first row to the last, each within one matrix of a stack, with that one's number."""
    if not math.prod(shape):
        return []
    (rows, cols), height = _spec.as_matrix(shape), shape[-2] if len(shape) > 1 else 1
    size = min(height, max(1, _SPAN_WEIGHTS // cols))
    starts = np.linspace(0, rows - size, min(_SPANS, -(-rows // size))).astype(int).tolist()
    places = [(start // height, min(start % height, height - size)) for start in starts]
    return [(n, slice(n * height + row, n * height + row + size)) for n, row in places]


def _rounded(weights: np.ndarray, kind: _spec.TensorType, importance: np.ndarray | None) -> np.ndarray:
    if isinstance(kind, _spec.Plain):
        return weights.astype(kind.dtype).astype(np.float32)
    is_measured = importance is not None and importance.any()
    return quantize(weights, kind.name, importance=importance if is_measured else None).dequantize()


def _length(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum())


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.multiply(one, other, dtype=np.float64).sum()) / (_length(one) * _length(other) or 1)
