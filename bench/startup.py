"""What a new process pays before its first result, and what a weight occupies after it.

python bench/startup.py
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

from qbench.suites.workload import COMMON_FORMATS

REPEATS = 5

WEIGHT = """
import gc, time, numpy as np, psutil, qbench
def weight(rows, cols):
    fmt = qbench.FORMATS["{name}"]
    raw = np.ones(rows * cols // fmt.block_size * fmt.block_bytes, np.uint8)
    return qbench.QTensor.from_bytes(raw, fmt.name, (rows, cols))
x = np.ones((1, 11008), np.float32)
"""
FIRST_CALL = (
    WEIGHT
    + """
w, start = weight(4096, 11008), time.perf_counter()
qbench.qmatmul(x, w)
print(time.perf_counter() - start)
"""
)
# Eight weights, so that what the allocator keeps from the first is not counted.
MEMORY = (
    FIRST_CALL
    + """
def resident():
    gc.collect()
    return psutil.Process().memory_info().rss
before, kept = resident(), []
for _ in range(8):
    kept.append(weight(4096, 11008))
    qbench.qmatmul(x, kept[-1])
print((resident() - before) / (8 * w.nbytes))
"""
)


def run(cache: str, *arguments: str) -> tuple[float, list[str]]:
    """A new process's seconds and its words of output."""
    environment = os.environ | {"QBENCH_CACHE_DIR": cache, "QBENCH_RESULTS_DIR": cache}
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return time.perf_counter() - start, done.stdout.decode().split()


def main() -> None:
    print("| Format | First call, empty cache (s) | Memory ÷ GGUF bytes |\n|---|---:|---:|")
    for name in COMMON_FORMATS:
        with tempfile.TemporaryDirectory() as cache:
            first, memory = map(float, run(cache, "-c", MEMORY.format(name=name))[1])
        print(f"| {name} | {first:.1f} | {memory:.2f} |", flush=True)

    with tempfile.TemporaryDirectory() as cache:
        print(f"\nThe default command, empty cache: {run(cache, '-m', 'qbench', 'qmatmul')[0]:.1f} s")
        programs = {
            "import numpy": "import numpy",
            "import qbench and multiply": FIRST_CALL.format(name="q4_0"),
        }
        rounds = [[run(cache, "-c", code)[0] for code in programs.values()] for _ in range(REPEATS)]
    for label, seconds in zip(programs, zip(*rounds, strict=True), strict=True):
        print(f"{label}, warm cache: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
