"""Granite, a Llama with four multipliers, and its mixture of experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families.llama import ATTENTION_BIASES, EXPERTS, Llama
from qbench._families.parts import Part, mixture
from qbench._families.settings import Config, MetadataKeys, Setting


class Granite(Llama):
    architecture = model_type = "granite"
    settings: ClassVar[tuple[Setting, ...]] = (
        *Llama.settings,
        Setting("attention.scale", "attention_multiplier", float, 0, config_default=1),
        Setting("embedding_scale", "embedding_multiplier", float, 1),
        Setting("residual_scale", "residual_multiplier", float, 1),
        Setting("logit_scale", "logits_scaling", float, 1),
    )
    # Granite 4's files without any Mamba layer have these too.
    idle_keys = r"ssm\..*|expert_shared_feed_forward_length|deepstack_mapping"

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        keys.expect("rope.scaling.finetuned", True, "as in a model with RoPE")
        # Zero stands for the usual value.
        usual = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
        usual["attention_multiplier"] = config["head_dim"] ** -0.5
        return super().from_file(keys, config, tensors) | {
            name: config[name] or usual[name] for name in usual
        }


class GraniteMoe(Granite):
    architecture, model_type, has_experts = "granitemoe", "granitemoe", True
    settings = (*Granite.settings, *EXPERTS)
    biases = ATTENTION_BIASES
    renames: ClassVar = {
        r"input_linear\.weight": "experts.gate_up_proj",
        r"output_linear\.weight": "experts.down_proj",
        r"router\.layer": "router",
    }

    def mlp(self, config: Config) -> list[Part]:
        sizes = (config[name] for name in ("num_local_experts", "hidden_size", "intermediate_size"))
        return mixture("block_sparse_moe.router", "block_sparse_moe.experts", *sizes)


FAMILIES = (Granite(), GraniteMoe())
