"""Time qbench beside ggml and ik_llama.cpp, interleaved, and print Markdown tables.

IK_GGML_LIB=path/to/libggml.so python bench/matmul.py      13 formats, four batches
python bench/matmul.py --format q4_0 --batch 1,128         a subset
python bench/matmul.py --format q8_0 --all-peers           also against oneDNN's int8 GEMM
python bench/matmul.py --mode float                        precision="float" against dense float32
python bench/matmul.py --mode call                         a whole call on a small, hot matrix
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import qbench
from qbench._measure import machine
from qbench.bench import record
from qbench.bench.record import Entry
from qbench.bench.settings import Settings
from qbench.cli import options, output
from qbench.suites import qmatmul, workload
from qbench.suites.qmatmul import fastest, seconds
from qbench.suites.qmatmul_spec import DENSE, PEERS, MatmulSpec

RESULTS = Path(__file__).parent / "results"
FORMATS = ",".join(workload.COMMON_FORMATS)
# Each mode's default shape, formats and batches, and how it sets up the suite.
MODES: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "peers": ("4096x11008", FORMATS, "1,8,128,512", {"peers": PEERS[:2], "dense": ()}),
    "float": ("4096x11008", FORMATS, "1,128", {"precisions": ["float"], "dense": DENSE[:2]}),
    "call": ("576x576", "q4_0", "1", {"peers": PEERS[:2], "dense": (), "reuse_output": False}),
}

Results = Sequence[Entry]
Rival = Callable[[Results], Entry | None]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mode", choices=MODES, default="peers")
    for name in ("shape", "format", "batch", "threads"):
        parser.add_argument(f"--{name}", action="append", help="a comma-separated list")
    parser.add_argument("--dense", action="store_true", help="also time the dense baselines")
    parser.add_argument(
        "--all-peers", action="store_true", help="also time ONNX Runtime, torch's int4 and oneDNN"
    )
    parser.add_argument("--ik-lib", type=Path, help="ik_llama.cpp's libggml.so (default: $IK_GGML_LIB)")
    parser.add_argument("--tune", action="store_true", help="tune our kernels first")
    parser.add_argument("--seconds", type=float, default=0.4, help="for the average kernel on each case")
    parser.add_argument("--save", metavar="NAME", help="write the samples to bench/results/NAME.json")
    return parser.parse_args()


def make_spec(arguments: argparse.Namespace) -> MatmulSpec:
    shape, formats, batches, settings = MODES[arguments.mode]
    return MatmulSpec(
        shapes=options.parse_shapes(arguments.shape or shape),
        formats=options.parse_formats(arguments.format or formats),
        batches=options.parse_counts(arguments.batch or batches, "--batch"),
        threads=options.parse_counts(arguments.threads or str(qbench.get_num_threads()), "--threads"),
        ik_library=arguments.ik_lib,
        tune=arguments.tune,
        **settings
        | ({"dense": DENSE} if arguments.dense else {})
        | ({"peers": PEERS} if arguments.all_peers else {}),
    )


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [header, *rows]
    widths = [max(4, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def times_table(cases: Sequence[Results], batches: Sequence[int]) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for result in itertools.chain(*cases):
        cell = output.figure(seconds(result) * 1e3) if result.timing else "wrong" if result.failed else "-"
        rows.setdefault((result.parameters["format"], result.parameters["kernel"]), []).append(cell)
    return markdown(["ms at batch", *map(str, batches)], ([" ".join(key), *row] for key, row in rows.items()))


def ratios_table(cases: Sequence[Results], batches: Sequence[int], title: str, rival: Rival) -> str:
    """How many times as fast as its rival our kernel is, by format and batch; empty without a rival."""
    ratios: dict[int, dict[str, float]] = {batch: {} for batch in batches}
    for results in cases:
        ours, other = fastest(results, "ours"), rival(results)
        if ours and other:
            ratios[ours.parameters["batch"]][ours.parameters["format"]] = seconds(other) / seconds(ours)
    columns = list(ratios.values())
    if not any(columns):
        return ""
    formats = dict.fromkeys(results[0].parameters["format"] for results in cases)
    rows = [
        [name, *(f"{column[name]:.2f}" if name in column else "-" for column in columns)] for name in formats
    ]
    if len(formats) > 1:
        means = (f"{statistics.geometric_mean(column.values()):.2f}" if column else "-" for column in columns)
        worst = (
            min((f"{ratio:6.2f} {name}" for name, ratio in column.items()), default="-") for column in columns
        )
        rows += [["**geometric mean**", *means], ["**worst**", *map(str.strip, worst)]]
    return markdown([f"× {title}, at batch", *map(str, batches)], rows)


def peer_named(name: str) -> Rival:
    return lambda results: fastest([each for each in results if each.parameters["kernel"] == name], "peer")


def report(cases: Sequence[Results], batches: Sequence[int]) -> str:
    rivals: dict[str, Rival] = {
        "ggml": peer_named("ggml"),
        "oneDNN": peer_named("onednn"),
        "best peer": lambda results: fastest(results, "peer"),
        "best dense": lambda results: fastest(results, "dense"),
    }
    parts = []
    for (shape, threads), group in itertools.groupby(
        cases, lambda r: (r[0].parameters["shape"], r[0].threads)
    ):
        section = list(group)
        weights = "cold" if section[0][0].parameters.get("cold") else "hot"
        parts += [
            f"### {shape[0]}x{shape[1]}, threads: {threads}, {weights} weights",
            times_table(section, batches),
        ]
        parts += [ratios_table(section, batches, title, rival) for title, rival in rivals.items()]
        notes = (
            f"- {result.parameters['kernel']}: {result.message}"
            for result in itertools.chain(*section)
            if result.message
        )
        parts.append("\n".join(dict.fromkeys(notes)))
    return "\n\n".join(filter(None, parts))


def main() -> int:
    arguments = parse_arguments()
    spec, path = make_spec(arguments), arguments.save and RESULTS / f"{arguments.save}.json"
    if path:
        RESULTS.mkdir(exist_ok=True)
        record.check_writable(path)
    print(output.machine_line(spec.threads).replace("\n", "    "))
    print(
        ", ".join(f"{name} {version}" for name, version in machine.versions().items()), end="\n\n", flush=True
    )
    with output.progress() as show:
        cases = list(qmatmul.run(spec, Settings(seconds=arguments.seconds, warmup=0), show))
    print(report(cases, spec.batches))
    results = list(itertools.chain(*cases))
    if path:
        record.write(path, results, {"host_name": ""})
    return int(bool(qmatmul.broken(results)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ValueError as error:
        sys.exit(f"Error: {error}")
