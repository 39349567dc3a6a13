"""The workbench's own figures: what the harness adds, softmax, the convolutions, and loading.

python bench/workbench.py                 all of them
python bench/workbench.py softmax load    some
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import qbench
from qbench import bench, suites
from qbench.bench import export, sources
from qbench.cli import output


@bench.benchmark
def empty_call() -> Callable[[], None]:
    return lambda: None


def main(names: list[str]) -> int:
    benchmarks = []
    for name in names or ["overhead", "softmax", "conv1d", "conv2d", "load"]:
        found = [empty_call] if name == "overhead" else sources.load(name, suites.built_in)
        formats = {"format": ["q4_0", "q4_k", "q8_0"]} if name.startswith("conv") else {}
        benchmarks += sources.with_parameters(found, formats)
    print(output.machine_line([qbench.get_num_threads()]).replace("\n", "    "), end="\n\n", flush=True)
    entries = bench.run(*benchmarks, seconds=0.5)
    print(export.markdown_table(*export.flat_table(entries)), end="")
    return int(any(entry.failed for entry in entries))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
