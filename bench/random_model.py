"""Write a GGUF model of random weights, with the shapes and types of a real one.

python bench/random_model.py 135m OUT.gguf
"""

from __future__ import annotations

import argparse
import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import qbench
from qbench._families import mixes
from qbench.formats import _fitting

File = tuple[dict[str, Any], dict[str, Any]]  # tensors and metadata
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Model:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    format: str = "q4_k"
    wide_format: str = "q6_k"  # of the embedding, which is the output layer too, and of every other ffn_down
    experts: int = 0
    used: int = 0


LLAMAS = {
    "135m": Model(30, 576, 1536, 9, 3, 49152, "q4_0", "q8_0"),  # SmolLM2-135M
    "1b": Model(16, 2048, 8192, 32, 8, 128256, "q4_k", "q6_k"),  # Llama 3.2 1B
    "moe": Model(24, 1024, 512, 16, 8, 49152, "q4_k", "q6_k", experts=32, used=8),  # Granite 3 1B-A400M
}
LLAMAS["135m-f16"] = replace(LLAMAS["135m"], format="f16", wide_format="f16")
_POOL_ROWS = 1024  # rows are drawn from this many, since encoding them all would take minutes
_RANDOM = np.random.default_rng(0)


@functools.cache
def _pool(format: str, cols: int) -> Any:
    weights = _RANDOM.standard_normal((_POOL_ROWS, cols), np.float32) * cols**-0.5
    return weights.astype(np.float16) if format == "f16" else qbench.quantize(weights, format)


def _matrix(format: str, *shape: int) -> Any:
    return _pool(format, shape[-1])[_RANDOM.integers(_POOL_ROWS, size=shape[:-1])]


def tensors(model: Model) -> dict[str, Any]:
    width, norm = model.width, np.ones(model.width, np.float32)
    keys, stack = width // model.heads * model.kv_heads, (model.experts,) * bool(model.experts)
    found = {"token_embd": _matrix(model.wide_format, model.vocabulary, width), "output_norm": norm}
    for layer in range(model.layers):
        parts = {"attn_norm": norm, "ffn_norm": norm}
        for name, rows in {"q": width, "k": keys, "v": keys, "output": width}.items():
            parts[f"attn_{name}"] = _matrix(model.format, rows, width)
        suffix = "_exps" * bool(stack)
        for name in ("gate", "up"):
            parts[f"ffn_{name}{suffix}"] = _matrix(model.format, *stack, model.hidden, width)
        parts[f"ffn_down{suffix}"] = _matrix(
            model.wide_format if layer % 2 else model.format, *stack, width, model.hidden
        )
        if stack:
            parts["ffn_gate_inp"] = _RANDOM.standard_normal((model.experts, width), np.float32) * width**-0.5
        found |= {f"blk.{layer}.{name}": tensor for name, tensor in parts.items()}
    return {f"{name}.weight": tensor for name, tensor in found.items()}


def llama(model: Model) -> File:
    sizes = {"expert_count": model.experts, "expert_used_count": model.used} if model.experts else {}
    return tensors(model), metadata("llama", model, sizes)


def qwen3_5() -> File:
    """Qwen3.5-0.8B: three of four layers have the delta rule."""
    model, size, heads, state = Model(24, 1024, 3584, 8, 2, 248320), 256, 16, 128
    width, inner = model.width, heads * state
    attention = _attention(model, size) | {"attn_q": (2 * model.heads * size, width)}
    delta_rule = {
        "attn_qkv": (3 * inner, width),
        "attn_gate": (inner, width),
        "ssm_alpha": (heads, width),
        "ssm_beta": (heads, width),
        "ssm_conv1d": (3 * inner, 4),
        "ssm_norm": (state,),
        "ssm_out": (width, inner),
    }
    sizes = {
        "attention.key_length": size,
        "attention.value_length": size,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "ssm.conv_kernel": 4,
        "ssm.group_count": heads,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": heads,
    }
    mixers = [delta_rule if (layer + 1) % 4 else attention for layer in range(model.layers)]
    found = _in_q4_k_m(model, mixers, keys := metadata("qwen35", model, sizes))
    for layer in (layer for layer, mixer in enumerate(mixers) if mixer is delta_rule):
        found[f"blk.{layer}.ssm_a"] = -_RANDOM.random(heads, np.float32)
        found[f"blk.{layer}.ssm_dt.bias"] = np.full(heads, -2, np.float32)
    return found, keys


def gemma3() -> File:
    """Gemma 3 1B: five of six layers have a sliding window."""
    model, size = Model(26, 1152, 6912, 4, 1, 262144), 256
    sizes = {"attention.key_length": size, "attention.value_length": size, "attention.sliding_window": 512}
    layer = _attention(model, size) | dict.fromkeys(("ffn_norm", "post_ffw_norm"), (model.width,))
    return _in_q4_k_m(model, [layer] * model.layers, keys := metadata("gemma3", model, sizes)), keys


def _attention(model: Model, size: int) -> Shapes:
    return {
        "attn_q": (model.heads * size, model.width),
        "attn_output": (model.width, model.heads * size),
        **dict.fromkeys(("attn_k", "attn_v"), (model.kv_heads * size, model.width)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,)),
    }


def _in_q4_k_m(model: Model, layers: list[Shapes], keys: dict[str, Any]) -> dict[str, Any]:
    """`layers` have each one's shapes, but for those that both families share."""
    width = model.width
    shared: Shapes = {
        "ffn_down": (width, model.hidden),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (model.hidden, width)),
        **dict.fromkeys(("attn_norm", "post_attention_norm"), (width,)),
    }
    shapes: Shapes = {"token_embd.weight": (model.vocabulary, width), "output_norm.weight": (width,)}
    for number, own in enumerate(layers):
        shapes |= {f"blk.{number}.{name}.weight": shape for name, shape in (own | shared).items()}
    chooser = mixes.Chooser(mixes.MIXES["q4_k_m"], keys, list(shapes), imatrix=False)

    def tensor(name: str, shape: tuple[int, ...]) -> Any:
        if mixes.is_quantizable(name, shape):
            return _matrix(_fitting(chooser.type_for(name, shape[1]), shape[1]), *shape)
        return (
            np.ones(shape, np.float32) if len(shape) == 1 else _RANDOM.standard_normal(shape, np.float32) / 2
        )

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def metadata(architecture: str, model: Model, own: dict[str, Any]) -> dict[str, Any]:
    sizes = {
        "block_count": model.layers,
        "context_length": 8192,
        "embedding_length": model.width,
        "feed_forward_length": model.hidden,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e5,
        **own,
    }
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
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in sizes.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()},
    }


MODELS = {name: functools.partial(llama, model) for name, model in LLAMAS.items()}
MODELS |= {"qwen3.5": qwen3_5, "gemma3": gemma3}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("out")
    arguments = parser.parse_args()
    qbench.save_gguf(arguments.out, *MODELS[arguments.name]())
