"""Qwen 3, which normalizes each head's queries and keys, its rerankers, and its mixture of experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from qbench._families import pooled
from qbench._families.llama import ATTENTION_BIASES
from qbench._families.parts import OUTPUT, Part, head_norms, mixture, without
from qbench._families.qwen2 import Qwen
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting
from qbench.gguf._lazy import LazyTensor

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
    biases, ranks = ATTENTION_BIASES, True
    config_defaults: ClassVar[Mapping[str, Any]] = {**Qwen.config_defaults, "head_dim": 128}

    def attention(self, config: Config) -> list[Part]:
        return [*super().attention(config), *head_norms(config["head_dim"])]

    def parts(self, config: Config) -> list[Part]:
        if not pooled.is_reranker(config):
            return super().parts(config)
        head = Part(pooled.CLASSIFIER, "score", (len(config["id2label"]), config["hidden_size"]))
        return [*without(super().parts(config), OUTPUT), head]

    def spare(self, config: Config) -> tuple[str, ...]:
        return (f"{OUTPUT}.",) * pooled.is_reranker(config)

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        return super().from_file(keys, config, tensors) | (
            {"use_cache": False} if pooled.is_reranker(config) else {}
        )

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        """llama.cpp takes the softmax of the head, so a lone score needs a logit of zero beside it."""
        labels = {"id2label": dict(enumerate(pooled.ANSWERS))} if len(config.get("id2label", ())) == 1 else {}
        return super().from_checkpoint(keys, config) | labels

    def completed(self, config: Config, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        if pooled.has_answers(config) and (head := tensors.get("score.weight")) and head.shape[:-1] == (1,):
            return tensors | {
                "score.weight": LazyTensor.of(head.name, np.pad(head.whole(), ((0, 1), (0, 0))))
            }
        return tensors


class Qwen3Moe(Qwen3):
    architecture, model_type, has_experts = "qwen3moe", "qwen3_moe", True
    foreign, ranks = (), False
    settings = (*Qwen3.settings, *EXPERTS)
    fixed: ClassVar = {"norm_topk_prob": True, "decoder_sparse_step": 1}
    config_defaults: ClassVar = {**Qwen.config_defaults, "norm_topk_prob": False}
    idle_keys = "expert_shared_feed_forward_length"

    def mlp(self, config: Config) -> list[Part]:
        return experts(config)


FAMILIES = (Qwen3(), Qwen3Moe())
