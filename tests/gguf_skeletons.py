"""Models with real names and settings but two rows a matrix, which is all that llama-quantize looks at."""

import collections
import zlib

import numpy as np

# family, layers, queries per key, columns, experts, tied, fused attention
SKELETONS = {
    "llama3": ("llama", 32, 4, 256, 0, False, False),
    "llama2": ("llama", 22, 1, 256, 0, False, False),
    "smollm": ("llama", 30, 3, 288, 0, True, False),
    "qwen3": ("qwen3", 28, 2, 256, 0, True, False),
    "70b": ("llama", 80, 8, 256, 0, False, False),
    "mixtral": ("llama", 16, 4, 256, 8, False, False),
    "shared_expert": ("llama", 24, 1, 256, 4, False, False),
    "phi3": ("phi3", 16, 1, 256, 0, False, True),
}


def skeleton(build):
    family, layers, sharing, cols, experts, tied, fused = SKELETONS[build]
    matrix = np.zeros((2, cols), np.float32)
    parts = {"attn_norm": matrix[0], "attn_output": matrix}
    parts |= dict.fromkeys(["attn_qkv"] if fused else ["attn_q", "attn_k", "attn_v"], matrix)
    for name in ("ffn_gate", "ffn_up", "ffn_down"):
        parts |= (
            {f"{name}_exps": np.stack([matrix] * experts), "ffn_gate_inp": matrix}
            if experts
            else {name: matrix}
        )
    if build == "shared_expert":
        parts |= dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"), matrix)
    tensors = dict.fromkeys(["token_embd.weight"] + ["output.weight"] * (not tied), matrix)
    tensors |= {f"blk.{layer}.{name}.weight": part for layer in range(layers) for name, part in parts.items()}
    settings = {
        "block_count": layers,
        "context_length": 128,
        "embedding_length": 64 * sharing,
        "feed_forward_length": cols,
        "attention.head_count": 2 * sharing,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "expert_count": experts,
        "expert_used_count": min(experts, 2),
        "vocab_size": 2,
    }
    return tensors, {"general.architecture": family} | {
        f"{family}.{key}": one for key, one in settings.items()
    }


def summary(types):
    """How many tensors have each type, and a checksum of which ones."""
    counts = " ".join(
        f"{name}:{count}" for name, count in sorted(collections.Counter(types.values()).items())
    )
    return f"{counts} {zlib.crc32(repr(sorted(types.items())).encode()):08x}"
