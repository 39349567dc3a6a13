"""A model to quantize, whatever it is stored in: GGUF's metadata, and tensors that are read by rows."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qbench.gguf._lazy import LazyTensor
from qbench.gguf._reader import open_gguf


@dataclass(frozen=True)
class Source:
    metadata: dict[str, Any]
    tensors: list[LazyTensor]
    files: list[Path]


def from_gguf(path: Path) -> Source:
    file = open_gguf(path)
    tensors = [LazyTensor.of(name, tensor) for name, tensor in file.tensors.items()]
    return Source(file.metadata, tensors, list({info.file.path for info in file.tensors.infos.values()}))
