"""Llama, and the likes of it such as Mistral and SmolLM."""

from __future__ import annotations

from typing import ClassVar

from qbench._families import rope
from qbench._families.family import Family, Part, changed
from qbench._families.settings import Config


class Llama(Family):
    architecture = model_type = "llama"
    relatives: ClassVar[tuple[str, ...]] = ("mistral",)
    rope_types = (*Family.rope_types, "llama3")
    flags = ("attention_bias", "mlp_bias")
    config_defaults: ClassVar = {"max_position_embeddings": 2048}

    def attention(self, config: Config) -> list[Part]:
        parts = changed(super().attention(config), "attn_q attn_k", row_order=rope.neighbours_to_halves)
        return changed(
            parts, "attn_q attn_k attn_v attn_output", has_bias=config.get("attention_bias", False)
        )

    def feed_forward(self, config: Config) -> list[Part]:
        return changed(
            super().feed_forward(config), "ffn_gate ffn_up ffn_down", has_bias=config.get("mlp_bias", False)
        )


FAMILY = Llama()
