"""Qwen 3's mixture of experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qbench._families.family import Part, mixture
from qbench._families.qwen3 import Qwen3
from qbench._families.settings import Config, Setting


class Qwen3Moe(Qwen3):
    architecture, model_type, has_experts = "qwen3moe", "qwen3_moe", True
    settings = (
        *Qwen3.settings,
        Setting("expert_count", "num_experts"),
        Setting("expert_used_count", "num_experts_per_tok"),
        Setting(
            "expert_feed_forward_length",
            "moe_intermediate_size",
            default=lambda config: config["intermediate_size"] // config["num_experts_per_tok"],
        ),
    )

    def feed_forward(self, config: Config) -> list[Part]:
        return mixture(config, config["num_experts"], config["moe_intermediate_size"])

    def config_from_file(self, metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Config:
        return super().config_from_file(metadata, shapes) | {
            "norm_topk_prob": True
        }  # as llama.cpp always does


FAMILY = Qwen3Moe()
