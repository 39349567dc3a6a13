"""A Hugging Face config.json of Llama or Qwen, as GGUF's metadata and the tensors that it calls for."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_FAMILIES = ("llama", "qwen2", "qwen3")
# llama.cpp assumes these YaRN settings.
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_YARN_UNSUPPORTED = ("attention_factor", "mscale", "mscale_all_dim")


@dataclass(frozen=True)
class Weight:
    name: str
    stored_name: str  # in the checkpoint, without "model."
    shape: tuple[int, ...]
    # Llama's rotary embedding pairs the two halves of a head in transformers, and neighbours in GGUF.
    interleave: bool = False


class Architecture:
    def __init__(self, config: dict[str, Any]) -> None:
        _check_supported(config)
        self._config = config
        self.family = config["model_type"]
        self.layers = _count(config, "num_hidden_layers")
        self.width = _count(config, "hidden_size")
        self.ffn_width = _count(config, "intermediate_size")
        self.vocabulary = _count(config, "vocab_size")
        self.heads = _count(config, "num_attention_heads")
        self.kv_heads = _count(config, "num_key_value_heads", self.heads)
        self.head = _count(config, "head_dim", 128 if self.family == "qwen3" else self.width // self.heads)
        if self.head % 2:
            raise ValueError(f"rotary embeddings need heads of an even width, not {self.head}")
        self.context = _count(config, "max_position_embeddings", 2048 if self.family == "llama" else 32768)
        self.tied = bool(config.get("tie_word_embeddings"))
        self._rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(self._rope, dict):
            raise ValueError(f"the rope settings must be an object, not {self._rope!r:.40}")
        self._rope_type = self._rope.get("rope_type") or self._rope.get("type") or "default"
        self._rope_base = _number(self._rope, "rope_theta", _number(config, "rope_theta", 10000.0))
        self.metadata = self._metadata()
        self.rope_factors = self._llama3_factors() if self._rope_type == "llama3" else None

    def weights(self) -> list[Weight]:
        """All but the output layer, which may be the embedding."""
        found = [Weight("token_embd.weight", "embed_tokens.weight", (self.vocabulary, self.width))]
        for layer in range(self.layers):
            found += self._layer(f"blk.{layer}", f"layers.{layer}")
        return [*found, Weight("output_norm.weight", "norm.weight", (self.width,))]

    def output(self) -> Weight:
        return Weight("output.weight", "lm_head.weight", (self.vocabulary, self.width))

    def _layer(self, prefix: str, stored_prefix: str) -> list[Weight]:
        width, queries, keys = self.width, self.heads * self.head, self.kv_heads * self.head
        llama = self.family == "llama"
        output_bias = llama and bool(self._config.get("attention_bias"))
        qkv_bias = output_bias or self.family == "qwen2"
        ffn_bias = llama and bool(self._config.get("mlp_bias"))
        parts: list[tuple[str, str, tuple[int, ...], bool]] = [
            ("attn_norm", "input_layernorm", (width,), False),
            ("attn_q", "self_attn.q_proj", (queries, width), qkv_bias),
            ("attn_k", "self_attn.k_proj", (keys, width), qkv_bias),
            ("attn_v", "self_attn.v_proj", (keys, width), qkv_bias),
            ("attn_output", "self_attn.o_proj", (width, queries), output_bias),
            ("ffn_norm", "post_attention_layernorm", (width,), False),
            ("ffn_gate", "mlp.gate_proj", (self.ffn_width, width), ffn_bias),
            ("ffn_up", "mlp.up_proj", (self.ffn_width, width), ffn_bias),
            ("ffn_down", "mlp.down_proj", (width, self.ffn_width), ffn_bias),
        ]
        if self.family == "qwen3":
            parts += [(f"attn_{side}_norm", f"self_attn.{side}_norm", (self.head,), False) for side in "qk"]
        return [
            Weight(
                f"{prefix}.{name}.{kind}",
                f"{stored_prefix}.{stored}.{kind}",
                shape if kind == "weight" else shape[:1],
                interleave=llama and name in ("attn_q", "attn_k"),
            )
            for name, stored, shape, has_bias in parts
            for kind in (("weight", "bias") if has_bias else ("weight",))
        ]

    def _metadata(self) -> dict[str, Any]:
        values = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": _number(self._config, "rms_norm_eps", 1e-6),
            "rope.dimension_count": self.head,
            "rope.freq_base": self._rope_base,
            **self._rope_scaling(),
        }
        return {f"{self.family}.{key}": value for key, value in values.items()}

    def _rope_scaling(self) -> dict[str, Any]:
        kind, rope = self._rope_type, self._rope
        if _number(rope, "partial_rotary_factor", _number(self._config, "partial_rotary_factor", 1.0)) != 1:
            raise ValueError("a partial_rotary_factor other than 1 is not supported")
        if kind == "default" or (kind, self.family) == ("llama3", "llama"):
            return {}
        if kind not in ("linear", "yarn"):
            raise ValueError(f"GGUF cannot express {kind!r} rope scaling for {self.family}")
        values = {"rope.scaling.type": kind, "rope.scaling.factor": _number(rope, "factor")}
        if kind == "yarn":
            for key in (*_YARN_DEFAULTS, *_YARN_UNSUPPORTED):
                if rope.get(key) not in (None, _YARN_DEFAULTS.get(key)):
                    raise ValueError(f"YaRN rope scaling with its own {key} is not supported")
            original = _count(rope, "original_max_position_embeddings", self.context)
            values["rope.scaling.original_context_length"] = original
        return values

    def _llama3_factors(self) -> np.ndarray:
        """What each frequency is divided by: 1 if it is fast, `factor` if it is slow, and a blend between."""
        low, high = (_number(self._rope, f"{end}_freq_factor") for end in ("low", "high"))
        if high <= low:
            raise ValueError("the rope's high_freq_factor must be above its low_freq_factor")
        frequencies = self._rope_base ** -(np.arange(0, self.head, 2) / self.head)
        turns = frequencies * _count(self._rope, "original_max_position_embeddings", self.context) / math.tau
        fast = np.clip((turns - low) / (high - low), 0, 1)
        return (1 / (fast + (1 - fast) / _number(self._rope, "factor"))).astype(np.float32)


def _check_supported(config: dict[str, Any]) -> None:
    if (family := config.get("model_type")) not in _FAMILIES:
        raise ValueError(
            f"the model type is {family!r}, and qbench converts {', '.join(_FAMILIES)}. Convert other models "
            "to a float GGUF file with llama.cpp's convert_hf_to_gguf.py, and quantize that"
        )
    if config.get("quantization_config"):
        raise ValueError(
            "the model is quantized already (it has a quantization_config); use its float original"
        )
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(f"GGUF's {family} has the activation silu, not {activation!r}")
    if config.get("use_sliding_window"):
        raise ValueError(f"GGUF's {family} has no sliding window, which this model uses")


def _number(settings: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if settings.get(key) is None else settings[key]
    if value is None:
        raise ValueError(f"{key} is missing")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
        raise ValueError(f"{key} must be a positive number, not {value!r:.40}")
    return float(value)


def _count(settings: dict[str, Any], key: str, default: int | None = None) -> int:
    value = _number(settings, key, default)
    if not value.is_integer() or value >= 1 << 31:
        raise ValueError(f"{key} must be a whole number below 2^31, not {value:g}")
    return int(value)
