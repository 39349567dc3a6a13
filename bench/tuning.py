"""How long a key takes to tune, and how far the untuned default is behind the winner.

python bench/tuning.py                                         four formats at batches 1, 8 and 128
python bench/tuning.py --format q4_k --shape 1024x4096 --batch 1,32

Each key tunes in a new process with empty caches, so its time includes all compiling. The default and
the winner are then timed afresh on the whole shape, as the race's own figures flatter its winner.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import qbench
from qbench._backends.cpu.tuning import client
from qbench._measure import timing
from qbench.cli import options, output
from qbench.formats import _resolve
from qbench.suites import workload
from qbench.tune import Winner
from qbench_kernels.codegen import memory
from qbench_kernels.cpu.panels import layout_for
from qbench_kernels.cpu.plan import Config, Plan, Problem
from qbench_kernels.cpu.product import Product
from qbench_kernels.cpu.trust import trusted_isa
from qbench_kernels.formats.sample import random_blocks

MOST_SECONDS = 20
MOST_RATIO = 1.05


class Outcome(NamedTuple):
    winner: Winner
    tuning_seconds: float
    default_seconds: float
    tuned_seconds: float


def tune_and_compare(name: str, shape: tuple[int, int], batch: int, precision: str) -> Outcome:
    layout = layout_for(_resolve(name, shape[1]).scheme, trusted_isa().lanes)
    problem = Problem(trusted_isa(), layout, precision, *shape, batch, qbench.get_num_threads())
    default = client.default(problem)  # which probes the machine
    start = time.perf_counter()
    winner = client.tune(problem)
    elapsed = time.perf_counter() - start
    tuned = client.config_of(problem, winner)
    seconds = medians(name, problem, {repr(config): config for config in (default, tuned)})
    return Outcome(winner, elapsed, seconds[0], seconds[-1])  # one figure, if the default won


def medians(name: str, problem: Problem, contenders: dict[str, Config]) -> list[float]:
    shape = (problem.rows, problem.cols)
    # Random blocks spare the new process from compiling an encoder.
    fmt, random = _resolve(name, problem.cols), np.random.default_rng(0)
    pool = random_blocks(fmt, 4096, random)
    raw = pool[random.integers(len(pool), size=problem.rows * problem.cols // fmt.block_size)]
    copies = range(workload.copies(shape, raw.nbytes))
    turns = itertools.cycle(
        [qbench.QTensor.from_bytes(raw.ravel(), name, shape)._storage.panels() for _ in copies]
    )
    x = random.standard_normal((problem.tokens, problem.cols), np.float32)
    y = np.empty((problem.tokens, problem.rows), np.float32)

    def call(product: Product) -> None:
        product.run(next(turns).address, memory.address(x), x.strides[0], memory.address(y), 0)

    calls = {
        label: functools.partial(call, Product(Plan(problem, each))) for label, each in contenders.items()
    }
    return [found.median for found in timing.measure(calls, seconds=0.6, min_rounds=9).values()]


def in_new_process(*case: object) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["QBENCH_CACHE_DIR"] = folder
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(tune_and_compare, *case).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--format", default="q4_0,q8_0,q4_k,q6_k")
    parser.add_argument("--shape", default="4096x11008")
    parser.add_argument("--batch", default="1,8,128")
    parser.add_argument("--precision", default="int8", choices=("int8", "float"))
    arguments = parser.parse_args()
    cases = itertools.product(
        options.parse_formats(arguments.format),
        options.parse_shapes(arguments.shape),
        options.parse_counts(arguments.batch, "--batch"),
    )

    print(output.machine_line([qbench.get_num_threads()]), end="\n\n")
    print("| Format | Shape | Batch | Timed | Tuning, s | Default, ms | Tuned, ms | Ratio | Winner |")
    print("| --- | --- | --: | --: | --: | --: | --: | --: | --- |")
    ratios, longest = [], 0.0
    for name, shape, batch in cases:
        winner, elapsed, default, tuned = in_new_process(name, shape, batch, arguments.precision)
        ratios.append(default / tuned)
        longest = max(longest, elapsed)
        figures = map(output.figure, (elapsed, 1e3 * default, 1e3 * tuned, ratios[-1]))
        cells = (name, f"{shape[0]}x{shape[1]}", batch, len(winner.seconds), *figures, winner.name)
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"\nDefault over tuned, geometric mean: {mean:.3f} (target: at most {MOST_RATIO})")
    print(f"Longest key: {longest:.1f} s (target: under {MOST_SECONDS} s)")


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        raise SystemExit(f"Error: {error}") from None
