"""Does `qbench compare --fail-above 5%` pass a benchmark against itself, and catch 20% more work?

Every run is a process of its own, as before and after a real change.

python bench/compare_gate.py                   20 comparisons of each kind
python bench/compare_gate.py --seconds 0.3     with shorter runs
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from qbench import bench, cli

STEPS, SLOWER_STEPS = 10, 12


@bench.benchmark
def sort() -> Callable[[], None]:
    values, steps = bench.random(20_000, np.float32), int(os.environ.get("GATE_STEPS", STEPS))

    def run() -> None:
        for _ in range(steps):
            np.sort(values)

    return run


def run(path: Path, steps: int, seconds: float) -> Path:
    options = ["--no-save", "--seconds", str(seconds), "--json", str(path)]
    command = [sys.executable, "-m", "qbench", "run", __file__, *options]
    subprocess.run(command, env=os.environ | {"GATE_STEPS": str(steps)}, capture_output=True, check=True)
    return path


def fails(before: Path, after: Path) -> bool:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        try:
            cli.main(["compare", str(before), str(after), "--fail-above", "5%"])
        except SystemExit as stop:
            status = stop.code
    if status not in (0, 1):
        sys.exit(text.getvalue())
    return status == 1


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
        # Each unchanged run is also the baseline of the next trial.
        before, false_alarms, caught = run(folder / "same-0.json", STEPS, arguments.seconds), 0, 0
        for trial in range(1, trials + 1):
            slower = run(folder / f"slower-{trial}.json", SLOWER_STEPS, arguments.seconds)
            same = run(folder / f"same-{trial}.json", STEPS, arguments.seconds)
            caught += fails(before, slower)
            false_alarms += fails(before, same)
            before = same
    print(f"Against itself:      failed {false_alarms} of {trials} times")
    print(f"With 20% more work:  failed {caught} of {trials} times")
    return int(false_alarms > 0.05 * trials or caught < 0.9 * trials)


if __name__ == "__main__":
    sys.exit(main())
