"""What a run of the qmatmul suite is asked to do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qbench._measure import machine
from qbench._memory import available_memory
from qbench.bench.lineup import Kept
from qbench.peers.interface import Layout, Weights
from qbench.suites import workload
from qbench.suites.models import Shape
from qbench.tensor import QTensor
from qbench_kernels.codegen.threads import MAX_THREADS
from qbench_kernels.formats import BY_NAME

PEERS = ("ggml", "ik_llama.cpp", "onnxruntime", "torch int4", "onednn")
DENSE = ("numpy float32", "torch float32", "torch bfloat16")
CONTRACT = {"int8": 1e-4, "float": 1e-10}  # the largest NMSE that each precision may have
# How many times over a peer holds its copies: two layouts, which oneDNN packs for two batches,
# or the model, its bytes and its packing.
_HOLDINGS = {"ggml": 2, "ik_llama.cpp": 2, "onnxruntime": 5, "torch int4": 1, "onednn": 4}

OTHERS_NMSE = 1e-3  # they promise no contract: this admits bfloat16's rounding, and no real fault
_MOST_GPU_COPIES = 256

Matrix = tuple[Shape, str]  # and its format
Kernel = Callable[[QTensor], Callable[[Any], Any]]


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Literal["ours", "user", "peer", "dense"]
    load: Callable[[Weights, np.ndarray, Kept], list[Layout]]  # it also gets x, and may raise Unavailable
    arithmetic: str | None = None  # the peak of the roofline that bounds it
    bound: float = OTHERS_NMSE


@dataclass(frozen=True)
class MatmulSpec:
    """Every combination of shape, format, thread count and batch. One that cannot run raises ValueError."""

    shapes: Sequence[Shape]
    formats: Sequence[str]
    batches: Sequence[int]
    threads: Sequence[int]
    precisions: Sequence[str] = ("int8",)
    peers: Sequence[str] = ()
    dense: Sequence[str] = DENSE
    ik_library: Path | None = None
    kernels: Mapping[str, Kernel] = field(default_factory=dict)  # a user's
    tune: bool = False
    callers: int = 1  # each has weights of its own
    device: str = "cpu"
    tensors: Mapping[Matrix, QTensor] = field(default_factory=dict)  # in place of the shapes and formats

    def __post_init__(self) -> None:
        if max(self.threads) > MAX_THREADS:
            raise ValueError(f"--threads is at most {MAX_THREADS}, not {max(self.threads)}")
        if self.ik_library and not self.ik_library.is_file():
            raise ValueError(f"there is no ik_llama.cpp library at {self.ik_library}")
        for shape, name in self.matrices:
            check_columns(shape[1], name)
            needed, free = self._memory(shape, name), available_memory()
            if needed > free:
                raise ValueError(
                    f"{shape[0]}x{shape[1]} at batch {max(self.batches)} won't fit in memory: it needs "
                    f"about {needed / 1e9:,.1f} GB with its baselines, and {free / 1e9:,.1f} GB is free"
                )

    @property
    def matrices(self) -> list[Matrix]:
        return list(self.tensors or itertools.product(self.shapes, self.formats))

    def weights(self, format_name: str, shape: Shape) -> Weights:
        if not self.tensors:
            return workload.random_weights(format_name, shape)
        raw = np.frombuffer(bytearray(self.tensors[shape, format_name].to_bytes()), np.uint8)
        return Weights(raw.reshape(shape[0], -1), format_name, shape)

    @property
    def cold_bytes(self) -> int:
        if self.device == "cpu":
            return machine.cold_bytes()
        from qbench._measure import cuda_clock

        return cuda_clock.cold_bytes(self.device)

    def copies(self, shape: Shape, nbytes: int) -> int:
        if self.device == "cpu":
            return workload.copies(shape, nbytes)
        return min(_MOST_GPU_COPIES, math.ceil(self.cold_bytes / nbytes))

    def _memory(self, shape: Shape, format_name: str) -> int:
        rows, cols = shape
        packed, floats = rows * BY_NAME[format_name].row_bytes(cols), 4 * rows * cols
        peers = [name for name in self.peers if name != "onednn" or format_name == "q8_0"]
        holdings = 1.1 + 2 * len(self.kernels) + sum(_HOLDINGS[name] for name in peers)
        total = 3 * packed + holdings * packed * workload.copies(shape, packed)
        if self.dense and self.device == "cpu":
            total += floats + sum(size * workload.copies(shape, size) for size in (floats, floats // 2))
        if "torch int4" in self.peers:
            total += 1.5 * floats  # it packs from int32 codes
        if "onednn" in peers:
            total += 1.25 * floats  # it quantizes the decoded weights again
        # Each candidate has a plain and a loud input and their outputs, and the reference has float64 ones.
        candidates = len(self.precisions) + 2 * len(self.peers) + len(self.dense) + len(self.kernels) + 3
        total += 2 * candidates * 4 * (rows + cols) * workload.checked_batch(rows, max(self.batches))
        return int(total * self.callers + machine.cold_bytes())


def check_columns(cols: int, format_name: str) -> None:
    block = BY_NAME[format_name].block_size
    if cols % block:
        fitting = [name for name, entry in BY_NAME.items() if cols % entry.block_size == 0]
        advice = (
            f"{', '.join(fitting)} would fit" if fitting else f"no format fits; try {cols + -cols % block}"
        )
        raise ValueError(f"{format_name} needs a multiple of {block} columns, not {cols}: {advice}")
