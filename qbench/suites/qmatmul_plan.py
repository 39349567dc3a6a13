"""What a run of the qmatmul suite is asked to do, and what it finds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from qbench.bench import machine
from qbench.bench.record import Entry
from qbench.bench.roofline import Share
from qbench.suites import workload
from qbench.suites.models import Shape
from qbench.timing import Timing
from qbench_kernels.formats import BY_NAME
from qbench_kernels.threads import MAX_THREADS

PEERS = ("ggml", "ik_llama.cpp", "onnxruntime", "torch int4")
DENSE = ("numpy float32", "torch float32", "torch bfloat16")
CONTRACT = {"int8": 1e-4, "float": 1e-10}  # the largest NMSE that each precision may have
# How many times over a peer holds its copies: two layouts, or the model, its bytes and its packing.
_HOLDINGS = {"ggml": 2, "ik_llama.cpp": 2, "onnxruntime": 5, "torch int4": 1}

Kind = Literal["ours", "peer", "dense"]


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

    def __post_init__(self) -> None:
        if max(self.threads) > MAX_THREADS:
            raise ValueError(f"--threads is at most {MAX_THREADS}, not {max(self.threads)}")
        if self.ik_library and not self.ik_library.is_file():
            raise ValueError(f"there is no ik_llama.cpp library at {self.ik_library}")
        for shape in self.shapes:
            for name in self.formats:
                _check_columns(shape[1], name)
                needed, free = self._memory(shape, name), machine.available_memory()
                if needed > free:
                    raise ValueError(
                        f"{shape[0]}x{shape[1]} at batch {max(self.batches)} won't fit in memory: it needs "
                        f"about {needed / 1e9:,.1f} GB with its baselines, and {free / 1e9:,.1f} GB is free"
                    )

    @property
    def case_count(self) -> int:
        return math.prod(map(len, (self.shapes, self.formats, self.threads, self.batches)))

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


def _check_columns(cols: int, format_name: str) -> None:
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

    @property
    def operations(self) -> int:
        return 2 * self.batch * math.prod(self.shape)

    def __str__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.format} {self.shape[0]}x{self.shape[1]}, batch {self.batch}, {threads}"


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

    @property
    def label(self) -> str:
        return f"{self.kernel} {self.layout}".strip()

    @property
    def seconds(self) -> float:
        return self.timing.median if self.timing else math.inf

    def to_entry(self) -> Entry:
        case, (rows, cols) = self.case, self.case.shape
        kernel = self.kernel.replace(" ", "_")
        name = f"qmatmul/{case.format}/{rows}x{cols}/batch:{case.batch}/{kernel}/threads:{case.threads}"
        parameters = {"kernel": self.kernel, "format": case.format, "shape": case.shape, "batch": case.batch}
        counters = {"weight_bytes": self.weight_bytes, "nmse": self.nmse}
        if self.timing:
            parameters |= {"layout": self.layout, "cold": self.cold, "dropped": self.timing.dropped}
        if self.share:
            parameters |= {"roofline_limit": self.share.limit, "measuring_fault": self.share.is_fault}
            counters["roofline_share"] = self.share.fraction
        work = {"bytes": self.weight_bytes, "operations": case.operations}
        return Entry(name, case.threads, self.timing, parameters, work, counters, self.message, self.failed)


def fastest(results: Sequence[Result], kind: Kind) -> Result | None:
    timed = [result for result in results if result.kind == kind and result.timing]
    return min(timed, key=lambda result: result.seconds, default=None)
