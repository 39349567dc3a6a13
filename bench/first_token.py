"""From a new process to a model's first token: time and peak memory, beside llama-cpp-python.

python bench/first_token.py MODEL.gguf
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

_PROMPT = "The capital of France is"
_REPORT = """
import resource, sys
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(repr(text), peak, flush=True)
"""
_PROGRAMS = {
    "llama-cpp-python": """
import llama_cpp
model = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
text = model(prompt, max_tokens=1, temperature=0)["choices"][0]["text"]
""",
    "Engine": """
import qbench
text = qbench.Engine(path).generate([prompt], max_tokens=1)[0].text
""",
    "load_gguf": """
from qbench.nn import load_gguf, load_tokenizer
model, tokenizer = load_gguf(path), load_tokenizer(path)
text = tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1)[0, -1])
""",
}


def first_token(name: str, path: str, threads: int, cache: str) -> tuple[float, int, str]:
    """Seconds until the process has printed it, its peak bytes, and the token."""
    program = f"path, prompt, threads = {path!r}, {_PROMPT!r}, {threads}\n{_PROGRAMS[name]}{_REPORT}"
    environment = os.environ | {"QBENCH_CACHE_DIR": cache, "OMP_NUM_THREADS": str(threads)}
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, text=True
    ) as child:
        line = child.stdout.readline() if child.stdout else ""
        seconds = time.perf_counter() - start
    if child.returncode:
        sys.exit(f"{name} failed")
    text, _, peak = line.rpartition(" ")
    return seconds, int(peak), text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    runs: dict[str, list[tuple[float, int, str]]] = {}
    with tempfile.TemporaryDirectory() as warm:
        for name in _PROGRAMS:
            first_token(name, arguments.model, arguments.threads, warm)
        for _ in range(arguments.rounds):
            for name in _PROGRAMS:
                runs.setdefault(name, []).append(first_token(name, arguments.model, arguments.threads, warm))
            with tempfile.TemporaryDirectory() as cold:
                found = first_token("Engine", arguments.model, arguments.threads, cold)
            runs.setdefault("Engine, with empty caches", []).append(found)
    print("| | Seconds | Peak memory | Token |\n|---|--:|--:|---|")
    for name, found_runs in runs.items():
        times, peaks, texts = zip(*found_runs, strict=True)
        seconds, peak = statistics.median(times), statistics.median(peaks)
        print(f"| {name} | {seconds:.2f} | {peak / 1e6:.0f} MB | {texts[0]} |")


if __name__ == "__main__":
    main()
