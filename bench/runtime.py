"""Time the static runtime beside torch's ways to run a model, interleaved, and print Markdown tables.

python bench/runtime.py                        every model of the runtime suite, on one thread
python bench/runtime.py deep_wide llama_mlp    some of them
"""

from __future__ import annotations

import argparse
import sys

import torch

from qbench import bench
from qbench.cli import output
from qbench.suites import runtime

BENCHMARKS = {benchmark.name: benchmark for benchmark in runtime.SUITES["runtime"]}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def time_suite(name: str, seconds: float) -> bool:
    cases: dict[str, dict[str, float]] = {}
    entries = bench.run(BENCHMARKS[name], seconds=seconds)
    for entry in entries:
        if entry.timing:
            cases.setdefault(entry.parameters["case"], {})[entry.parameters["implementation"]] = (
                entry.timing.median
            )
        else:
            print(f"{entry.name}: {entry.message}\n")
    names = list(dict.fromkeys(each for times in cases.values() for each in times))
    rivals = [
        rival for rival in ("eager", runtime.STATIC_RUNTIME) if rival in names and runtime.OURS in names
    ]
    rows = [
        [
            case,
            *(output.figure(times[each] * 1e6) if each in times else "-" for each in names),
            *(
                f"{times[r] / times[runtime.OURS]:.2f}" if {r, runtime.OURS} <= set(times) else "-"
                for r in rivals
            ),
        ]
        for case, times in cases.items()
    ]
    print_table(["µs", *names, *(f"× {rival}" for rival in rivals)], rows)
    return not any(entry.failed for entry in entries)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--seconds", type=float, default=0.2, help="for the average implementation of a case")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown model {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    print(output.machine_line([1]).replace("\n", "    "), f"torch {torch.__version__}\n")
    with torch.no_grad():
        passed = [time_suite(name, arguments.seconds) for name in arguments.names or BENCHMARKS]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
