"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families import rope
from qbench._families.family import FULL, SLIDING, WINDOW, Family, every, windows_in_file, windows_to_file
from qbench._families.llama import EXPERTS
from qbench._families.parts import Part, changed, mixture
from qbench._families.settings import Config, ConfigKeys, MetadataKeys


class GptOss(Family):
    architecture, model_type, has_experts = "gpt-oss", "gpt_oss", True
    settings = (*Family.settings, *EXPERTS, WINDOW)
    # The model was trained so. llama.cpp rounds the ends of YaRN's ramp whatever the file says.
    yarn: ClassVar = {**rope.YARN_DEFAULTS, "truncate": False}
    fixed: ClassVar = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "attention_bias": True}
    config_defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            rope.ORIGINAL_CONTEXT: 4096,
        },
        "sliding_window": 128,
    }
    interleaves_experts = True
    pairings = ()  # each head has a sink

    def attention(self, config: Config) -> list[Part]:
        return [
            *changed(super().attention(config), "attn_q attn_k attn_v attn_output", has_bias=True),
            Part("attn_sinks", "self_attn", (config["num_attention_heads"],), attribute="sinks"),
        ]

    def feed_forward(self, config: Config) -> list[Part]:
        return changed(super().feed_forward(config), "ffn_norm", stem="post_attention_norm")

    def mlp(self, config: Config) -> list[Part]:
        sizes = (config[name] for name in ("num_local_experts", "hidden_size", "intermediate_size"))
        parts = mixture("mlp.router", "mlp.experts", *sizes)
        return changed(parts, " ".join(part.stem for part in parts), has_bias=True)

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        keys.size(WINDOW.key)
        keys.expect("rope.freq_base_swa", rope.base(keys, "rope.freq_base"), "the base of the other layers")
        return super().from_file(keys, config, tensors) | {
            "intermediate_size": keys.size("expert_feed_forward_length", config["intermediate_size"]),
            "layer_types": windows_in_file(keys, config["num_hidden_layers"], 2),
        }

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        if config["tie_word_embeddings"]:
            raise ValueError("GGUF's gpt-oss cannot tie its output layer to its embedding")
        kinds = keys.layer_types(every(2, config["num_hidden_layers"], SLIDING), SLIDING, FULL)
        return super().from_checkpoint(keys, config) | {"layer_types": kinds}

    def to_file(self, config: Config) -> dict[str, Any]:
        hidden = {"expert_feed_forward_length": config["intermediate_size"]}
        return super().to_file(config) | windows_to_file(config) | hidden


FAMILIES = (GptOss(),)
