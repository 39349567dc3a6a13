"""Tokens a second through `generate`, beside llama.cpp and ik_llama.cpp, interleaved, as a Markdown table.

IK_LLAMA_LIB=path/to/libllama.so python bench/generation.py MODEL.gguf

For each depth, every engine in turn reads a prompt of that many tokens, and then generates after it. Each
peer runs with both of its settings, and its column has the better. A ratio is the median of the rounds' own.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import itertools
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import engines
import numpy as np

OURS, LIMITS = "qbench", "limits"
_SETTLE_SECONDS = 0.05  # for the last engine's threads to stop spinning
_engine: Any = None


def _start(make: Callable[[], engines.Engine]) -> None:
    global _engine
    _engine = make()


def _time(method: str, argument: Any) -> tuple[float, Any]:
    return _engine.time(method, argument)


def contenders(arguments: argparse.Namespace) -> dict[str, Callable[[], engines.Engine]]:
    """By name; what follows a comma is a setting."""
    common = (arguments.model, arguments.threads, max(arguments.depth) + arguments.tokens + 256)
    found: dict[str, Any] = {OURS: functools.partial(engines.Qbench, *common)}
    if arguments.checkout:
        found["the checkout"] = functools.partial(engines.Qbench, *common, arguments.checkout)
    if arguments.unfused:
        found["fuse=False"] = functools.partial(engines.Qbench, *common, fuse=False)
    if arguments.busy:
        found["one thread"] = functools.partial(engines.Qbench, arguments.model, 1, common[2])
    for setting in () if arguments.no_peers else (True, False):
        if importlib.util.find_spec("llama_cpp"):
            found[f"llama.cpp, flash attention {setting}"] = functools.partial(
                engines.LlamaCpp, *common, setting
            )
        if library := os.environ.get("IK_LLAMA_LIB"):
            found[f"ik_llama.cpp, repacking {setting}"] = functools.partial(
                engines.IkLlama, *common, library, setting
            )
    return found | {LIMITS: functools.partial(engines.Limits, arguments.threads)}


class Work:
    """The least that a token takes: bytes to read, and multiply-adds in the layers and in attention."""

    def __init__(self, path: str) -> None:
        import qbench

        file = qbench.open_gguf(path)
        keys = {key.partition(".")[2]: value for key, value in file.metadata.items()}
        used = int(keys.get("expert_used_count", 1)) / int(keys.get("expert_count", 1))
        tensors = {name: (t, used if "_exps" in name else 1) for name, t in file.tensors.items()}
        self.vocabulary = len(file.tensors["token_embd.weight"])
        if "output.weight" in tensors:
            del tensors["token_embd.weight"]
        self.weight_bytes = sum(t.nbytes * share for t, share in tensors.values())
        self.products = {"int8": 0.0, "float": 0.0}
        for name, (t, share) in tensors.items():
            self.products["int8" if isinstance(t, qbench.QTensor) else "float"] += (
                math.prod(t.shape) * share * ("blk." in name)
            )
        self.queries, self.keys = (
            sum(len(t) for name, (t, _) in tensors.items() if f"attn_{role}.weight" in name) for role in "qk"
        )

    def least_seconds(self, method: str, depth: int, count: int, rates: dict[str, float]) -> float:
        if method == "generate":  # the cache holds keys and values in 16 bits
            return count * (self.weight_bytes + 4 * self.keys * (depth + count / 2)) / rates["read"]
        floats = self.products["float"] + self.queries * depth
        return 2 * depth * (self.products["int8"] / rates["int8"] + floats / rates["float"])


def measure(
    pools: dict[str, Any], ids: list[int], count: int, rounds: int
) -> dict[str, dict[str, list[Any]]]:
    """By method and engine. Each round reads the prompt again, since a recurrent state cannot go back."""
    jobs = {"prompt": ids, "generate": count}
    samples = {method: {name: list[Any]() for name in pools} for method in jobs}
    results = {}
    for turn, (method, argument) in itertools.product(range(rounds), jobs.items()):
        for name in list(pools)[:: -1 if turn % 2 else 1]:
            time.sleep(_SETTLE_SECONDS)
            if name == LIMITS:
                samples[method][name].append(pools[name].submit(_time, "rates", 0.1).result()[1])
            else:
                seconds, results[method, name] = pools[name].submit(_time, method, argument).result()
                samples[method][name].append(seconds)
    for name in pools.keys() - {LIMITS}:
        found, ours = results["prompt", name], results["prompt", OURS]
        if not (error := np.square(found - ours).sum() / np.square(found).sum()) < 0.1:
            raise SystemExit(f"{name} computes other logits: NMSE {error:.1e}")
    return samples


def cells(samples: dict[str, list[Any]], tokens: int, least_seconds: Callable[..., float]) -> dict[str, str]:
    ours, limits, best = samples[OURS], samples.pop(LIMITS), dict[str, list[float]]()
    for name, seconds in sorted(samples.items(), key=lambda item: -statistics.median(item[1])):
        best[name.partition(",")[0]] = seconds
    names = dict.fromkeys(name.partition(",")[0] for name in samples)
    row = {name: f"{tokens / statistics.median(best[name]):.1f}" for name in names}
    peers = [seconds for name, seconds in best.items() if "llama.cpp" in name]
    rivals = {"the better peer": min(peers, key=statistics.median)} if peers else {}
    for name, seconds in (
        rivals | {name: best[name] for name in best.keys() & {"the checkout", "one thread"}}
    ).items():
        row[f"× {name}"] = f"{statistics.median(np.divide(seconds, ours)):.2f}"
    return row | {
        "Of the roofline": f"{statistics.median(np.divide(list(map(least_seconds, limits)), ours)):.0%}"
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, nargs="+", default=[64, 512, 4096])
    parser.add_argument("--tokens", type=int, default=64, help="to generate")
    parser.add_argument("--rounds", type=int, default=9, help="a depth of over 1,024 tokens gets a third")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--checkout", help="another checkout of qbench, to time beside this one")
    parser.add_argument("--unfused", action="store_true", help="also time fuse=False")
    parser.add_argument("--busy", action="store_true", help="beside a busy process, and also on one thread")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    work, spawn = Work(arguments.model), multiprocessing.get_context("spawn")
    ids = np.random.default_rng(0).integers(work.vocabulary, size=max(arguments.depth)).tolist()
    with contextlib.ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, _start, (make,)))
            for name, make in contenders(arguments).items()
        }
        measure(pools, ids[:512], 2, 1)  # repacks and compiles
        if arguments.busy:
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        is_first = True
        for depth in arguments.depth:
            rounds = max(1, arguments.rounds // (3 if depth > 1024 else 1))
            samples = measure(pools, ids[:depth], arguments.tokens, rounds)
            jobs = {
                f"A prompt of {depth:,}": ("prompt", depth),
                f"Generating after {depth:,}": ("generate", arguments.tokens),
            }
            for title, (method, tokens) in jobs.items():
                row = cells(
                    samples[method], tokens, functools.partial(work.least_seconds, method, depth, tokens)
                )
                if is_first:
                    print(f"| Tokens a second | {' | '.join(row)} |\n|---|{'--:|' * len(row)}")
                print(f"| {title} | {' | '.join(row.values())} |", flush=True)
                is_first = False


if __name__ == "__main__":
    main()
