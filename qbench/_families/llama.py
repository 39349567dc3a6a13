"""Llama and the likes of it, such as SmolLM. GGUF counts Mistral and Mixtral as Llamas too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families import rope
from qbench._families.family import (
    FULL,
    SLIDING,
    WINDOW,
    WINDOW_PATTERN,
    Family,
    windows_in_file,
    windows_to_file,
)
from qbench._families.parts import Part, changed, mixture
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting

ATTENTION_BIASES = {"attention_bias": "attn_q attn_k attn_v attn_output"}
EXPERTS = (Setting("expert_count", "num_local_experts"), Setting("expert_used_count", "num_experts_per_tok"))


class Llama(Family):
    architecture = model_type = "llama"
    rope_types: ClassVar[tuple[str, ...]] = (*Family.rope_types, "llama3")
    biases: ClassVar[Mapping[str, str]] = {**ATTENTION_BIASES, "mlp_bias": "ffn_gate ffn_up ffn_down"}
    config_defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    inner_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }

    def attention(self, config: Config) -> list[Part]:
        return changed(super().attention(config), "attn_q attn_k", row_order=rope.neighbours_to_halves)


class Mistral(Llama):
    """A Llama with a sliding window, which llama.cpp does not apply."""

    model_type = "mistral"
    settings: ClassVar[tuple[Setting, ...]] = (*Llama.settings, WINDOW)
    biases: ClassVar[Mapping[str, str]] = {}
    config_defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    inner_defaults: ClassVar[Mapping[str, Any]] = {**Llama.inner_defaults, "intermediate_size": 14336}

    def claims(self, keys: MetadataKeys) -> bool:
        return super().claims(keys) and (self.has_experts or bool(keys.get(WINDOW.key, 0)))


class Ministral(Mistral):
    """A Mistral in which only some layers have the window."""

    model_type = "ministral"

    def claims(self, keys: MetadataKeys) -> bool:
        return super().claims(keys) and WINDOW_PATTERN in keys

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        kinds = windows_in_file(keys, config["num_hidden_layers"], 0)
        return super().from_file(keys, config, tensors) | {"layer_types": kinds}

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        kinds = keys.layer_types([SLIDING] * config["num_hidden_layers"], SLIDING, FULL)
        window = config["sliding_window"] if SLIDING in kinds else None
        return super().from_checkpoint(keys, config) | {"layer_types": kinds, "sliding_window": window}

    def to_file(self, config: Config) -> dict[str, Any]:
        return super().to_file(config) | (windows_to_file(config) if config["sliding_window"] else {})


class Mixtral(Mistral):
    model_type, has_experts = "mixtral", True
    settings = (*Mistral.settings, *EXPERTS)
    config_defaults: ClassVar = {
        **Mistral.config_defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    }
    renames: ClassVar = {"block_sparse_moe": "mlp"}

    def mlp(self, config: Config) -> list[Part]:
        sizes = (config[name] for name in ("num_local_experts", "hidden_size", "intermediate_size"))
        return mixture("mlp.gate", "mlp.experts", *sizes)


FAMILIES = (Ministral(), Mistral(), Mixtral(), Llama())
