"""Phi-3 and Phi-4, with fused projections and perhaps LongRoPE. llama.cpp does not apply their window."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families import rope
from qbench._families.family import WINDOW, Family
from qbench._families.parts import Part
from qbench._families.settings import Config, MetadataKeys


class Phi3(Family):
    architecture = model_type = "phi3"
    rope_types, has_partial_rope = ("default", "longrope"), True
    settings = (*Family.settings, WINDOW)
    config_defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        rope.ORIGINAL_CONTEXT: 4096,
    }

    def attention(self, config: Config) -> list[Part]:
        norm, *projections, output = super().attention(config)
        shape = (sum(part.shape[0] for part in projections), config["hidden_size"])
        return [norm, Part("attn_qkv", "self_attn.qkv_proj", shape), output]

    def mlp(self, config: Config) -> list[Part]:
        shape = (2 * config["intermediate_size"], config["hidden_size"])
        return [Part("ffn_up", "mlp.gate_up_proj", shape), super().mlp(config)[-1]]

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        found = super().from_file(keys, config, tensors)
        # `generate` fills the cache anew when a text grows past this.
        original = found["rope_parameters"].get(rope.ORIGINAL_CONTEXT, config["max_position_embeddings"])
        return found | {rope.ORIGINAL_CONTEXT: original}


FAMILIES = (Phi3(),)
