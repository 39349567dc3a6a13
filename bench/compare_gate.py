"""Does `qbench compare --fail-above 5%` pass a benchmark against itself, and catch 20% more work?

Every run is a process of its own, as before and after a real change, and so is every comparison.

python bench/compare_gate.py                   20 comparisons of each kind
python bench/compare_gate.py --seconds 0.3     with shorter runs
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from qbench import bench

STEPS, SLOWER_STEPS = 10, 12


@bench.benchmark
def sort() -> Callable[[], None]:
    values, steps = bench.random(20_000, np.float32), int(os.environ.get("GATE_STEPS", STEPS))

    def run() -> None:
        for _ in range(steps):
            np.sort(values)

    return run


def qbench(*arguments: object, steps: int = STEPS) -> int:
    command = [sys.executable, "-m", "qbench", *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | {"GATE_STEPS": str(steps)}, capture_output=True, text=True
    )
    if done.returncode and not (arguments[0] == "compare" and "Regression:" in done.stderr):
        sys.exit(done.stderr)
    return done.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each run; qbench's default is 1")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the records there")
    arguments = parser.parse_args()
    trials = arguments.trials
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)

        def run(name: str, steps: int) -> Path:
            path = folder / f"{name}.json"
            qbench("run", __file__, "--no-save", "--seconds", arguments.seconds, "--json", path, steps=steps)
            return path

        # Each unchanged run is also the baseline of the next trial.
        same, slower = [run("same-0", STEPS)], []
        for trial in range(1, trials + 1):
            slower.append(run(f"slower-{trial}", SLOWER_STEPS))
            same.append(run(f"same-{trial}", STEPS))
        print("All runs are done; comparing.", file=sys.stderr, flush=True)
        false_alarms, caught = (
            sum(qbench("compare", a, b, "--fail-above", "5%") for a, b in zip(same, later, strict=False))
            for later in (same[1:], slower)
        )
    print(f"Against itself:      failed {false_alarms} of {trials} times")
    print(f"With 20% more work:  failed {caught} of {trials} times")
    return int(false_alarms > 0.05 * trials or caught < 0.9 * trials)


if __name__ == "__main__":
    sys.exit(main())
