"""From GGUF metadata to the arguments of a transformers config.

transformers can do this itself, but it takes seconds over a vocabulary, and it drops Qwen 3's head size and
all RoPE scaling, which gives a model that runs and is wrong.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

# By `general.architecture` and whether there are experts: transformers' model type.
_MODEL_TYPES = {
    ("llama", False): "llama",
    ("llama", True): "mixtral",
    ("qwen2", False): "qwen2",
    ("qwen3", False): "qwen3",
    ("qwen3moe", True): "qwen3_moe",
}
# Chat models end a turn with one of these, and a file seldom lists them all.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>")
_CONTROL = 3  # in tokenizer.ggml.token_type
_LARGEST_SIZE = 1 << 24


class _Keys:
    """An architecture's own metadata, checked as it is read."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._metadata, self._prefix = metadata, f"{architecture}."

    def get(self, key: str, default: Any = None) -> Any:
        value = self._metadata.get(self._prefix + key, default)
        if value is None:
            raise ValueError(f"its metadata lacks {self._prefix}{key}")
        return value.item() if isinstance(value, np.generic) else value

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= _LARGEST_SIZE:
            raise self.refusal(key, f"an integer from {least} to {_LARGEST_SIZE}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.refusal(key, "a finite number that is not negative")
        return float(value)

    def refusal(self, key: str, wanted: str) -> ValueError:
        return ValueError(f"{self._prefix}{key} must be {wanted}, not {self.get(key, 'absent')!r:.40}")


def config_arguments(metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """For `AutoConfig.for_model`, given the file's metadata and the shape of each of its tensors."""
    architecture = metadata.get("general.architecture")
    known = dict.fromkeys(name for name, _ in _MODEL_TYPES)
    if not isinstance(architecture, str) or architecture not in known:
        found = "names no architecture" if architecture is None else f"is a {architecture!r:.40} model"
        raise ValueError(f"it {found}, and qbench runs {', '.join(known)}")
    if "prism.hadamard.version" in metadata:
        raise ValueError("its weights need a Hadamard transform (prism.hadamard), which qbench cannot apply")
    keys = _Keys(metadata, architecture)
    experts = keys.size("expert_count", 0, least=0)
    if (architecture, bool(experts)) not in _MODEL_TYPES:
        raise keys.refusal("expert_count", "0" if experts else "positive")
    if len(embedding := shapes.get("token_embd.weight", ())) != 2:
        raise ValueError("it lacks the matrix 'token_embd.weight'")
    if (layers := keys.size("block_count")) > len(shapes):
        raise keys.refusal("block_count", f"within the reach of its {len(shapes)} tensors")

    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", width // heads)
    if heads % (kv_heads := keys.size("attention.head_count_kv", heads)):
        raise keys.refusal("attention.head_count_kv", f"a divisor of the {heads} heads")
    if head_size % 2:
        raise ValueError(f"RoPE needs an even head size, not {head_size}")
    for key in ("attention.value_length", "rope.dimension_count"):
        if keys.size(key, head_size) != head_size:
            raise keys.refusal(key, f"the head size, {head_size}")
    arguments = {
        "model_type": _MODEL_TYPES[architecture, bool(experts)],
        "vocab_size": embedding[0],
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "intermediate_size": keys.size("feed_forward_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.size("context_length"),
        "rope_parameters": _rope(keys),
        "tie_word_embeddings": "output.weight" not in shapes,
        **_special_tokens(metadata, embedding[0]),
    }
    if experts:
        arguments |= _mixture(keys, architecture, experts)
    return arguments


def _mixture(keys: _Keys, architecture: str, experts: int) -> dict[str, Any]:
    if (used := keys.size("expert_used_count")) > experts:
        raise keys.refusal("expert_used_count", f"at most {experts}")
    if keys.number("expert_weights_scale", 0) not in (0, 1):
        raise keys.refusal("expert_weights_scale", "1")
    if architecture == "llama":
        return {"num_local_experts": experts, "num_experts_per_tok": used}
    return {
        "num_experts": experts,
        "num_experts_per_tok": used,
        "moe_intermediate_size": keys.size(
            "expert_feed_forward_length", keys.size("feed_forward_length") // used
        ),
        "norm_topk_prob": True,
    }


def _rope(keys: _Keys) -> dict[str, Any]:
    if (base := keys.number("rope.freq_base", 10000)) <= 1:
        raise keys.refusal("rope.freq_base", "above 1")
    kind = keys.get("rope.scaling.type", "linear")
    if not isinstance(kind, str) or kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", "none, linear or yarn")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0))
    if kind == "none" or factor in (0, 1):
        return {"rope_type": "default", "rope_theta": base}
    rope = {"rope_type": kind, "rope_theta": base, "factor": factor}
    if kind == "yarn":
        original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
        rope["original_max_position_embeddings"] = original
    return rope


def rope_attention_factor(metadata: Mapping[str, Any]) -> float:
    """What multiplies the sines and cosines, on top of YaRN's own factor."""
    return _Keys(metadata, metadata["general.architecture"]).number("rope.scaling.attn_factor", 1)


def _special_tokens(metadata: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    def token(kind: str) -> int | None:
        number = metadata.get(f"tokenizer.ggml.{kind}_token_id")
        return int(number) if isinstance(number, int | np.integer) and 0 <= number < vocabulary else None

    ends = [token(kind) for kind in ("eos", "eot", "eom")]
    tokens, kinds = (metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    if isinstance(tokens, list) and isinstance(kinds, np.ndarray):
        controls = np.flatnonzero(kinds[: min(len(tokens), vocabulary)] == _CONTROL).tolist()
        ends += [at for at in controls if isinstance(tokens[at], str) and tokens[at] in _END_TOKENS]
    found = [number for number in dict.fromkeys(ends) if number is not None]
    return {
        "bos_token_id": token("bos"),
        "eos_token_id": found if len(found) > 1 else next(iter(found), None),
        "pad_token_id": token("padding"),
    }
