"""A file's weights as transformers' model has them: under its names, in its order of rows and columns."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from qbench import _families
from qbench._families import configs, rope
from qbench._families.file_tensors import FileTensors, copied, floats
from qbench._families.parts import OUTPUT, Part
from qbench.gguf import GGUFFile, _lazy
from qbench.tensor import QTensor


class FileWeights:
    """`spare` has the tensors that the model does without."""

    identity: str  # all of a file that its graph depends on: the config, and its tensors' types and shapes

    def __init__(
        self, metadata: Mapping[str, Any], tensors: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self.metadata, self.family = metadata, _families.of_file(metadata)
        self.config = configs.from_file(self.family, metadata, tensors)
        self.parts = self.family.parts(self.config)
        self.tensors = FileTensors(tensors, shapes, self.parts)
        self.spare: dict[str, Any] = {}
        self._matrices: dict[str, QTensor | np.ndarray] = {}
        for name in list(self.tensors.unused):
            if name in rope.TABLES or name.startswith(self.family.spare(self.config)):
                self.spare[name] = tensors[name]
                del self.tensors.unused[name]

    @classmethod
    def of(cls, file: GGUFFile) -> FileWeights:
        infos = file.tensors.infos
        self = cls(file.metadata, file.tensors, {name: info.shape for name, info in infos.items()})
        self.identity = repr(
            (self.config, sorted((name, info.type_id, info.shape) for name, info in infos.items()))
        )
        return self

    def is_tied(self, part: Part) -> bool:
        return part.stem == OUTPUT and self.config["tie_word_embeddings"]

    def banned_tokens(self) -> np.ndarray:
        banned = np.ravel(self.metadata.get("tokenizer.ggml.suppress_tokens", []))
        return np.flatnonzero(np.isin(range(self.config["vocab_size"]), banned)) if len(banned) else banned

    def floats(self, part: Part) -> np.ndarray:
        """A small tensor, in float32."""
        stored = self.tensors.take(part.name, part.shape)
        return part.from_file(floats(stored).reshape(part.shape), self.config)

    def matrix(self, part: Part) -> QTensor | np.ndarray:
        """In the file's own type, and perhaps still in the file. Packed weights are made once."""
        if part.skipped_rows:
            return self.floats(part)
        if (matrix := self._matrices.get(part.name)) is None:
            matrix = self.tensors.take(part.name, part.shape)
            matrix = matrix[None] if len(matrix.shape) == 1 else matrix
            if part.column_groups and not stays_regrouped(matrix, part):
                matrix = _regrouped(matrix, part.column_groups[::-1])
            if (order := part.rows_in_file(self.config)) is not None:
                matrix = (matrix if isinstance(matrix, QTensor) else copied(matrix))[order]
            if isinstance(matrix, QTensor):
                self._matrices[part.name] = matrix
        return matrix

    def scales(self, part: Part) -> np.ndarray | None:
        """The factor that a file may have beside a matrix, or beside each expert."""
        if (name := f"{part.stem}.scale") not in self.tensors.extras:
            return None
        return floats(self.tensors.take(name, part.shape[:-2] or (1,))).reshape(-1)

    def named(self, name: str, dtype: str) -> Any:
        """What a step's graph calls so: packed weights' storage, or floats that no longer need the file."""
        module, _, attribute = name.rpartition(".")
        if name not in self._by_name and attribute in ("scale", "scale_bits"):
            return self.scales(self._by_name[f"{module}.weight"])
        part = self.parts[0] if self.is_tied(part := self._by_name[name]) and attribute == "weight" else part
        if dtype == "float32" and not part.column_groups:
            return np.ascontiguousarray(self.floats(part))
        return matrix._storage if isinstance(matrix := self.matrix(part), QTensor) else copied(matrix)

    @functools.cached_property
    def _by_name(self) -> dict[str, Part]:
        biases = {
            f"{part.module}{'_' if len(part.shape) == 3 else '.'}bias": part.bias for part in self.parts
        }
        return biases | {part.target: part for part in self.parts}


def stays_regrouped(weight: Any, part: Part) -> bool:
    """Where blocks span groups of columns, the layer reorders its input instead."""
    if not (part.column_groups and isinstance(weight, QTensor)):
        return False
    return not _lazy.can_regroup(weight._storage.format, part.shape[-1], part.column_groups)


def _regrouped(matrix: QTensor | np.ndarray, groups: tuple[int, int]) -> QTensor | np.ndarray:
    stored = _lazy.regrouped(_lazy.LazyTensor.of("", matrix).read(slice(0, len(matrix))), groups)
    return (
        QTensor._adopt(stored, matrix._storage.format, matrix.shape)
        if isinstance(matrix, QTensor)
        else stored
    )
