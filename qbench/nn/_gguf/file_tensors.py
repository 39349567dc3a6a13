"""A file's tensors as a model takes them: each once, in the shape that it expects, fused ones split."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from qbench._errors import listed_tensors
from qbench._families.parts import Part, fusions
from qbench.gguf._mapped import release
from qbench.tensor import QTensor

_FLOAT_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_COPY_BYTES = 4 << 20


class FileTensors:
    def __init__(
        self, tensors: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], parts: list[Part]
    ) -> None:
        self._tensors, self.unused = tensors, dict(shapes)
        self._within: dict[str, tuple[str, Any]] = {}  # the fused tensor that holds each, and its index there
        for name, members in list(fusions(parts, self.unused)):
            self._split(name, members)

    def _split(self, name: str, members: list[Part]) -> None:
        first = members[0].shape
        indices: list[Any]
        if name.endswith(".scale"):  # all share it
            shape, indices = self.unused.pop(name), [Ellipsis] * len(members)
            self.unused |= {part.name: shape for part in members}
        else:
            axis, start, indices = len(first) - 1 - name.endswith(".weight"), 0, []
            for part in members:
                indices.append((slice(None),) * axis + (slice(start, start := start + part.shape[axis]),))
            self.check(name, (*first[:axis], start, *first[axis + 1 :]))
            del self.unused[name]
            self.unused |= {part.name: part.shape for part in members}
        self._within |= {part.name: (name, index) for part, index in zip(members, indices, strict=True)}
        if twice := [part.name for part in members if part.name in self._tensors]:
            raise ValueError(f"it has both {name!r} and {twice[0]!r}")

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.unused:
            raise ValueError(f"it lacks the tensor {name!r}")
        # To ggml, a vector is a matrix of one row.
        if (found := self.unused[name]) != shape and sorted((found, shape), key=len) != [
            shape[-1:],
            (1, shape[-1]),
        ]:
            raise ValueError(
                f"tensor {name!r} has the shape {found}, but the metadata calls for {tuple(shape)}"
            )

    def claim(self, name: str, shape: tuple[int, ...]) -> tuple[str, Any]:
        """Take it unread: the name of the tensor that holds it, and its index there if that is fused."""
        self.check(name, shape)
        del self.unused[name]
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
    return tensor.dequantize() if isinstance(tensor, QTensor) else copied(tensor).float().numpy()


def copied(array: np.ndarray) -> torch.Tensor:
    """Out of the mapped file, whose pages go back as they are read."""
    copy = torch.empty(array.shape, dtype=_FLOAT_TYPES[array.dtype.name], device="cpu")
    source, target = array.reshape(-1).view(np.uint8), copy.view(-1).view(torch.uint8).numpy()
    for start in range(0, len(source), _COPY_BYTES):
        target[start : start + _COPY_BYTES] = part = source[start : start + _COPY_BYTES]
        release(part)
    return copy
