"""What a run of the qmatmul suite is asked to do, and what it finds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

import qbench
from qbench._measure import machine
from qbench._measure.timing import Timing
from qbench.bench import stability
from qbench.bench.record import Entry
from qbench.bench.roofline import Roofline, Share
from qbench.peers.interface import Weights
from qbench.suites import workload
from qbench.suites.models import Shape
from qbench.tensor import QTensor
from qbench_kernels.codegen.threads import MAX_THREADS
from qbench_kernels.formats import BY_NAME

PEERS = ("ggml", "ik_llama.cpp", "onnxruntime", "torch int4")
DENSE = ("numpy float32", "torch float32", "torch bfloat16")
CONTRACT = {"int8": 1e-4, "float": 1e-10}  # the largest NMSE that each precision may have
# How many times over a peer holds its copies: two layouts, or the model, its bytes and its packing.
_HOLDINGS = {"ggml": 2, "ik_llama.cpp": 2, "onnxruntime": 5, "torch int4": 1}

Kind = Literal["ours", "peer", "dense"]
Matrix = tuple[Shape, str]  # and its format


@dataclass(frozen=True)
class Plan:
    """Every combination of shape, format, thread count and batch. One that cannot run raises ValueError."""

    shapes: Sequence[Shape]
    formats: Sequence[str]
    batches: Sequence[int]
    threads: Sequence[int]
    precisions: Sequence[str] = ("int8",)
    peers: Sequence[str] = ()
    dense: Sequence[str] = DENSE
    ik_library: Path | None = None
    iterations: int | None = None  # timed calls of each candidate; None fills `seconds`
    seconds: float = 0.4
    tune: bool = False
    roofline: bool = True
    reuse_output: bool = True  # as every peer but torch int4 does
    device: str = "cpu"
    tensors: Mapping[Matrix, QTensor] = field(default_factory=dict)  # in place of the shapes and formats

    def __post_init__(self) -> None:
        if max(self.threads) > MAX_THREADS:
            raise ValueError(f"--threads is at most {MAX_THREADS}, not {max(self.threads)}")
        if self.ik_library and not self.ik_library.is_file():
            raise ValueError(f"there is no ik_llama.cpp library at {self.ik_library}")
        for shape, name in self.matrices:
            check_columns(shape[1], name)
            needed, free = self._memory(shape, name), machine.available_memory()
            if needed > free:
                raise ValueError(
                    f"{shape[0]}x{shape[1]} at batch {max(self.batches)} won't fit in memory: it needs "
                    f"about {needed / 1e9:,.1f} GB with its baselines, and {free / 1e9:,.1f} GB is free"
                )

    @property
    def case_count(self) -> int:
        return math.prod(map(len, (self.matrices, self.threads, self.batches)))

    @property
    def matrices(self) -> list[Matrix]:
        return list(self.tensors or itertools.product(self.shapes, self.formats))

    def weights(self, format_name: str, shape: Shape) -> Weights:
        if not self.tensors:
            return workload.random_weights(format_name, shape)
        raw = np.frombuffer(bytearray(self.tensors[shape, format_name].to_bytes()), np.uint8)
        return Weights(raw.reshape(shape[0], -1), format_name, shape)

    def _memory(self, shape: Shape, format_name: str) -> int:
        rows, cols = shape
        packed, floats = rows * BY_NAME[format_name].row_bytes(cols), 4 * rows * cols
        holdings = 1.1 + sum(_HOLDINGS[name] for name in self.peers)
        total = 3 * packed + holdings * packed * workload.copies(shape, packed)
        if self.dense:
            total += sum(size * workload.copies(shape, size) for size in (floats, floats // 2))
        if "torch int4" in self.peers:
            total += 1.5 * floats  # it packs from int32 codes
        # Each candidate has an input and an output of its own, and the reference has float64 ones.
        candidates = len(self.precisions) + 2 * len(self.peers) + len(self.dense) + 3
        total += candidates * 4 * (rows + cols) * workload.checked_batch(rows, max(self.batches))
        return int(total + self.roofline * machine.cold_bytes())


def check_columns(cols: int, format_name: str) -> None:
    block = BY_NAME[format_name].block_size
    if cols % block:
        fitting = [name for name, entry in BY_NAME.items() if entry.encoder and cols % entry.block_size == 0]
        advice = (
            f"{', '.join(fitting)} would fit" if fitting else f"no format fits; try {cols + -cols % block}"
        )
        raise ValueError(f"{format_name} needs a multiple of {block} columns, not {cols}: {advice}")


@dataclass(frozen=True)
class Case:
    format: str
    shape: Shape
    batch: int
    threads: int
    device: str = "cpu"

    @property
    def operations(self) -> int:
        return 2 * self.batch * math.prod(self.shape)

    def __str__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        where = threads if self.device == "cpu" else self.device
        return f"{self.format} {self.shape[0]}x{self.shape[1]}, batch {self.batch}, {where}"


@dataclass
class Result:
    """One kernel on one case. Without a timing, `message` says why there is none."""

    case: Case
    kernel: str
    kind: Kind
    layout: str = ""
    timing: Timing | None = None
    weight_bytes: int = 0
    cold: bool = False
    nmse: float = math.nan
    share: Share | None = None
    message: str = ""
    failed: bool = False  # its output was wrong
    limits: Roofline | None = None
    yardstick: list[float] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.kernel} {self.layout}".strip()

    @property
    def seconds(self) -> float:
        return self.timing.median if self.timing else math.inf

    def to_entry(self) -> Entry:
        case, (rows, cols) = self.case, self.case.shape
        kernel = self.kernel.replace(" ", "_")
        where = f"threads:{case.threads}" if case.device == "cpu" else case.device
        problem = f"qmatmul/{case.format}/{rows}x{cols}/batch:{case.batch}"
        parameters: dict[str, Any] = {
            "benchmark": "qmatmul",
            "case": f"{problem}/{where}",
            "kernel": self.kernel,
        }
        parameters |= {"kind": self.kind, "format": case.format, "shape": case.shape, "batch": case.batch}
        parameters |= {"device": case.device}
        counters = {"weight_bytes": self.weight_bytes, "nmse": self.nmse}
        if self.kind == "ours":
            counters["bits_per_weight"] = qbench.FORMATS[case.format].bits_per_weight
            counters["weight_nmse"] = workload.encoding_error(case.format)
        if self.limits:
            counters |= {f"roofline_{name}": rate for name, rate in asdict(self.limits).items()}
        if self.timing:
            parameters |= {"layout": self.layout, "cold": self.cold, "dropped": self.timing.dropped}
        if self.share:
            parameters |= {"roofline_limit": self.share.limit, "measuring_fault": self.share.is_fault}
            counters["roofline_share"] = self.share.fraction
        work = {"bytes": self.weight_bytes, "operations": case.operations}
        entry = Entry(f"{problem}/{kernel}/{where}", case.threads, self.timing, parameters, work, counters)
        entry.message, entry.failed, entry.yardstick = self.message, self.failed, self.yardstick
        return stability.annotated(entry)


def fastest(results: Sequence[Result], kind: Kind) -> Result | None:
    timed = [result for result in results if result.kind == kind and result.timing]
    return min(timed, key=lambda result: result.seconds, default=None)
