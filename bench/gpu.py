"""Time the GPU kernels against dense float16 and torch's int4 kernel, and hold them against their targets.

python bench/gpu.py                          Q4_0 and Q4_K at three batches, and every format at batch 1
python bench/gpu.py --tune --save h100       tuned, with the samples in bench/results/h100.json
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import qbench
from qbench._backends import missing_device
from qbench._measure import cuda_clock
from qbench.bench import record
from qbench.cli import options
from qbench.suites import qmatmul
from qbench.suites.qmatmul_plan import Case, Plan, Result

RESULTS = Path(__file__).parent / "results"
HEADLINE_FORMATS = ("q4_0", "q4_k")
HEADLINE_TARGETS = {1: 2.3, 16: 2.0, 512: 0.55}  # times the speed of dense float16 on an H100, by batch


def target(case: Case) -> float:
    return HEADLINE_TARGETS[case.batch] if case.format in HEADLINE_FORMATS else 1.0


def row(results: Sequence[Result]) -> str:
    ours, _, dense = results
    case, ratio = ours.case, dense.seconds / ours.seconds
    times = (f"{r.seconds * 1e6:.1f}" if r.timing else "wrong" if r.failed else "-" for r in results)
    verdict = "met" if ours.timing and dense.timing and ratio >= target(case) else "missed"
    cells = ("x".join(map(str, case.shape)), case.format, case.batch, *times, f"{ratio:.2f}")
    return f"| {' | '.join(map(str, cells))} | {target(case)}, {verdict} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="4096x11008,8192x28672", help="a comma-separated list")
    parser.add_argument("--tune", action="store_true", help="tune our kernels first")
    parser.add_argument("--seconds", type=float, default=0.2, help="for the average kernel on each case")
    parser.add_argument("--save", metavar="NAME", help="write the samples to bench/results/NAME.json")
    arguments = parser.parse_args()
    if reason := missing_device(arguments.device):
        print(f"Skipped: {reason}")
        return 0
    if path := arguments.save and RESULTS / f"{arguments.save}.json":
        RESULTS.mkdir(exist_ok=True)
        record.check_writable(path)

    others = [name for name in qbench.FORMATS if name not in HEADLINE_FORMATS]
    plans = [
        Plan(
            options.parse_shapes(arguments.shape),
            formats,
            batches,
            [1],
            dense=(),
            seconds=arguments.seconds,
            tune=arguments.tune,
            roofline=False,
            device=arguments.device,
        )
        for formats, batches in ((HEADLINE_FORMATS, list(HEADLINE_TARGETS)), (others, [1]))
    ]
    print(cuda_clock.describe(arguments.device), end="\n\n")
    print("| Shape | Format | Batch | qbench µs | torch int4 µs | dense µs | × dense | Target on an H100 |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    measured: list[Result] = []
    for results in itertools.chain(*map(qmatmul.run, plans)):
        measured += results
        print(row(results), flush=True)
    if path:
        record.write(path, [result.to_entry() for result in measured], {"host_name": ""})
    return int(any(result.failed and result.kind == "ours" for result in measured))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ValueError as error:
        sys.exit(f"Error: {error}")
