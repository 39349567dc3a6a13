"""What the proof adds to a conversion.

qbench run benchmarks/proof.py --iters 1 --warmup 0
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import qbench
from qbench import bench


@bench.benchmark(bench.product(model="HuggingFaceTB/SmolLM2-135M-Instruct", format="q8_0"))
def convert(model: str, format: str) -> dict[str, Callable[[], int]]:
    def file_size(proof: bool) -> int:
        with tempfile.TemporaryDirectory() as folder:
            return qbench.quantize_model(model, Path(folder, "out.gguf"), format=format, proof=proof).nbytes

    return {"no proof": functools.partial(file_size, False), "proof": functools.partial(file_size, True)}
