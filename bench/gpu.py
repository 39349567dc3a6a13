"""Time the GPU kernels against dense float16 and torch's int4 kernel, and hold them against their targets.

python bench/gpu.py                          Q4_0 and Q4_K at three batches, every format, and a model
python bench/gpu.py --tune --save h100       tuned, with the samples in bench/results/h100.json
python bench/gpu.py --model FOLDER           a Hugging Face model in place of the made-up one
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import gpu_generation

import qbench
from qbench._backends import missing_device
from qbench._measure import cuda_clock
from qbench.bench import record
from qbench.bench.record import Entry
from qbench.bench.settings import Settings
from qbench.cli import options
from qbench.suites import qmatmul
from qbench.suites.qmatmul import seconds
from qbench.suites.qmatmul_spec import MatmulSpec

RESULTS = Path(__file__).parent / "results"
HEADLINE_FORMATS = ("q4_0", "q4_k")
HEADLINE_TARGETS = {1: 2.3, 16: 2.0, 512: 0.55}  # times the speed of dense float16 on an H100, by batch


def row(entries: Sequence[Entry]) -> str:
    ours, _, dense = entries
    shape, name, batch = (ours.parameters[key] for key in ("shape", "format", "batch"))
    target, ratio = (
        HEADLINE_TARGETS[batch] if name in HEADLINE_FORMATS else 1.0,
        seconds(dense) / seconds(ours),
    )
    times = (f"{seconds(e) * 1e6:.1f}" if e.timing else "wrong" if e.failed else "-" for e in entries)
    verdict = "met" if ours.timing and dense.timing and ratio >= target else "missed"
    eager = (f"{e.counters['eager_seconds'] * 1e6:.1f}" if e.timing else "-" for e in (ours, dense))
    cells = ("x".join(map(str, shape)), name, batch, *times, *eager, f"{ratio:.2f}")
    return f"| {' | '.join(map(str, cells))} | {target}, {verdict} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="4096x11008,8192x28672", help="a comma-separated list")
    parser.add_argument("--tune", action="store_true", help="tune our kernels first")
    parser.add_argument("--seconds", type=float, default=0.2, help="for the average kernel on each case")
    parser.add_argument("--model", help="a Hugging Face folder or name, to generate with")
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
        MatmulSpec(
            options.parse_shapes(arguments.shape),
            formats,
            batches,
            [1],
            tune=arguments.tune,
            device=arguments.device,
        )
        for formats, batches in ((HEADLINE_FORMATS, list(HEADLINE_TARGETS)), (others, [1]))
    ]
    print(cuda_clock.describe(arguments.device), end="\n\n")
    times = "qbench µs | torch int4 µs | dense µs | qbench eager µs | dense eager µs"
    print(f"| Shape | Format | Batch | {times} | × dense | Target on an H100 |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|---|")
    measured: list[Entry] = []
    for spec in plans:
        for entries in qmatmul.run(spec, Settings(seconds=arguments.seconds)):
            measured += entries
            print(row(entries), flush=True)
    if path:
        record.write(path, measured, {"host_name": ""})
    print()
    for line in gpu_generation.report(arguments.model, arguments.device):
        print(line, flush=True)
    return int(bool(qmatmul.broken(measured)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ValueError as error:
        sys.exit(f"Error: {error}")
