"""Time the static runtime beside torch's ways to run a model, interleaved, and print Markdown tables.

python bench/runtime.py                        every model of the runtime suite, on one thread
python bench/runtime.py deep_wide llama_mlp    some of them
python bench/runtime.py --model MODEL.gguf     generation, with and without load_gguf's `static`
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import time
from pathlib import Path

import torch

import qbench
from qbench import bench, timing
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


def time_generation(path: Path, tokens: int, rounds: int) -> None:
    ids = torch.arange(100, 104)[None]
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    runs, loading = {}, {}
    for static in (False, True):
        start = time.perf_counter()
        model = qbench.nn.load_gguf(path, static=static)
        model.generate(ids, max_new_tokens=2, **options)
        loading[f"static={static}"] = time.perf_counter() - start
        runs[f"static={static}"] = functools.partial(model.generate, ids, max_new_tokens=tokens, **options)
    timings = timing.measure(runs, rounds=rounds, calls=1, warmup=0)
    rows = []
    for name, each in timings.items():
        ratios = [
            plain / own for plain, own in zip(timings["static=False"].samples, each.samples, strict=True)
        ]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, output.figure(tokens / each.median), spread, output.figure(loading[name])])
    print_table([path.name, "tokens/s", "× static=False", "seconds to the first tokens"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--seconds", type=float, default=0.2, help="for the average implementation of a case")
    parser.add_argument("--model", type=Path, action="append", default=[], help="a GGUF file")
    parser.add_argument("--tokens", type=int, default=32, help="to generate in each round")
    parser.add_argument("--rounds", type=int, default=7, help="of generation")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown model {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    threads = qbench.get_num_threads() if arguments.model else 1
    print(output.machine_line([threads]).replace("\n", "    "), f"torch {torch.__version__}\n")
    if arguments.model:
        from transformers import LlamaForCausalLM  # noqa: F401  (or the first load would include its import)
    for path in arguments.model:
        time_generation(path, arguments.tokens, arguments.rounds)
    names = arguments.names or ([] if arguments.model else BENCHMARKS)
    with torch.no_grad():
        passed = [time_suite(name, arguments.seconds) for name in names]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
