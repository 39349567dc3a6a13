"""Gemma 4's text model.

Its full layers have wider heads than its sliding ones, and may use their keys as values. The last layers may
reuse earlier keys and values. It may have an embedding for each layer, and experts beside its MLP.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from qbench._families import rope
from qbench._families.family import FULL, SLIDING, every, other_than, windows_in_file, windows_to_file
from qbench._families.gemma3 import Gemma, local_rope_in_checkpoint, local_rope_in_file
from qbench._families.parts import Part, mixture, without
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting

_UNTURNED = 1e30  # the divisor of a frequency that does not turn
_MIXTURE = (
    Setting("expert_count", "num_experts"),
    Setting("expert_used_count", "top_k_experts"),
    Setting("expert_feed_forward_length", "moe_intermediate_size"),
)


def _first_shared(config: Config) -> int:
    return config["num_hidden_layers"] - config["num_kv_shared_layers"]


def _widening(config: Config, number: int) -> int:
    return 2 if config["use_double_wide_mlp"] and number >= _first_shared(config) else 1


def _kv_heads(config: Config) -> list[int]:
    names = {SLIDING: "num_key_value_heads", FULL: "num_global_key_value_heads"}
    return [config[names[kind]] for kind in config["layer_types"]]


def _by_layer(sizes: list[int]) -> int | list[int]:
    return sizes if len(set(sizes)) > 1 else sizes[0]


def _checked(config: Config) -> Config:
    kinds, first = config["layer_types"], _first_shared(config)
    if kinds[-1] != FULL or not config["sliding_window"]:
        raise ValueError("Gemma 4 needs a sliding window, and full attention in its last layer")
    if config["num_kv_shared_layers"] and (first < 2 or kinds[first - 2 : first] != [SLIDING, FULL]):
        raise ValueError("the layers that share keys and values must follow a sliding layer and a full one")
    return config


class Gemma4(Gemma):
    architecture, model_type, relatives = "gemma4", "gemma4_text", ("gemma4_unified_text",)
    foreign = relatives
    settings = (
        *other_than(Gemma.settings, "intermediate_size num_key_value_heads head_dim"),
        Setting("attention.key_length_swa", "head_dim"),
    )
    config_defaults: ClassVar = {**Gemma.config_defaults, "vocab_size": 262144, "sliding_window": 512}
    pairings = Gemma.pairings[1:]  # a layer may attend to the heads of another

    def claims(self, keys: MetadataKeys) -> bool:
        return True

    def as_own(self, given: Config) -> Config:
        return {
            "max_position_embeddings": 262144,
            "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        } | given

    def layer(self, config: Config, number: int) -> list[Part]:
        width, is_full = config["hidden_size"], config["layer_types"][number] == FULL
        sizes = {
            "head_dim": config["global_head_dim" if is_full else "head_dim"],
            "num_key_value_heads": _kv_heads(config)[number],
            "intermediate_size": config["intermediate_size"] * _widening(config, number),
        }
        parts = super().layer(config | sizes, number)
        if number >= _first_shared(config):
            parts = without(parts, "attn_k attn_v attn_k_norm")
        elif is_full and config["attention_k_eq_v"]:
            parts = without(parts, "attn_v")
        if config["enable_moe_block"]:
            count = config["num_experts"]
            parts += [
                Part("ffn_gate_inp", "router", (width,), attribute="scale", suffix=".scale"),
                Part("ffn_down_exps", "router", (count,), attribute="per_expert_scale", suffix=".scale"),
                *mixture("router.proj", "experts", count, width, config["moe_intermediate_size"]),
                Part("pre_ffw_norm_2", "pre_feedforward_layernorm_2", (width,)),
                *(Part(f"post_ffw_norm_{n}", f"post_feedforward_layernorm_{n}", (width,)) for n in (1, 2)),
            ]
        if own := config["hidden_size_per_layer_input"]:
            parts += [
                Part("inp_gate", "per_layer_input_gate", (own, width)),
                Part("proj", "per_layer_projection", (width, own)),
                Part("post_norm", "post_per_layer_input_norm", (width,)),
            ]
        return [*parts, Part("layer_output_scale", "", (1,), attribute="layer_scalar")]

    def parts(self, config: Config) -> list[Part]:
        if not (own := config["hidden_size_per_layer_input"]):
            return super().parts(config)
        joined = own * config["num_hidden_layers"]
        return [
            *super().parts(config),
            Part("per_layer_token_embd", "model.embed_tokens_per_layer", (config["vocab_size"], joined)),
            Part("per_layer_model_proj", "model.per_layer_model_projection", (joined, config["hidden_size"])),
            Part("per_layer_proj_norm", "model.per_layer_projection_norm", (own,)),
        ]

    def spare(self, config: Config) -> tuple[str, ...]:
        """Published models still have the keys and values of the layers that share them."""
        starts = ("blk.{}.attn_k", "blk.{}.attn_v", "layers.{}.self_attn.k_", "layers.{}.self_attn.v_")
        shared = range(_first_shared(config), config["num_hidden_layers"])
        return tuple(start.format(n) for n in shared for start in starts)

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        layers, head = config["num_hidden_layers"], keys.size("attention.key_length")
        kinds = windows_in_file(keys, layers, 6)
        full, sliding = ([*kinds, kind].index(kind) % layers for kind in (FULL, SLIDING))
        widths = keys.by_layer("feed_forward_length", layers)
        shared = keys.by_layer("attention.head_count_kv", layers, config["num_attention_heads"])
        if not all(shared):
            raise keys.refusal("attention.head_count_kv", "positive")
        for name in ("attention.value_length", "rope.dimension_count"):
            keys.expect(name, head, "the head size")
            keys.expect(f"{name}_swa", config["head_dim"], "the head size")
        divisors = rope.table(tensors, rope.DIVISORS, head)
        if (divisors[(turned := int((divisors == 1).sum())) :] < _UNTURNED / 2).any():
            raise ValueError(f"tensor {rope.DIVISORS!r} must be ones, and then {_UNTURNED:g}")
        partial = {
            "rope_theta": rope.base(keys, "rope.freq_base"),
            "partial_rotary_factor": 2 * turned / head,
        }
        found = config | {
            "layer_types": kinds,
            "global_head_dim": head,
            "num_key_value_heads": shared[sliding],
            "num_global_key_value_heads": shared[full],
            "attention_k_eq_v": not {f"blk.{full}.attn_{v}.weight" for v in ("v", "qkv")} & tensors.keys(),
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0, least=0),
            "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
            "vocab_size_per_layer_input": config["vocab_size"],
            "enable_moe_block": bool(keys.size("expert_count", 0, least=0)),
            "rope_parameters": {
                SLIDING: local_rope_in_file(keys),
                FULL: {"rope_type": "proportional", **partial},
            },
        }
        if shared[full] != shared[sliding] and not found["attention_k_eq_v"]:
            raise keys.refusal(
                "attention.head_count_kv", "the same in all layers, unless keys serve as values"
            )
        return self._with_mixture(keys, found)

    def implied(self, config: Config) -> dict[str, float]:
        return super().implied(config) | {"attention.scale": 1}

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        given = ConfigKeys(ConfigKeys(keys.object("rope_parameters")).object(FULL))
        if given.get("rope_type") != "proportional" or given.get("factor", 1) != 1:
            raise ValueError("GGUF has only unscaled proportional RoPE for Gemma 4's full layers")
        # The full layers' sizes have keys of their own, or an object for each layer.
        by_layer = ConfigKeys(keys.object("per_layer_config"))
        full = ConfigKeys(by_layer.object(next(iter(keys.object("per_layer_config")), "")))
        is_alike, heads = bool(keys.get("attention_k_eq_v")), keys.size("num_key_value_heads")
        wide_heads = keys.size("num_global_key_value_heads", heads) if is_alike else heads
        has_own = keys.get("hidden_size_per_layer_input", 256)
        usual = every(6, config["num_hidden_layers"], SLIDING)
        found = config | {
            "layer_types": [*keys.layer_types(usual, SLIDING, FULL)[:-1], FULL],
            "global_head_dim": full.size("head_dim", keys.size("global_head_dim", 512)),
            "num_key_value_heads": heads,
            "num_global_key_value_heads": full.size("num_key_value_heads", wide_heads),
            "attention_k_eq_v": is_alike,
            "intermediate_size": keys.size("intermediate_size"),
            "num_kv_shared_layers": keys.size("num_kv_shared_layers")
            if keys.get("num_kv_shared_layers")
            else 0,
            "hidden_size_per_layer_input": keys.size("hidden_size_per_layer_input", 256) if has_own else 0,
            **{flag: bool(keys.get(flag)) for flag in ("use_double_wide_mlp", "enable_moe_block")},
            "rope_parameters": {
                SLIDING: local_rope_in_checkpoint(keys),
                FULL: {key: given.number(key) for key in ("rope_theta", "partial_rotary_factor")},
            },
        }
        return self._with_mixture(keys, found)

    @staticmethod
    def _with_mixture(keys: MetadataKeys | ConfigKeys, config: Config) -> Config:
        settings = _MIXTURE if config["enable_moe_block"] else ()
        return _checked(config | {setting.name: setting.read(keys, config) for setting in settings})

    def to_file(self, config: Config) -> dict[str, Any]:
        widths = [
            config["intermediate_size"] * _widening(config, n) for n in range(config["num_hidden_layers"])
        ]
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {
            **dict.fromkeys(sizes, config["global_head_dim"]),
            **{f"{key}_swa": config["head_dim"] for key in sizes},
            **{setting.key: config.get(setting.name) for setting in _MIXTURE},
            **windows_to_file(config),
            "feed_forward_length": _by_layer(widths),
            "attention.head_count_kv": _by_layer(_kv_heads(config)),
            "attention.shared_kv_layers": config["num_kv_shared_layers"],
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
            "rope.freq_base": config["rope_parameters"][FULL]["rope_theta"],
            "rope.freq_base_swa": config["rope_parameters"][SLIDING]["rope_theta"],
        }

    def tables(self, config: Config) -> dict[str, np.ndarray]:
        head, share = config["global_head_dim"], config["rope_parameters"][FULL]["partial_rotary_factor"]
        divisors = np.where(np.arange(head // 2) < share * head // 2, 1, _UNTURNED)
        return {rope.DIVISORS: divisors.astype(np.float32)}


FAMILIES = (Gemma4(),)
