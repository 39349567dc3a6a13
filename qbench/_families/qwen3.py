"""Qwen 3, which normalizes each head's queries and keys, and its mixture of experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families.llama import ATTENTION_BIASES
from qbench._families.parts import Part, head_norms, mixture
from qbench._families.qwen2 import Qwen
from qbench._families.settings import Config, Setting

EXPERTS = (
    Setting("expert_count", "num_experts"),
    Setting("expert_used_count", "num_experts_per_tok"),
    Setting(
        "expert_feed_forward_length",
        "moe_intermediate_size",
        default=lambda config: config.get("intermediate_size", 0) // config["num_experts_per_tok"] or None,
    ),
)


def experts(config: Config) -> list[Part]:
    sizes = (config[name] for name in ("num_experts", "hidden_size", "moe_intermediate_size"))
    return mixture("mlp.gate", "mlp.experts", *sizes)


class Qwen3(Qwen):
    architecture = model_type = "qwen3"
    foreign: ClassVar[tuple[str, ...]] = ("qwen3_vl_text",)
    vl_defaults: ClassVar = {"rope_theta": 5e5, "max_position_embeddings": 128000}
    biases = ATTENTION_BIASES
    config_defaults: ClassVar[Mapping[str, Any]] = {**Qwen.config_defaults, "head_dim": 128}

    def attention(self, config: Config) -> list[Part]:
        return [*super().attention(config), *head_norms(config["head_dim"])]


class Qwen3Moe(Qwen3):
    architecture, model_type, has_experts = "qwen3moe", "qwen3_moe", True
    foreign = ()
    settings = (*Qwen3.settings, *EXPERTS)
    fixed: ClassVar = {"norm_topk_prob": True, "decoder_sparse_step": 1}
    config_defaults: ClassVar = {**Qwen.config_defaults, "norm_topk_prob": False}
    idle_keys = "expert_shared_feed_forward_length"

    def mlp(self, config: Config) -> list[Part]:
        return experts(config)


FAMILIES = (Qwen3(), Qwen3Moe())
