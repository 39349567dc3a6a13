"""Check a GGUF model that qbench loads, and print Markdown tables.

python bench/models.py logits MODEL.gguf     against a float model that transformers builds from the file
python bench/models.py int8 MODEL.gguf       the KL divergence of int8 precision from float, on prose and code
python bench/models.py memory MODEL.gguf     the peak, to load and generate (Linux)
python bench/models.py bind MODEL.gguf       the time to plan a prompt of a new length
"""

from __future__ import annotations

import argparse
import inspect
import re
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

import qbench
from qbench._calibration.chunks import chunks_of
from qbench._evaluate import scoring
from qbench.cli import output
from qbench.nn import QEmbedding, QLinear, load_gguf, load_tokenizer


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), sep="\n")


def random_ids(model: Any, count: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))


def nmse(found: Any, exact: torch.Tensor) -> float:
    return float((torch.as_tensor(found).double() - exact).square().sum() / exact.double().square().sum())


def generate(model: Any, ids: torch.Tensor, count: int) -> None:
    mask = torch.ones_like(ids)
    model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=None)


def logits(arguments: argparse.Namespace) -> None:
    path = arguments.model
    exact = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    ids = random_ids(exact, 64)
    wanted = exact(ids).logits
    del exact
    rows = [
        (precision, f"{nmse(load_gguf(path, precision=precision)(ids).logits, wanted):.1e}")
        for precision in ("float", "int8")
    ]
    print_table(("precision", "NMSE of the logits"), rows)


def int8(arguments: argparse.Namespace) -> None:
    texts = {
        "Python's manual": topics["types"],
        "argparse.py": inspect.getsource(argparse),
        **{path.name: path.read_text(encoding="utf-8") for path in arguments.text},
    }
    tokenizer, rows = load_tokenizer(arguments.model), []
    models = [load_gguf(arguments.model, precision=precision) for precision in ("int8", "float")]
    for name, text in texts.items():
        scores = [
            scoring.score(chunk, *(scoring.predict(model, chunk) for model in models))
            for chunk in chunks_of(tokenizer, text, context=512, most=4)
        ]
        *_, divergence, agreement = torch.cat(scores, 1).mean(1).tolist()
        rows.append((name, f"{divergence:.4f}", f"{agreement:.1%}"))
    print_table(("text", "KL divergence", "same top token"), rows)


def memory(arguments: argparse.Namespace) -> None:
    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    # The baseline is a process that has run a tiny model with the same formats, and holds the tokenizer.
    with qbench.open_gguf(arguments.model) as file:
        size = arguments.model.stat().st_size
        formats = {t.format: t for t in file.tensors.values() if isinstance(t, qbench.QTensor)}
        for weight in formats.values():
            corner = weight[(0,) * (len(weight.shape) - 2)][:16]
            QLinear(corner)(QEmbedding(corner)(torch.arange(2)))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    generate(tiny, random_ids(tiny, 4), 2)
    without_tokenizer = status("VmRSS")
    tokenizer = load_tokenizer(arguments.model)
    baseline = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far

    model, tokens = load_gguf(arguments.model), arguments.prompt
    generate(model, random_ids(model, tokens), arguments.tokens)
    peak, config = status("VmHWM"), model.config
    cache = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache *= tokens + arguments.tokens
    figures = (size, without_tokenizer, baseline - without_tokenizer, cache, peak)
    print_table(
        ("file, MB", "baseline", f"tokenizer ({len(tokenizer)})", "KV cache", "peak", "the rest / file"),
        [(*(f"{n / 1e6:.0f}" for n in figures), f"{(peak - baseline - cache) / size:.2f}")],
    )


def bind(arguments: argparse.Namespace) -> None:
    program, seconds = qbench.Engine(arguments.model)._runner.program, []
    for length in range(1, 513):
        start = time.perf_counter()
        program.bind(length, 1)
        seconds.append(time.perf_counter() - start)
    shares = (50, 90, 99, 100)
    row = [f"{1e3 * each:.2f}" for each in np.percentile(seconds, shares)]
    print_table([f"{share}% of lengths, ms" for share in shares], [row])


def main() -> None:
    modes = {mode.__name__: mode for mode in (logits, int8, memory, bind)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", type=Path, action="append", default=[], help="more texts to score")
    parser.add_argument("--prompt", type=int, default=32, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=32, help="tokens to generate")
    arguments = parser.parse_args()
    torch.set_num_threads(qbench.get_num_threads())
    print(output.machine_line([qbench.get_num_threads()]))
    with torch.no_grad():
        modes[arguments.mode](arguments)


if __name__ == "__main__":
    main()
