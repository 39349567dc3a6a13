"""What the few loud activations of a trained model add to a matmul's time, with weights from memory.

qbench run benchmarks/loud_channels.py --seconds 0.4
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

import qbench
from qbench import bench
from qbench.suites import workload


@bench.benchmark(
    bench.product(shape=(4096, 4096), format=["q4_0", "q8_0", "q4_k", "q6_k"], batch=[1, 8, 128])
)
def loud_channels(shape: tuple[int, int], format: str, batch: int) -> dict[str, bench.Case]:
    weights = workload.random_weights(format, shape)
    inputs = workload.Reference(weights, [batch])
    copies = [weights.tensor() for _ in range(workload.copies(shape, weights.raw.nbytes))]
    for w in copies:
        qbench.qmatmul(inputs.x[:1], w)  # the first call repacks
    turns, y = itertools.cycle(copies), np.empty((batch, shape[0]), np.float32)

    def multiply(x: np.ndarray) -> np.ndarray:
        return qbench.qmatmul(x, next(turns), out=y)

    # Their products differ. `qbench qmatmul` gives the error of each.
    return {
        name: bench.Case(functools.partial(multiply, x[:batch]), tolerance=math.inf)
        for name, x in {"Gaussian": inputs.x, "loud": inputs.loud_x}.items()
    }
