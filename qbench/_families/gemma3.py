"""Gemma 3's text model, and EmbeddingGemma. Most layers have a sliding window, and RoPE of their own."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families import pooled, rope
from qbench._families.family import FULL, SLIDING, WINDOW, Family, every, windows_in_file, windows_to_file
from qbench._families.parts import OUTPUT, Part, head_norms, norms_plus_one, without
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting

_PERIOD = 6
_LAYERS_OF_27B = 62


def _query_scalar(config: Config) -> int:
    """A file does not hold it: llama.cpp knows the one exception by its number of layers."""
    is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B
    return config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]


class Gemma(Family):
    """What Gemma 3 and Gemma 4 share."""

    activations = ("gelu_pytorch_tanh",)
    settings: ClassVar[tuple[Setting, ...]] = (
        *Family.settings,
        WINDOW,
        Setting("final_logit_softcapping", "final_logit_softcapping", float, is_optional=True),
    )
    config_defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }

    def attention(self, config: Config) -> list[Part]:
        after = Part("post_attention_norm", "post_attention_layernorm", (config["hidden_size"],))
        return [*super().attention(config), *head_norms(config["head_dim"]), after]

    def feed_forward(self, config: Config) -> list[Part]:
        return [
            Part("ffn_norm", "pre_feedforward_layernorm", (config["hidden_size"],)),
            *self.mlp(config),
            Part("post_ffw_norm", "post_feedforward_layernorm", (config["hidden_size"],)),
        ]


def local_rope_in_file(keys: MetadataKeys) -> Config:
    return {"rope_type": "default", "rope_theta": rope.base(keys, "rope.freq_base_swa")}


def local_rope_in_checkpoint(keys: ConfigKeys) -> Config:
    given = ConfigKeys(ConfigKeys(keys.object("rope_parameters")).object(SLIDING))
    if given.get("rope_type", "default") != "default" or given.get("partial_rotary_factor", 1) != 1:
        raise ValueError("GGUF has only plain RoPE for Gemma's sliding layers")
    return {"rope_theta": given.number("rope_theta", keys.number("rope_local_base_freq", 10000.0))}


class Gemma3(Gemma):
    architecture, model_type = "gemma3", "gemma3_text"
    fixed: ClassVar[Mapping[str, Any]] = {"attn_logit_softcapping": None}
    config_defaults: ClassVar = {
        **Gemma.config_defaults,
        "vocab_size": 262208,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
    }

    def converts(self, given: Config) -> bool:
        return bool(given.get("use_bidirectional_attention")) == self.is_embedder

    def parts(self, config: Config) -> list[Part]:
        return norms_plus_one(super().parts(config))

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        layers, full = (
            config["num_hidden_layers"],
            super().from_file(keys, config, tensors)["rope_parameters"],
        )
        kinds = windows_in_file(keys, layers, _PERIOD)
        scale = keys.number("attention.scale", 0)
        return {
            "rope_parameters": {FULL: full, SLIDING: local_rope_in_file(keys)},
            "layer_types": kinds if config["sliding_window"] else [FULL] * layers,
            "sliding_window": config["sliding_window"] or config["max_position_embeddings"],
            "query_pre_attn_scalar": round(scale**-2) if 0 < scale <= 1 else _query_scalar(config),
        }

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        if (scalar := keys.number("query_pre_attn_scalar")) != _query_scalar(config):
            raise ValueError(
                f"GGUF implies a query_pre_attn_scalar of {_query_scalar(config)}, not {scalar:g}"
            )
        given = ConfigKeys(keys.object("rope_parameters")).object(FULL) | keys.object("rope_scaling")
        usual = every(keys.size("sliding_window_pattern", _PERIOD), config["num_hidden_layers"], SLIDING)
        return {
            "rope_parameters": rope.from_checkpoint(given, keys, config, self),
            "local_rope": local_rope_in_checkpoint(keys),
            "layer_types": keys.layer_types(usual, SLIDING, FULL),
        }

    def to_file(self, config: Config) -> dict[str, Any]:
        local = {"rope.freq_base_swa": config["local_rope"]["rope_theta"]}
        return super().to_file(config) | windows_to_file(config) | local


class EmbeddingGemma(Gemma3):
    """A token sees half a window to each side."""

    architecture = "gemma-embedding"
    is_embedder = has_dense_steps = True
    fixed: ClassVar = {**Gemma3.fixed, "use_bidirectional_attention": True}

    def parts(self, config: Config) -> list[Part]:
        own = without(super().parts(config), OUTPUT)
        return [
            *(dataclasses.replace(part, module=part.module.removeprefix("model.")) for part in own),
            *(Part(stem, stem, shape) for stem, shape in pooled.dense_shapes(config).items()),
        ]

    def spare(self, config: Config) -> tuple[str, ...]:
        return f"{OUTPUT}.", "lm_head."

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        """llama.cpp's converter leaves out the Dense steps unless it is asked for them."""
        keys.expect("attention.causal", False)
        first = tensors.get(f"{pooled.DENSE[0]}.weight")
        dense = {} if first is None else {"dense_size": first.shape[0]}
        for key, size in _dense_keys(config | dense).items():
            keys.expect(key, size, "the size of its matrix")
        return super().from_file(keys, config, tensors) | dense | {"use_cache": False}

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        dense = {} if keys.get("dense_size") is None else {"dense_size": keys.size("dense_size")}
        return super().from_checkpoint(keys, config) | dense

    def to_file(self, config: Config) -> dict[str, Any]:
        return super().to_file(config) | _dense_keys(config) | {"attention.causal": False}


def _dense_keys(config: Config) -> dict[str, int]:
    return {
        f"{stem}_feat_{side}": size
        for stem, shape in pooled.dense_shapes(config).items()
        for side, size in zip(("out", "in"), shape, strict=True)
    }


FAMILIES = (Gemma3(), EmbeddingGemma())
