"""What a token costs at each batch, over its cost at the largest, and what loud channels add to a call.

python bench/batches.py
python bench/batches.py --format q4_k --shape 2048x8192 --batch 1,9,10,11,12,128

All the batches of a format are timed in turn, on weights that come from memory.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from matmul import markdown

import qbench
from qbench._measure import timing
from qbench.cli import options, output
from qbench.suites import workload


def seconds(name: str, shape: tuple[int, int], batches: Sequence[int]) -> np.ndarray:
    """Samples, as (Gaussian or loud, batch, round)."""
    weights = workload.random_weights(name, shape)
    reference = workload.Reference(weights, batches)
    copies = [weights.tensor() for _ in range(workload.copies(shape, weights.raw.nbytes))]
    for w in copies:
        qbench.qmatmul(reference.x[:1], w)  # repacks it
    turns, y = itertools.cycle(copies), np.empty((max(batches), shape[0]), np.float32)

    def call(x: np.ndarray) -> None:
        qbench.qmatmul(x, next(turns), out=y[: len(x)])

    inputs = [x[:batch] for x in (reference.x, reference.loud_x) for batch in batches]
    calls = {str(number): functools.partial(call, x) for number, x in enumerate(inputs)}
    timings = timing.measure(calls, rounds=40, sample_seconds=0.005).values()
    return np.array([each.samples for each in timings]).reshape(2, len(batches), -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--format", default="q4_0,q8_0,q4_k,q6_k,iq4_nl")
    parser.add_argument("--shape", default="4096x4096")
    parser.add_argument("--batch", default="1,4,8,9,12,16,32,64,128")
    arguments = parser.parse_args()
    (shape,), batches = (
        options.parse_shapes(arguments.shape),
        options.parse_counts(arguments.batch, "--batch"),
    )
    print(output.machine_line([qbench.get_num_threads()]), end="\n\n")
    costs, extras = [], []
    for name in options.parse_formats(arguments.format):
        plain, loud = seconds(name, shape, batches)
        each = plain / np.array(batches)[:, None]
        costs.append(
            [name, *(f"{ratio:.2f}" for ratio in np.median(each / each[np.argmax(batches)], axis=1))]
        )
        extras.append([name, *(f"{ratio:.2f}" for ratio in np.median(loud / plain, axis=1))])
    print(markdown(["A token's cost, at batch", *map(str, batches)], costs), end="\n\n")
    print(markdown(["Loud over Gaussian, at batch", *map(str, batches)], extras))


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        raise SystemExit(f"Error: {error}") from None
