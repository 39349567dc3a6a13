"""Compare qbench's encoders with ggml's on one thread, interleaved, and print Markdown tables.

python bench/encoders.py                                  every format, without and with importance
python bench/encoders.py --format q4_k --rows 4096        a subset, timed on a larger matrix
python bench/encoders.py --model model.safetensors        real weights too (needs safetensors)
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets NumPy read bfloat16 tensors)
import numpy as np

from qbench._measure import timing
from qbench.peers import ggml
from qbench.peers.interface import Unavailable
from qbench_kernels import host
from qbench_kernels.codegen import threads
from qbench_kernels.encode import encode
from qbench_kernels.formats import BY_NAME

SHAPE = (256, 4096)  # a million weights for each error


def model_sample(path: Path) -> np.ndarray:
    """The first weights of every projection, in equal shares."""
    from safetensors import safe_open

    size = SHAPE[0] * SHAPE[1]
    with safe_open(path, "numpy") as file:
        names = sorted(name for name in file.keys() if name.endswith("proj.weight"))  # noqa: SIM118
        if not names:
            raise SystemExit(f"{path} has no tensor named *proj.weight")
        share = -(-size // len(names) // 256) * 256
        parts = [file.get_tensor(name).reshape(-1)[:share].astype(np.float32) for name in names]
    return np.resize(np.concatenate(parts), SHAPE)


def samples(model: Path | None) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    found = {
        "Gaussian": rng.normal(0, 0.02, SHAPE),
        "Student t(3)": rng.standard_t(3, SHAPE),
        "Exponential": rng.exponential(1, SHAPE),
        "Small": rng.normal(0, 1e-4, SHAPE),
    } | ({"Model": model_sample(model)} if model else {})
    return {label: weights.astype(np.float32) for label, weights in found.items()}


def by_ggml(name: str, weights: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
    if importance is None and name in ("iq1_s", "iq2_xxs", "iq2_xs"):  # ggml insists on some
        importance = np.ones(weights.shape[1], np.float32)
    return ggml.quantize(weights, name, importance)


def error_ratio(name: str, weights: np.ndarray, importance: np.ndarray | None) -> float:
    ours, theirs = (
        np.sum(np.square(ggml.dequantize(raw, name) - weights, dtype=np.float64), axis=0)
        for raw in (encode(BY_NAME[name], weights, importance), by_ggml(name, weights, importance))
    )
    return float(np.average(ours, weights=importance) / np.average(theirs, weights=importance))


def speed_cells(name: str, weights: np.ndarray, importance: np.ndarray | None) -> list[str]:
    candidates = {
        "qbench": functools.partial(encode, BY_NAME[name], weights, importance),
        "ggml": functools.partial(by_ggml, name, weights, importance),
    }
    timings = timing.measure(candidates, calls=1, seconds=0.1)
    ours, theirs = (timings[label].median / weights.size * 1e9 for label in candidates)
    return [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}×"]


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--format", nargs="+", choices=BY_NAME, default=list(BY_NAME), metavar="NAME")
    parser.add_argument("--rows", type=int, default=SHAPE[0], help=f"of {SHAPE[1]} columns, to time")
    parser.add_argument("--model", type=Path, help="a safetensors file")
    arguments = parser.parse_args()
    if arguments.rows < 1:
        parser.error("--rows must be at least 1")

    threads.set_num_threads(1)
    rng, inputs = np.random.default_rng(1), samples(arguments.model)
    lognormal = rng.lognormal(0, 1, SHAPE[1]).astype(np.float32)
    timed = rng.standard_normal((arguments.rows, SHAPE[1]), np.float32)
    print(f"{host.cpu_model()} ({host.cpu_name()}), one thread. Errors are qbench's over ggml's.")
    for title, importance in (("Without importance", None), ("With importance", lognormal)):
        print(f"\n### {title}\n")
        header = ["Format", "qbench, ns/weight", "ggml, ns/weight", "Speed-up", *inputs]
        print_row(header)
        print_row(["---"] + ["--:"] * (len(header) - 1))
        for name in arguments.format:
            errors = [f"{error_ratio(name, weights, importance):.3f}" for weights in inputs.values()]
            print_row([name, *speed_cells(name, timed, importance), *errors])


if __name__ == "__main__":
    try:
        main()
    except Unavailable as reason:
        raise SystemExit(f"ggml: {reason}") from None
