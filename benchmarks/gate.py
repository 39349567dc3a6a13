"""Small cases for trying `qbench compare --fail-above`. STEPS=6 in the environment adds 20% more work.

qbench run benchmarks/gate.py --threads 1 --seconds 0.25
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable

import numpy as np

import qbench
from qbench import bench

STEPS = int(os.environ.get("STEPS", 5))


@bench.benchmark(bench.product(job=["sort", "tanh", "json", "qmatmul"], rows=[16, 64, 256]))
def work(job: str, rows: int) -> Callable[[], object]:
    x = bench.random((rows, 256), np.float32)
    w, numbers = qbench.quantize(x, "q4_0"), x[:, :16].tolist()
    call = {
        "sort": lambda: np.sort(x),
        "tanh": lambda: np.tanh(x),
        "json": lambda: json.dumps(numbers),
        "qmatmul": lambda: qbench.qmatmul(x, w),
    }[job]
    return lambda: [call() for _ in range(STEPS)]
