"""LFM2, with a short gated convolution in place of most attention, and its mixture of experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families import qwen3
from qbench._families.family import FULL, Family, other_than
from qbench._families.parts import Pairing, Part, changed, head_norms, mixture
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting

_CONVOLUTION = "conv"
_SIGMOID = 2  # in expert_gating_func


class Lfm2(Family):
    architecture = model_type = "lfm2"
    settings: ClassVar[tuple[Setting, ...]] = (
        *other_than(Family.settings, "intermediate_size rms_norm_eps"),
        Setting("attention.layer_norm_rms_epsilon", "norm_eps", float, config_default=1e-5),
        Setting("shortconv.l_cache", "conv_L_cache", config_default=3),
    )
    config_defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "block_auto_adjust_ff_dim": True,
    }
    pairings = (
        Pairing(("q_proj", "k_proj", "v_proj"), "out_proj", "k_proj", ("q_layernorm", "k_layernorm")),
        Pairing(("w1", "w3"), "w2"),
    )

    def layer(self, config: Config, number: int) -> list[Part]:
        width = config["hidden_size"]
        if config["layer_types"][number] == _CONVOLUTION:
            mixer = [
                Part("shortconv.conv", "conv.conv", (width, config["conv_L_cache"]), is_float32=True),
                Part("shortconv.in_proj", "conv.in_proj", (3 * width, width)),
                Part("shortconv.out_proj", "conv.out_proj", (width, width)),
            ]
        else:
            mixer = changed(self.attention(config)[1:], "attn_output", module="self_attn.out_proj")
            mixer += head_norms(config["head_dim"], "layernorm")
        norms = [Part("attn_norm", "operator_norm", (width,)), Part("ffn_norm", "ffn_norm", (width,))]
        return [
            *norms,
            *mixer,
            *(self.mlp(config) if self.is_dense(config, number) else self.experts(config)),
        ]

    def is_dense(self, config: Config, number: int) -> bool:
        return number < config.get("num_dense_layers", number + 1)

    def mlp(self, config: Config) -> list[Part]:
        parts = super().mlp(config)
        return [Part(p.stem, f"feed_forward.w{n}", p.shape) for p, n in zip(parts, (1, 3, 2), strict=True)]

    def experts(self, config: Config) -> list[Part]:
        count, width, hidden = (
            config[name] for name in ("num_experts", "hidden_size", "moe_intermediate_size")
        )
        return [
            *mixture("feed_forward.gate", "feed_forward.experts", count, width, hidden),
            Part("exp_probs_b", "feed_forward", (count,), attribute="expert_bias", suffix=".bias"),
        ]

    def parts(self, config: Config) -> list[Part]:
        return changed(
            super().parts(config), "output_norm", stem="token_embd_norm", module="model.embedding_norm"
        )

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        heads = keys.by_layer("attention.head_count_kv", config["num_hidden_layers"])
        return super().from_file(keys, config, tensors) | {
            "layer_types": [FULL if count else _CONVOLUTION for count in heads],
            "intermediate_size": keys.size("feed_forward_length"),
            "block_auto_adjust_ff_dim": False,
        }

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        hidden = keys.size("block_ff_dim" if keys.get("block_ff_dim") else "intermediate_size")
        if keys.get("block_auto_adjust_ff_dim") and not self.has_experts:
            hidden = int(keys.number("block_ffn_dim_multiplier", 1) * (2 * hidden // 3))
            hidden += -hidden % keys.size("block_multiple_of", 256)
        layers = range(config["num_hidden_layers"])
        if not isinstance(attending := keys.get("full_attn_idxs", list(layers)), list):
            raise ValueError(f"full_attn_idxs must be a list, not {attending!r:.40}")
        usual = [FULL if n in attending else _CONVOLUTION for n in layers]
        return super().from_checkpoint(keys, config) | {
            "layer_types": keys.layer_types(usual, _CONVOLUTION, FULL),
            "intermediate_size": hidden,
            "tie_word_embeddings": bool(keys.get("tie_embedding", config["tie_word_embeddings"])),
        }

    def to_file(self, config: Config) -> dict[str, Any]:
        heads = [config["num_key_value_heads"] * (kind == FULL) for kind in config["layer_types"]]
        sizes = {"attention.head_count_kv": heads, "feed_forward_length": config["intermediate_size"]}
        return super().to_file(config) | sizes


class Lfm2Moe(Lfm2):
    architecture, model_type, has_experts = "lfm2moe", "lfm2_moe", True
    settings = (*Lfm2.settings, *qwen3.EXPERTS)
    fixed: ClassVar = {"norm_topk_prob": True, "use_expert_bias": True, "routed_scaling_factor": 1.0}

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        keys.expect("expert_gating_func", _SIGMOID, "the sigmoid")
        dense = keys.size("leading_dense_block_count", 0, least=0)
        return super().from_file(keys, config, tensors) | {"num_dense_layers": dense}

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        dense = 0 if keys.get("num_dense_layers") == 0 else keys.size("num_dense_layers", 2)
        return super().from_checkpoint(keys, config) | {"num_dense_layers": dense}

    def to_file(self, config: Config) -> dict[str, Any]:
        routing = {"leading_dense_block_count": config["num_dense_layers"], "expert_gating_func": _SIGMOID}
        return super().to_file(config) | routing


FAMILIES = (Lfm2(), Lfm2Moe())
