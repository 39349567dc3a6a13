"""From a new process to a model's first token, with that process's peak memory. It needs Linux.

qbench run benchmarks/first_token.py --set model=model.gguf --iters 3 --warmup 0
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile

import qbench
from qbench import bench

ENGINE = """
import qbench
text = qbench.Engine(path).generate([prompt], max_tokens=1)[0].text
"""
TRANSFORMERS = """
from qbench.nn import load_gguf, load_tokenizer
model, tokenizer = load_gguf(path), load_tokenizer(path)
text = tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1)[0, -1])
"""
LLAMA_CPP = """
import llama_cpp
model = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
text = model(prompt, max_tokens=1, temperature=0)["choices"][0]["text"]
"""
# It leaves at once, since Python's clean-up comes after the token.
REPORT = """
import json, os
peak = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
print(json.dumps([text, peak]), flush=True)
os._exit(0)
"""


@bench.benchmark(bench.product(model="model.gguf", prompt="Hello,"))
def first_token(model: str, prompt: str) -> dict[str, bench.Case | bench.Skip]:
    threads = qbench.get_num_threads()

    def case(program: str, *, with_caches: bool = True) -> bench.Case:
        code, counters = f"path, prompt, threads = {model!r}, {prompt!r}, {threads}{program}{REPORT}", {}

        def text() -> str:
            with tempfile.TemporaryDirectory() as empty:
                changes = {"OMP_NUM_THREADS": str(threads)} | (
                    {} if with_caches else {"QBENCH_CACHE_DIR": empty}
                )
                printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | changes)
            found, counters["peak_bytes"] = json.loads(printed)
            return found

        return bench.Case(text, counters=counters)

    has_llama_cpp = importlib.util.find_spec("llama_cpp")
    return {
        "Engine": case(ENGINE),
        "Engine, empty caches": case(ENGINE, with_caches=False),
        "load_gguf": case(TRANSFORMERS),
        "llama-cpp-python": case(LLAMA_CPP) if has_llama_cpp else bench.Skip("it is not installed"),
    }
