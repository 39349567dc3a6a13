"""Time eight experts for one token beside one matmul of the same bytes, both from memory.

python bench/experts.py
"""

from __future__ import annotations

import itertools

import numpy as np

import qbench
from qbench._measure import timing
from qbench.cli import output
from qbench.formats import _resolve
from qbench_kernels.formats.sample import random_blocks

USED, POOL_BYTES = 8, 512 << 20


def ratio(name: str, rows: int, cols: int) -> float:
    fmt, random = _resolve(name, cols), np.random.default_rng(0)
    groups = POOL_BYTES // (USED * rows * fmt.row_bytes(cols))
    raw = np.tile(random_blocks(fmt, rows * cols // fmt.block_size, random).ravel(), USED)
    matrices = [qbench.QTensor.from_bytes(raw, name, (USED * rows, cols)) for _ in range(groups)]
    experts = qbench.QTensor.from_bytes(np.tile(raw, groups), name, (groups * USED, rows, cols))
    x = random.standard_normal((1, cols), np.float32)
    for matrix in matrices:  # repacks it
        qbench.qmatmul(x, matrix)
    turns, routes = (
        itertools.cycle(matrices),
        itertools.cycle(random.permutation(groups * USED).reshape(-1, 1, USED)),
    )
    calls = {
        "experts": lambda: qbench.qmatmul_experts(x, experts, next(routes)),
        "matmul": lambda: qbench.qmatmul(x, next(turns)),
    }
    found = timing.measure(calls, seconds=2, min_rounds=9)
    return found["experts"].median / found["matmul"].median


if __name__ == "__main__":
    print(output.machine_line([qbench.get_num_threads()]))
    print("\n| Format | An expert | Time over one matmul's |\n|---|---|--:|")
    for name, (rows, cols) in itertools.product(("q4_0", "q4_k"), ((768, 2048), (2048, 768), (512, 1024))):
        print(f"| {name} | {rows}x{cols} | {ratio(name, rows, cols):.2f} |", flush=True)
