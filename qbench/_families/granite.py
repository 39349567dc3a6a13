"""Granite, a Llama with four multipliers, and its mixture of experts. Granite 4 converts to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families.family import FULL
from qbench._families.llama import ATTENTION_BIASES, EXPERTS, Llama
from qbench._families.parts import Part, mixture
from qbench._families.settings import Config, MetadataKeys, Setting


class Granite(Llama):
    architecture = model_type = "granite"
    foreign: ClassVar[tuple[str, ...]] = ("granitemoehybrid",)
    renames: ClassVar[Mapping[str, str]] = {
        r"shared_mlp\.input_linear": "mlp.gate_up_proj",
        r"shared_mlp\.output_linear": "mlp.down_proj",
    }
    settings: ClassVar[tuple[Setting, ...]] = (
        *Llama.settings,
        Setting("attention.scale", "attention_multiplier", float, 0, config_default=1),
        Setting("embedding_scale", "embedding_multiplier", float, 1),
        Setting("residual_scale", "residual_multiplier", float, 1),
        Setting("logit_scale", "logits_scaling", float, 1),
    )
    # Granite 4's files without any Mamba layer have these too.
    idle_keys = r"ssm\..*|expert_shared_feed_forward_length|deepstack_mapping"

    def as_own(self, given: Config) -> Config:
        """Without Mamba layers and experts, Granite 4 is a Granite whose MLP is called a shared expert."""
        kinds = given.get("layer_types") or given.get("layers_block_type")
        if not isinstance(kinds, list) or any(kind not in ("attention", FULL) for kind in kinds):
            raise ValueError("this Granite 4 has Mamba layers, which qbench does not run")
        if given.get("num_local_experts", 8):
            raise ValueError("this Granite 4 has experts beside a shared one, which qbench does not run")
        if given.get("position_embedding_type") != "rope":
            raise ValueError("qbench runs Granite 4 only with the position_embedding_type rope")
        return given | {"intermediate_size": given.get("shared_intermediate_size", 1024), "mlp_bias": False}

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
    foreign = ()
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
