"""How the runner times its cases."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from qbench._measure import timing

_MAX_CALLERS = 256


@dataclass(frozen=True)
class Settings:
    iterations: int | None = None  # timed calls of each implementation; None fills `seconds`
    seconds: float = 1.0
    warmup: int = 1
    repetitions: int = 1  # passes over all cases, whose samples are pooled
    threads: int | None = None
    cold: bool = False
    callers: int = 1
    memory: bool = False
    cuda_graph: bool = False
    only: Sequence[str] = ()  # the implementations to time
    roofline: bool = False
    clock: timing.Clock = time.perf_counter

    def __post_init__(self) -> None:
        least = {"iterations": 1, "warmup": 0, "repetitions": 1, "threads": 1, "callers": 1}
        for name, limit in least.items():
            if (value := getattr(self, name)) is not None and value < limit:
                raise ValueError(f"{name} must be at least {limit}, not {value}")
        if not 0 < self.seconds < float("inf"):
            raise ValueError(f"seconds must be a positive number, not {self.seconds}")
        if self.callers > _MAX_CALLERS:
            raise ValueError(f"callers must be at most {_MAX_CALLERS}, not {self.callers}")
        if self.cold and self.callers > 1:
            raise ValueError("cold caches and several callers exclude each other: they would share a cache")
        if self.cuda_graph and (self.cold or self.callers > 1):
            raise ValueError("a CUDA graph is replayed by one caller, with hot caches")
