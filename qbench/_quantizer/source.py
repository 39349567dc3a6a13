"""A model to quantize, whatever it is stored in: GGUF's metadata, and tensors that are read by rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qbench.gguf._lazy import LazyTensor
from qbench.gguf._reader import open_gguf


@dataclass(frozen=True)
class Source:
    metadata: dict[str, Any]
    tensors: list[LazyTensor]
    files: list[Path]
    folders: tuple[Path, Path, Path] | None = None  # of a checkpoint: its own, its base's and its tokenizer's


class WatchedFiles:
    """A model's files as they were at first sight. A trainer may save again while they are being read."""

    def __init__(self) -> None:
        self._stamps: dict[Path, tuple[int, ...] | None] = {}

    @property
    def paths(self) -> list[Path]:
        return list(self._stamps)

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._stamps.setdefault(path.absolute(), _stamp(path))

    def check(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise ValueError(f"{path} changed while it was being read; run this again once it is saved")

    def guarded(self, tensor: LazyTensor) -> LazyTensor:
        """It gives no row once any of the files has changed."""

        def read(rows: slice) -> np.ndarray:
            self.check()  # a mapped file that has shrunk would kill the process
            try:
                return tensor.read(rows)
            finally:
                self.check()

        return dataclasses.replace(tensor, read=read)


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def from_gguf(path: Path) -> Source:
    (watched := WatchedFiles()).add([path])
    file = open_gguf(path)
    splits = list({info.file.path for info in file.tensors.infos.values()})
    watched.add(splits)
    tensors = [watched.guarded(LazyTensor.of(name, tensor)) for name, tensor in file.tensors.items()]
    return Source(file.metadata, tensors, splits)
