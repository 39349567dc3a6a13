"""Qwen 3.5, with a gated delta rule in place of most attention, and its mixture of experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from qbench._families import qwen3
from qbench._families.family import FULL, Family, every, other_than
from qbench._families.parts import Part, Transform, changed, gated, head_norms, norms_plus_one
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting

_LINEAR = "linear_attention"
# For positions in images. Those of text are the same in every section.
_SECTIONS = [11, 11, 10]


def _decay_from_file(values: np.ndarray) -> np.ndarray:
    if not (values <= 0).all():
        raise ValueError("a tensor 'ssm_a' has a value that is not negative")
    with np.errstate(divide="ignore"):
        return np.log(-values)


def _heads(config: Config) -> tuple[int, int]:
    """The key heads, and the value heads of each."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if values % keys:
        raise ValueError(f"its {values} linear value heads are no multiple of its {keys} key heads")
    return keys, values // keys


def _by_key_head(rows: int, config: Config) -> np.ndarray:
    """A key head's value heads are neighbours in transformers. In the file, the key heads take turns."""
    keys, each = _heads(config)
    return np.arange(rows).reshape(each, keys, -1).swapaxes(0, 1).reshape(rows)


def _values_by_key_head(rows: int, config: Config) -> np.ndarray:
    first = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return np.concatenate([np.arange(first), first + _by_key_head(rows - first, config)])


class Qwen35(Family):
    architecture, model_type = "qwen35", "qwen3_5_text"
    has_partial_rope = mlx_shifts_norms = True
    settings: ClassVar[tuple[Setting, ...]] = (
        *Family.settings,
        Setting("ssm.conv_kernel", "linear_conv_kernel_dim", config_default=4),
        Setting("ssm.state_size", "linear_key_head_dim", config_default=128),
        Setting("ssm.group_count", "linear_num_key_heads", config_default=16),
        Setting("ssm.time_step_rank", "linear_num_value_heads", config_default=32),
    )
    config_defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25, "linear_value_head_dim": 128}
    idle_keys = r"mrope_sections|rope\.(mrope_.*|section_order)|(image|vision_.*)_token_id"

    def attention(self, config: Config) -> list[Part]:
        gated_queries = (2 * config["num_attention_heads"] * config["head_dim"], config["hidden_size"])
        parts = changed(super().attention(config), "attn_q", shape=gated_queries)
        return [*parts, *head_norms(config["head_dim"])]

    def delta_rule(self, config: Config) -> list[Part]:
        width, size, (keys, each) = config["hidden_size"], config["linear_key_head_dim"], _heads(config)
        heads, channels = keys * each, keys * (2 + each) * size
        is_regrouped = keys > 1 and each > 1
        by_head: dict[str, Any] = {"row_order": _by_key_head} if is_regrouped else {}
        mixed: dict[str, Any] = {"row_order": _values_by_key_head} if is_regrouped else {}
        decay = Transform(lambda values: -np.exp(values), _decay_from_file)
        taps, groups = config["linear_conv_kernel_dim"], (keys, each) if is_regrouped else None
        return [
            Part("attn_norm", "input_layernorm", (width,)),
            Part("attn_qkv", "linear_attn.in_proj_qkv", (channels, width), **mixed),
            Part("attn_gate", "linear_attn.in_proj_z", (heads * size, width), **by_head),
            Part("ssm_beta", "linear_attn.in_proj_b", (heads, width), **by_head),
            Part("ssm_alpha", "linear_attn.in_proj_a", (heads, width), **by_head),
            Part("ssm_conv1d", "linear_attn.conv1d", (channels, taps), is_float32=True, **mixed),
            Part("ssm_dt", "linear_attn", (heads,), attribute="dt_bias", suffix=".bias", **by_head),
            Part("ssm_a", "linear_attn", (heads,), transform=decay, attribute="A_log", suffix="", **by_head),
            Part("ssm_norm", "linear_attn.norm", (size,)),
            Part("ssm_out", "linear_attn.out_proj", (width, heads * size), column_groups=groups),
        ]

    def layer(self, config: Config, number: int) -> list[Part]:
        mixer = self.delta_rule if config["layer_types"][number] == _LINEAR else self.attention
        return [*mixer(config), *changed(self.feed_forward(config), "ffn_norm", stem="post_attention_norm")]

    def parts(self, config: Config) -> list[Part]:
        return norms_plus_one(super().parts(config))

    def spare(self, config: Config) -> tuple[str, ...]:
        """The layers that draft further tokens."""
        first = config["num_hidden_layers"]
        return ("mtp.", *(f"blk.{first + n}." for n in range(config.get("mtp_num_hidden_layers", 0))))

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        blocks, size = config["num_hidden_layers"], config["linear_key_head_dim"]
        if (drafting := keys.size("nextn_predict_layers", 0, least=0)) >= blocks:
            raise keys.refusal("nextn_predict_layers", f"less than the {blocks} blocks")
        usual = every(keys.size("full_attention_interval", 4), blocks, _LINEAR)
        flags = keys.by_layer("attention.recurrent_layers", blocks, [kind == _LINEAR for kind in usual])
        keys.expect("ssm.inner_size", size * config["linear_num_value_heads"], "the size of all value heads")
        found = super().from_file(keys, config, tensors)
        sections = keys.by_layer("rope.dimension_sections", 4, [*_SECTIONS, 0])[:3]
        found["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
        return found | {
            "num_hidden_layers": blocks - drafting,
            "mtp_num_hidden_layers": drafting,
            "layer_types": [_LINEAR if flag else FULL for flag in flags[: blocks - drafting]],
            "linear_value_head_dim": size,
        }

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        if keys.size("linear_value_head_dim") != config["linear_key_head_dim"]:
            raise ValueError("GGUF needs a linear_value_head_dim that equals the linear_key_head_dim")
        usual = every(keys.size("full_attention_interval", 4), config["num_hidden_layers"], _LINEAR)
        sections = keys.object("rope_parameters").get("mrope_section") or _SECTIONS
        if not isinstance(sections, list) or not all(type(n) is int and 0 <= n < 1 << 16 for n in sections):
            raise ValueError(f"mrope_section must be a list of sizes, not {sections!r:.40}")
        found = {"layer_types": keys.layer_types(usual, _LINEAR, FULL), "mrope_section": sections}
        return super().from_checkpoint(keys, config) | found

    def to_file(self, config: Config) -> dict[str, Any]:
        kinds = config["layer_types"]
        return (
            super().to_file(config)
            | {
                "ssm.inner_size": config["linear_key_head_dim"] * config["linear_num_value_heads"],
                "attention.recurrent_layers": [kind == _LINEAR for kind in kinds],
                "full_attention_interval": [*kinds, FULL].index(FULL) + 1,  # for readers that lack the list
                "rope.dimension_sections": np.array([*config["mrope_section"], 0, 0, 0][:4], np.int32),
            }
        )


class Qwen35Moe(Qwen35):
    architecture, model_type, has_experts = "qwen35moe", "qwen3_5_moe_text", True
    settings = (
        *other_than(Qwen35.settings, "intermediate_size"),
        *qwen3.EXPERTS,
        Setting("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    )

    def mlp(self, config: Config) -> list[Part]:
        width = config["hidden_size"]
        return [
            *qwen3.experts(config),
            Part("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (width,)),
            *gated("mlp.shared_expert", width, config["shared_expert_intermediate_size"], "_shexp"),
        ]


FAMILIES = (Qwen35(), Qwen35Moe())
