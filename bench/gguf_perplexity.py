"""Compare qbench's files with llama-quantize's at the same mix. llama-cpp-python evaluates both.

python bench/gguf_perplexity.py FLOAT.gguf --llama-bin FOLDER [--mixes q4_k_m,q2_k] [--imatrix FILE]
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
import scipy.special

CONTEXT = 256
SKIPPED = 32  # tokens at the start of a window, which have too little context to be worth scoring
PROMPT = "The capital of France is"


def load(path: Path, threads: int) -> llama_cpp.Llama:
    return llama_cpp.Llama(
        str(path), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, logits_all=True, verbose=False
    )


def log_probabilities(model: llama_cpp.Llama, windows: np.ndarray) -> Iterator[np.ndarray]:
    for window in windows:
        model.reset()
        model.eval(window.tolist())
        yield scipy.special.log_softmax(model.scores[SKIPPED : CONTEXT - 1], axis=1)


def losses(predicted: np.ndarray, window: np.ndarray) -> np.ndarray:
    return -predicted[np.arange(len(predicted)), window[SKIPPED + 1 :]].astype(np.float64)


def score(model: llama_cpp.Llama, windows: np.ndarray, base: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """Each window's mean loss, and the mean KL divergence from the float model."""
    means, divergences = [], []
    for predicted, window, exact in zip(log_probabilities(model, windows), windows, base, strict=True):
        means.append(losses(predicted, window).mean())
        divergences.append(np.einsum("ij,ij->i", np.exp(exact), exact - predicted).mean())
    return np.array(means), float(np.mean(divergences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama-quantize")
    parser.add_argument("--mixes", default="q4_k_m")
    parser.add_argument("--imatrix", type=Path)
    parser.add_argument("--text", type=Path, help="default: the Python language reference, from pydoc")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    source, threads = arguments.source, arguments.threads
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())

    model = load(source, threads)
    tokens = np.array(model.tokenize(" ".join(text.split()).encode()))
    starts = np.linspace(0, len(tokens) - CONTEXT, arguments.windows).astype(int)
    windows = tokens[starts[:, None] + np.arange(CONTEXT)]
    base = list(log_probabilities(model, windows))
    print(f"{source.name}: perplexity {np.exp(np.mean(list(map(losses, base, windows)))):.3f}")
    print("| mix | qbench | llama.cpp | difference | KL, qbench | KL, llama.cpp | qbench's file continues |")

    options = ["--imatrix", arguments.imatrix] if arguments.imatrix else []
    with tempfile.TemporaryDirectory() as folder:
        for mix in arguments.mixes.split(","):
            ours, theirs = Path(folder, "ours.gguf"), Path(folder, "theirs.gguf")
            for command in (
                [arguments.llama_bin / "llama-quantize", *options, source, theirs, mix, str(threads)],
                [sys.executable, "-m", "qbench", "quantize", source, ours, "--format", mix, *options],
            ):
                subprocess.run(command, check=True, capture_output=True)
            their_losses, their_kl = score(load(theirs, threads), windows, base)
            model = load(ours, threads)
            our_losses, our_kl = score(model, windows, base)
            gaps = our_losses - their_losses
            said = model(PROMPT, max_tokens=10, temperature=0)["choices"][0]["text"]
            print(
                f"| {mix} | {np.exp(our_losses.mean()):.3f} | {np.exp(their_losses.mean()):.3f} "
                f"| {np.expm1(gaps.mean()):+.2%} ± {gaps.std(ddof=1) / np.sqrt(len(gaps)):.2%} "
                f"| {our_kl:.4f} | {their_kl:.4f} | {said!r} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
