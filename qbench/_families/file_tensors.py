"""A file's tensors as a model takes them: in the shape that it expects, fused ones split."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from qbench._errors import listed_tensors
from qbench._families.parts import Part, fusions
from qbench.gguf._mapped import release
from qbench.tensor import QTensor
from qbench_kernels.codegen import memory

_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_COPY_BYTES = 4 << 20


class FileTensors:
    def __init__(
        self, tensors: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], parts: list[Part]
    ) -> None:
        self._tensors, self.shapes = tensors, dict(shapes)
        self._within: dict[str, tuple[str, Any]] = {}  # the fused tensor that holds each, and its index there
        for name, members in list(fusions(parts, self.shapes)):
            self._split(name, members)
        self.unused = dict.fromkeys(self.shapes)
        # Biases and scales. One whose name is a part's own, as Gemma 4's scale for each expert, is neither.
        self.extras = self.shapes.keys() - {part.name for part in parts}

    def _split(self, name: str, members: list[Part]) -> None:
        first = members[0].shape
        indices: list[Any]
        if name.endswith(".scale"):  # all share it
            shape, indices = self.shapes.pop(name), [Ellipsis] * len(members)
            self.shapes |= {part.name: shape for part in members}
        else:
            axis, start, indices = len(first) - 1 - name.endswith(".weight"), 0, []
            for part in members:
                indices.append((slice(None),) * axis + (slice(start, start := start + part.shape[axis]),))
            self.check(name, (*first[:axis], start, *first[axis + 1 :]))
            del self.shapes[name]
            self.shapes |= {part.name: part.shape for part in members}
        self._within |= {part.name: (name, index) for part, index in zip(members, indices, strict=True)}
        if twice := [part.name for part in members if part.name in self._tensors]:
            raise ValueError(f"it has both {name!r} and {twice[0]!r}")

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.shapes:
            raise ValueError(f"it lacks the tensor {name!r}")
        # To ggml, a vector is a matrix of one row.
        if (found := self.shapes[name]) != shape and sorted((found, shape), key=len) != [
            shape[-1:],
            (1, shape[-1]),
        ]:
            raise ValueError(
                f"tensor {name!r} has the shape {found}, but the metadata calls for {tuple(shape)}"
            )

    def claim(self, name: str, shape: tuple[int, ...]) -> tuple[str, Any]:
        """Take it unread: the name of the tensor that holds it, and its index there if that is fused."""
        self.check(name, shape)
        self.unused.pop(name, None)
        return self._within.get(name, (name, None))

    def take(self, name: str, shape: tuple[int, ...]) -> QTensor | np.ndarray:
        whole, index = self.claim(name, shape)
        tensor = self._tensors[whole]
        if not isinstance(tensor, QTensor) and tensor.dtype.name not in _FLOAT_TYPES:
            raise ValueError(f"tensor {whole!r} holds {tensor.dtype}, which is no type for weights")
        return tensor if index is None else tensor[index]

    def check_all_used(self, model_type: str) -> None:
        for_activations = [name for name in self.unused if name.endswith(".input_scale")]
        if others := [name for name in self.unused if not name.endswith(".input_scale")]:
            raise ValueError(f"a {model_type} model has no use for {listed_tensors(others)}")
        if for_activations:
            message = f"not using {listed_tensors(for_activations)}: only 4-bit activations need such scales"
            warnings.warn(message, stacklevel=4)


def floats(tensor: QTensor | np.ndarray) -> np.ndarray:
    """A small tensor, in float32."""
    return (
        tensor.dequantize() if isinstance(tensor, QTensor) else copied(tensor).astype(np.float32, copy=False)
    )


def copied(array: np.ndarray, target: np.ndarray | None = None) -> np.ndarray:
    """Out of the mapped file, whose pages go back as they are read. `target` has as many bytes."""
    source = array.reshape(-1).view(np.uint8)
    target = memory.zeros(array.nbytes) if target is None else target
    for start in range(0, len(source), _COPY_BYTES):
        target[start : start + _COPY_BYTES] = part = source[start : start + _COPY_BYTES]
        release(part)
    return target.view(array.dtype).reshape(array.shape)
