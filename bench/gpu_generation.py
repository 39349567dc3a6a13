"""A model's tokens a second, packed and in float16, both through transformers' `generate`."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch

import qbench.nn
from qbench._measure import timing

# Llama 3 8B with a quarter of its layers, which leaves room for both models on a T4.
MADE_UP = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
PROMPT_TOKENS, NEW_TOKENS = 16, 128
# With a static cache, transformers compiles the step and replays it as a CUDA graph.
MODES: dict[str, dict[str, str]] = {"eager": {}, "static cache": {"cache_implementation": "static"}}
_LEAST_COSINE = 0.5  # of the two models' logits: four bits stay far above it, and a fault gives about 0


def report(source: str | None, device: str) -> Iterator[str]:
    if not importlib.util.find_spec("transformers"):
        yield "Skipped the model: transformers is not installed"
        return
    dense = _float16_model(source, device)
    packed = qbench.nn.quantize_module(copy.deepcopy(dense), "q4_0")
    prompt = torch.arange(PROMPT_TOKENS, device=device)[None]
    with torch.no_grad():
        cosine = torch.cosine_similarity(*(m(prompt).logits.flatten().float() for m in (packed, dense)), 0)
    if not cosine > _LEAST_COSINE:
        raise ValueError(f"the packed model's logits are wrong: their cosine with float16's is {cosine:.2f}")
    name = source or "Random weights in 8 layers of Llama 3 8B"
    yield f"{name}, {NEW_TOKENS} tokens after {PROMPT_TOKENS}\n"
    yield "| `generate` | Q4_0, tokens/s | float16, tokens/s | × float16 | Target |\n|---|--:|--:|--:|---|"
    for mode, options in MODES.items():
        runs = {"packed": packed, "dense": dense}
        calls = {name: functools.partial(_generate, model, prompt, options) for name, model in runs.items()}
        found = timing.measure(calls, rounds=3, calls=1, warmup=2)
        ours, theirs = (NEW_TOKENS / found[name].median for name in runs)
        verdict = "met" if ours > theirs else "missed"
        yield f"| {mode} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | above 1, {verdict} |"


def _float16_model(source: str | None, device: str) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    if source:
        return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16).to(device)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**MADE_UP), dtype=torch.float16).eval()


def _generate(model: Any, prompt: torch.Tensor, options: dict[str, str]) -> list[int]:
    """Reading the tokens waits for the GPU."""
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return model.generate(prompt, do_sample=False, pad_token_id=0, **lengths, **options)[0].tolist()
