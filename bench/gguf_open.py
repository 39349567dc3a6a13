"""Time open_gguf against gguf.GGUFReader, on a file with Qwen's numbers of tokens, merges and tensors.

python bench/gguf_open.py [FILE]
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

import qbench

TOKENS, TENSORS, ROUNDS = 150_000, 339, 3


def write_sample(path: Path) -> Path:
    random = np.random.default_rng(0)
    letters = np.array([*"etaoinshrdlucmfĠéä"])
    tokens = [
        "".join(word[: 2 + index % 10]) for index, word in enumerate(random.choice(letters, (TOKENS, 11)))
    ]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.ones(TOKENS, np.int32),
        "tokenizer.ggml.merges": [f"{token[0]} {token[1:]}" for token in tokens],
    }
    weights = qbench.QTensor.from_bytes(bytes(144 * 64), "q4_k", (64, 256))
    qbench.save_gguf(path, {f"blk.{index}.weight": weights for index in range(TENSORS)}, metadata)
    return path


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    opened = call()  # held, so that freeing it is not timed
    elapsed = time.perf_counter() - start
    del opened
    return elapsed


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(sys.argv[1]) if sys.argv[1:] else write_sample(Path(folder, "sample.gguf"))

        def open_with_tensors() -> object:
            file = qbench.open_gguf(path)
            return file, dict(file.tensors)

        tokens = len(qbench.open_gguf(path).metadata.get("tokenizer.ggml.tokens", ()))
        rounds = [(seconds(open_with_tensors), seconds(lambda: gguf.GGUFReader(path))) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"{tokens:,} tokens, median of {ROUNDS} interleaved rounds")
    print(f"open_gguf {ours:.3f} s, GGUFReader {theirs:.2f} s: 1/{theirs / ours:.0f} of the time")


if __name__ == "__main__":
    main()
