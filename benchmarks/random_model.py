"""Write a GGUF model of random weights, with the shapes and types of a real one.

python benchmarks/random_model.py 1b OUT.gguf
"""

from __future__ import annotations

import argparse
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

import qbench


@dataclass(frozen=True)
class Model:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    experts: int = 0
    used: int = 0


MODELS = {
    "1b": Model(16, 2048, 8192, 32, 8, 128256),  # Llama 3.2 1B
    "moe": Model(24, 1024, 512, 16, 8, 49152, experts=32, used=8),  # Granite 3 1B-A400M
}
_POOL_ROWS = 1024  # rows are drawn from this many, since encoding them all would take minutes
_RANDOM = np.random.default_rng(0)


@functools.cache
def _pool(format: str, cols: int) -> Any:
    weights = _RANDOM.standard_normal((_POOL_ROWS, cols), np.float32) * cols**-0.5
    return qbench.quantize(weights, format)


def _matrix(format: str, *shape: int) -> Any:
    return _pool(format, shape[-1])[_RANDOM.integers(_POOL_ROWS, size=shape[:-1])]


def tensors(model: Model) -> dict[str, Any]:
    """Q4_K, but Q6_K for every other ffn_down and for the embedding, which is the output layer too."""
    width, norm = model.width, np.ones(model.width, np.float32)
    keys, stack = width // model.heads * model.kv_heads, (model.experts,) * bool(model.experts)
    found = {"token_embd": _matrix("q6_k", model.vocabulary, width), "output_norm": norm}
    for layer in range(model.layers):
        parts = {"attn_norm": norm, "ffn_norm": norm}
        for name, rows in {"q": width, "k": keys, "v": keys, "output": width}.items():
            parts[f"attn_{name}"] = _matrix("q4_k", rows, width)
        suffix = "_exps" * bool(stack)
        for name in ("gate", "up"):
            parts[f"ffn_{name}{suffix}"] = _matrix("q4_k", *stack, model.hidden, width)
        parts[f"ffn_down{suffix}"] = _matrix("q6_k" if layer % 2 else "q4_k", *stack, width, model.hidden)
        if stack:
            parts["ffn_gate_inp"] = _RANDOM.standard_normal((model.experts, width), np.float32) * width**-0.5
        found |= {f"blk.{layer}.{name}": tensor for name, tensor in parts.items()}
    return {f"{name}.weight": tensor for name, tensor in found.items()}


def metadata(model: Model) -> dict[str, Any]:
    sizes = {
        "block_count": model.layers,
        "context_length": 8192,
        "embedding_length": model.width,
        "feed_forward_length": model.hidden,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e5,
    }
    if model.experts:
        sizes |= {"expert_count": model.experts, "expert_used_count": model.used}
    words = model.vocabulary - 259
    tokenizer = {
        "model": "llama",
        "tokens": [
            "<unk>",
            "<s>",
            "</s>",
            *(f"<0x{n:02X}>" for n in range(256)),
            *map("w{}".format, range(words)),
        ],
        "scores": np.zeros(model.vocabulary, np.float32),
        "token_type": [2, 3, 3] + [6] * 256 + [1] * words,
    }
    return {
        "general.architecture": "llama",
        **{f"llama.{key}": value for key, value in sizes.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("out")
    arguments = parser.parse_args()
    model = MODELS[arguments.name]
    qbench.save_gguf(arguments.out, tensors(model), metadata(model))
