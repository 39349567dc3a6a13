"""Mistral 3's text model, which scales its queries up with the position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families import rope
from qbench._families.llama import Mistral
from qbench._families.settings import Config, ConfigKeys, MetadataKeys

_BETA = "llama_4_scaling_beta"


class Mistral3(Mistral):
    architecture, model_type = "mistral3", "ministral3"
    yarn: ClassVar = {**rope.YARN_DEFAULTS, "mscale": 1.0, "mscale_all_dim": None}
    config_defaults: ClassVar = {
        **Mistral.config_defaults,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "max_position_embeddings": 262144,
    }

    def claims(self, keys: MetadataKeys) -> bool:
        return not keys.size("expert_count", 0, least=0)

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        found = super().from_file(keys, config, tensors)["rope_parameters"]
        original = keys.size("rope.scaling.original_context_length", config["max_position_embeddings"])
        beta = keys.number("attention.temperature_scale", 0)
        if beta and found.get(rope.ORIGINAL_CONTEXT, original) != original:
            raise keys.refusal("attention.temperature_scale", "0 in a file with RoPE divisors")
        return {"rope_parameters": {rope.ORIGINAL_CONTEXT: original, **found, _BETA: beta}}

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        given = ConfigKeys(keys.object("rope_parameters"))
        return super().from_checkpoint(keys, config) | {
            _BETA: given.number(_BETA) if given.get(_BETA) else None,
            "period": given.size(rope.ORIGINAL_CONTEXT),
        }

    def to_file(self, config: Config) -> dict[str, Any]:
        return super().to_file(config) | {
            "attention.temperature_scale": config[_BETA],
            "rope.scaling.original_context_length": config["period"],
        }


FAMILIES = (Mistral3(),)
