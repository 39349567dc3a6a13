"""Calibrating a file's tensors: a streamed model's layers as matrices to fit, and the results as tensors."""

from __future__ import annotations

import functools
import itertools
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from qbench._calibration.calibration import Batch, Calibration, Fitted, Matrix
from qbench._quantizer.pipeline import Step
from qbench._quantizer.resuming import ResumeCache
from qbench._quantizer.source import Source
from qbench.gguf._lazy import LazyTensor, joined
from qbench.nn._gguf.streamed import StoredMatrix, StoredTable, streamed_model
from qbench.tensor import QTensor

_BATCH_TOKENS = 2048
_MOST_BATCHES = 64  # each takes two threads
_UNUSED = "rounded plainly, as the model does not run it"


class _StoredFits:
    """Only the last few are in memory: as many as a fused tensor has parts."""

    def __init__(self, cache: ResumeCache) -> None:
        self._cache, self._read = cache, functools.lru_cache(3)(self._load)
        self.shortfalls: dict[str, dict[str, list[str]]] = {}
        self._checksums: dict[str, int] = {}
        self._used: set[str] = set()
        # For each fit, the checksums of the earlier ones whose errors it makes up for.
        self._follows: dict[str, dict[str, int]] = {}

    def __contains__(self, name: str) -> bool:
        if stored := self._cache.load(name):
            self.shortfalls[name] = json.loads(str(stored["shortfalls"]))
            self._checksums[name] = zlib.crc32(stored["raw"].data)
            self._follows[name] = json.loads(str(stored.get("follows", {})))
        return bool(stored)

    def __getitem__(self, name: str) -> Fitted:
        self._used.add(name)
        return Fitted(self._read(name), self.shortfalls[name])

    def __setitem__(self, name: str, fitted: Fitted) -> None:
        packed, self.shortfalls[name] = fitted
        raw = np.frombuffer(packed.to_bytes(), np.uint8)
        about = {"format": packed.format, "shape": packed.shape, "shortfalls": json.dumps(fitted.shortfalls)}
        about["follows"] = json.dumps({earlier: self._checksums[earlier] for earlier in self._used})
        self._cache.save(name, {"raw": raw} | {key: np.array(value) for key, value in about.items()})
        self._checksums[name] = zlib.crc32(raw.data)

    def outdated(self) -> list[str]:
        """The stored fits that follow one which was damaged, and has come out differently this time."""
        return [
            name for name, earlier in self._follows.items() if not earlier.items() <= self._checksums.items()
        ]

    def _load(self, name: str) -> QTensor:
        if not (stored := self._cache.load(name)):
            raise ValueError(f"{self._cache.folder} has lost the fitted {name}; run the command again")
        return QTensor.from_bytes(stored["raw"], str(stored["format"]), stored["shape"].tolist())

    def rows(self, name: str, first: int, some: slice) -> np.ndarray:
        return self._read(name)._storage.raw(slice(first + some.start, first + some.stop))


def calibrate(
    source: Source,
    steps: Sequence[Step],
    windows: torch.Tensor,
    cache: ResumeCache,
    show: Callable[[str], object],
) -> dict[str, list[str]]:
    """Give the steps their fitted tensors. Returns what fell short, each with the names of where it did."""
    model = streamed_model(source)
    packed = {step.source.name: step for step in steps if step.packs}
    layers: dict[str, list[StoredMatrix]] = defaultdict(list)
    tables = [each for each in model.modules() if isinstance(each, StoredTable) and each.name in packed]
    for layer in model.modules():
        if isinstance(layer, StoredMatrix) and layer.name in packed:
            layers[layer.name].append(layer)
    looked_up = {table.name for table in tables}
    matrices = [
        _matrix(layer, packed[name], name in looked_up) for name, parts in layers.items() for layer in parts
    ]
    lookups = {
        table: functools.partial(table.forward, change=functools.partial(_rounded, packed[table.name]))
        for table in tables
        if table.name not in layers
    }

    def announce(done: int, matrix: Matrix) -> None:
        show(f"[{done + 1}/{len(matrices)}] calibrating {matrix.name} to {matrix.format}")

    def batch(ids: torch.Tensor) -> Batch:
        return Batch(functools.partial(model, ids, use_cache=False))

    size = max(_BATCH_TOKENS // windows.shape[1], math.ceil(len(windows) / _MOST_BATCHES))
    while True:
        fits = _StoredFits(cache)
        calibration = Calibration(model, matrices, fits, "int8", lookups, announce)
        calibration.run(list(map(batch, windows.split(size))), batch(windows[:1, :2]))
        if not (outdated := fits.outdated()):
            break
        for name in outdated:
            cache.discard(name)

    shortfalls: dict[str, list[str]] = defaultdict(list)
    for matrix in matrices:
        for shortfall, names in fits.shortfalls[matrix.name].items():
            shortfalls[shortfall] += names
    for name, step in packed.items():
        if name in layers:
            step.fitted = _assembled(step, layers[name], fits)
        elif name not in looked_up:
            shortfalls[_UNUSED].append(name)
    return shortfalls


def _label(layer: StoredMatrix) -> str:
    is_whole = layer.shape == layer.tensor.shape
    return layer.name if is_whole else f"{layer.name} (rows {layer.rows.start} to {layer.rows.stop - 1})"


def _matrix(layer: StoredMatrix, step: Step, is_table: bool) -> Matrix:
    experts = layer.shape[0] if len(layer.shape) == 3 else 0
    return Matrix(_label(layer), step.type.name, [layer], layer.weights, experts, is_table)


def _rounded(step: Step, weights: np.ndarray) -> np.ndarray:
    return step.rounded(weights, None if step.importance is None else step.importance[0])


def _assembled(step: Step, layers: list[StoredMatrix], fits: _StoredFits) -> LazyTensor:
    """In a fused stack, each expert has the rows of every part in turn."""
    pieces, whole = [], replace(step.source, type=step.type)
    parts = sorted(layers, key=lambda layer: layer.rows.start)
    for expert, layer in itertools.product(range(math.prod(whole.shape[:-2])), parts):
        read = functools.partial(fits.rows, _label(layer), expert * layer.shape[-2])
        pieces.append(replace(whole, shape=layer.shape[-2:], read=read))
    return joined(pieces, whole.shape)
