"""Check and time a GGUF model that qbench loads, and print Markdown tables.

python bench/models.py logits MODEL.gguf     against a float model that transformers builds from the file
python bench/models.py memory MODEL.gguf     the peak, to load and generate (Linux)
python bench/models.py speed MODEL.gguf      beside llama.cpp and transformers in floats, interleaved
python bench/models.py profile MODEL.gguf    where the time of a token and of a prompt goes
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import functools
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import qbench
from qbench._measure import timing
from qbench.cli import output
from qbench.nn import QEmbedding, QLinear, load_gguf, load_tokenizer
from qbench_kernels.cpu.plan import Plan


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), sep="\n")


def random_ids(model: Any, count: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))


def nmse(found: Any, exact: torch.Tensor) -> float:
    return float((torch.as_tensor(found).double() - exact).square().sum() / exact.double().square().sum())


def process(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """As generation starts: it fills the cache, and needs the last token's logits."""
    return model(ids, use_cache=True, logits_to_keep=1).logits[0, -1]


def generate(model: Any, ids: torch.Tensor, count: int) -> None:
    mask = torch.ones_like(ids)
    model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=None)


class LlamaCpp:
    """Driven through its C interface, so that the Python wrapper's sampling and copies cost it nothing."""

    def __init__(self, path: Path, context: int, **options: Any) -> None:
        import llama_cpp

        self.api, threads = llama_cpp, qbench.get_num_threads()
        self.model = llama_cpp.Llama(
            str(path), n_ctx=context, n_threads=threads, n_threads_batch=threads, verbose=False, **options
        )

    def process(self, ids: Sequence[int], *, restart: bool = True) -> np.ndarray:
        api, context = self.api, self.model.ctx
        if restart:
            api.llama_memory_clear(api.llama_get_memory(context), False)
        for start in range(0, len(ids), self.model.n_batch):
            part = ids[start : start + self.model.n_batch]
            tokens = (api.llama_token * len(part))(*part)
            if api.llama_decode(context, api.llama_batch_get_one(tokens, len(part))):
                raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (self.model.n_vocab(),))

    def generate(self, token: int, count: int) -> None:
        for step in range(count):
            token = int(self.process([token], restart=not step).argmax())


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

    model, tokens = load_gguf(arguments.model), arguments.prompt or 32
    generate(model, random_ids(model, tokens), arguments.tokens)
    peak, config = status("VmHWM"), model.config
    cache = 8 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache *= tokens + arguments.tokens
    figures = (size, without_tokenizer, baseline - without_tokenizer, cache, peak)
    print_table(
        ("file, MB", "baseline", f"tokenizer ({len(tokenizer)})", "KV cache", "peak", "the rest / file"),
        [(*(f"{n / 1e6:.0f}" for n in figures), f"{(peak - baseline - cache) / size:.2f}")],
    )


def expanded(model: Any, dtype: torch.dtype) -> Any:
    """transformers' own model, with the packed one's weights as floats."""
    with torch.device("meta"):
        dense = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=dtype)
    state = {name: value.detach().to(dtype) for name, value in model.named_parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, QLinear | QEmbedding):
            state[f"{name}.weight"] = torch.from_numpy(layer.weight.dequantize()).to(dtype)
    dense.load_state_dict(state, assign=True)
    dense.model.rotary_emb = model.model.rotary_emb
    return dense.eval()


def speed(arguments: argparse.Namespace) -> None:
    model = load_gguf(arguments.model)
    ids, count = random_ids(model, arguments.prompt or 512), arguments.tokens
    prompts: dict[str, Callable[[], Any]] = {"qbench": functools.partial(process, model, ids)}
    generations = {"qbench": functools.partial(generate, model, ids[:, :1], count)}
    plain = load_gguf(arguments.model, fuse=False)
    prompts["qbench, fuse=False"] = functools.partial(process, plain, ids)
    generations["qbench, fuse=False"] = functools.partial(generate, plain, ids[:, :1], count)
    for flash in () if "llama.cpp" in arguments.without else (False, True):
        peer = LlamaCpp(arguments.model, max(ids.numel(), count), flash_attn=flash)
        name = "llama.cpp, flash attention" if flash else "llama.cpp"
        prompts[name] = functools.partial(peer.process, ids[0].tolist())
        generations[name] = functools.partial(peer.generate, int(ids[0, 0]), count)
    for dtype in () if "floats" in arguments.without else (torch.float32, torch.bfloat16):
        name = f"transformers, {str(dtype).removeprefix('torch.')}"
        generations[name] = functools.partial(generate, expanded(plain, dtype), ids[:, :1], count)

    if "prompt" not in arguments.without:
        ours = prompts["qbench"]()
        for name, run in prompts.items():
            if name != "qbench" and not (error := nmse(run(), ours)) < 0.05:
                raise SystemExit(f"{name} computes other logits: NMSE {error:.1e}")
        compare(f"prompt of {ids.numel()} tokens", prompts, ids.numel(), arguments.rounds, warmup=0)
    compare(f"generating {count} tokens", generations, count, arguments.rounds, warmup=1)


def compare(title: str, candidates: dict[str, Any], tokens: int, rounds: int, warmup: int) -> None:
    settle = timing.wait_for_idle_threads
    timings = timing.measure(candidates, rounds=rounds, calls=1, warmup=warmup, settle=settle)
    rows = []
    for name, each in timings.items():
        ratios = [theirs / ours for theirs, ours in zip(each.samples, timings["qbench"].samples, strict=True)]
        spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append(
            (name, output.figure(tokens / each.median), output.figure(1e3 * each.median / tokens), spread)
        )
    print_table((title, "tokens/s", "ms a token", "qbench's speed"), rows)


class Profile:
    """The time inside each wrapped function, less that of the wrapped ones which it calls."""

    def __init__(self) -> None:
        self._rounds: list[dict[str, float]] = []
        self._inner = 0.0

    def run(self, label: str, function: Callable[[], Any]) -> None:
        self._rounds.append(seconds := collections.defaultdict(float))
        self.wrap(label, function)()
        seconds["all"] = sum(seconds.values())

    def median(self, label: str) -> float:
        return statistics.median(seconds[label] for seconds in self._rounds)

    def wrap(self, label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            outer, self._inner, start = self._inner, 0.0, time.perf_counter()
            result = function(*arguments, **options)
            elapsed = time.perf_counter() - start
            self._rounds[-1][label] += elapsed - self._inner
            self._inner = outer + elapsed
            return result

        return timed


def profile(arguments: argparse.Namespace) -> None:
    fused, plain = (load_gguf(arguments.model, fuse=fuse) for fuse in (True, False))
    ids, count = random_ids(fused, arguments.prompt or 512), arguments.tokens
    runs = {}
    for suffix, model in {"": fused, ", fuse=False": plain}.items():
        runs[f"a generated token{suffix}"] = functools.partial(generate, model, ids[:, :1], count), count
        runs[f"a prompt of {ids.numel()}{suffix}"] = functools.partial(process, model, ids), 1
        process(model, ids[:, :1])
    halves = [layer._halves for layer in fused.model.layers]
    parts = {
        "compiled halves of layers": [(each, name) for each in halves for name in ("_before", "_after")],
        "matmul kernels outside those": [(Plan, "run")],
        "QLinear, around its kernel": [(QLinear, "__call__")],
        "attention": [(torch.nn.functional, "scaled_dot_product_attention")],
        "KV cache": [(transformers.DynamicCache, "update")],
        "the rest of the layers": [(type(plain.model.layers[0]), "__call__")],
        "embedding": [(type(plain.model.embed_tokens), "__call__")],
        "masks, positions, last norm": [(type(plain), "__call__")],
    }
    timers = {title: Profile() for title in runs}
    for _ in range(arguments.rounds):
        for title, timer in timers.items():
            with contextlib.ExitStack() as patches:
                for label, places in parts.items():
                    for owner, name in places:
                        patches.enter_context(
                            mock.patch.object(owner, name, timer.wrap(label, getattr(owner, name)))
                        )
                timer.run("generate's loop", runs[title][0])
    rows = [
        (
            label,
            *(f"{1e3 * timers[title].median(label) / divisor:.1f}" for title, (_, divisor) in runs.items()),
        )
        for label in [*parts, "generate's loop", "all"]
    ]
    print_table(("ms", *runs), rows)


def main() -> None:
    modes = {mode.__name__: mode for mode in (logits, memory, speed, profile)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt", type=int, help="tokens in the prompt: 512, or for memory 32")
    parser.add_argument("--tokens", type=int, default=32, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", nargs="+", default=(), choices=("llama.cpp", "floats", "prompt"))
    arguments = parser.parse_args()
    torch.set_num_threads(qbench.get_num_threads())
    print(output.machine_line([qbench.get_num_threads()]))
    with torch.no_grad():
        modes[arguments.mode](arguments)


if __name__ == "__main__":
    main()
