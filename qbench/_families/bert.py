"""BERT as an embedder: one vector for a text, pooled from those of its tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from qbench._families.family import Family, other_than
from qbench._families.parts import EMBEDDING, Part
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting


class Bert(Family):
    architecture = model_type = "bert"
    is_embedder = True
    activations = ("gelu",)
    settings = (
        *other_than(Family.settings, "num_key_value_heads head_dim rms_norm_eps"),
        Setting("attention.layer_norm_epsilon", "layer_norm_eps", float, config_default=1e-12),
    )
    fixed: ClassVar = {"position_embedding_type": "absolute", "is_decoder": False}
    config_defaults: ClassVar = {"max_position_embeddings": 512}
    renames: ClassVar = {r"^bert\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
    layers_module = "encoder.layer"
    pairings = ()

    def layer(self, config: Config, number: int) -> list[Part]:
        width, hidden = config["hidden_size"], config["intermediate_size"]
        return [
            *(
                Part(f"attn_{n[0]}", f"attention.self.{n}", (width, width), True)
                for n in ("query", "key", "value")
            ),
            Part("attn_output", "attention.output.dense", (width, width), True),
            Part("attn_output_norm", "attention.output.LayerNorm", (width,), True),
            Part("ffn_up", "intermediate.dense", (hidden, width), True),
            Part("ffn_down", "output.dense", (width, hidden), True),
            Part("layer_output_norm", "output.LayerNorm", (width,), True),
        ]

    def parts(self, config: Config) -> list[Part]:
        width, positions, types = (
            config[n] for n in ("hidden_size", "max_position_embeddings", "type_vocab_size")
        )
        return [
            Part(EMBEDDING, "embeddings.word_embeddings", (config["vocab_size"], width)),
            Part("position_embd", "embeddings.position_embeddings", (positions, width), is_float32=True),
            Part("token_types", "embeddings.token_type_embeddings", (types, width), is_float32=True),
            Part("token_embd_norm", "embeddings.LayerNorm", (width,), True),
            *self.layers(config),
        ]

    def spare(self, config: Config) -> tuple[str, ...]:
        return (
            "embeddings.position_ids",
            "embeddings.token_type_ids",
            "pooler.",
            "cls.predictions.",
            "cls.seq_",
        )

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        heads = config["num_attention_heads"]
        keys.expect("attention.causal", False)
        keys.expect("attention.head_count_kv", heads, "the number of heads")
        for side in ("key", "value"):
            keys.expect(f"attention.{side}_length", config["hidden_size"] // heads, "the head size")
        table = tensors["token_types.weight"].shape if "token_types.weight" in tensors else ()
        return {"type_vocab_size": math.prod(table[:-1])}

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        return {"type_vocab_size": keys.size("type_vocab_size", 2)}

    def to_file(self, config: Config) -> dict[str, Any]:
        return {"attention.causal": False, "tokenizer.ggml.token_type_count": config["type_vocab_size"]}

    def tables(self, config: Config) -> dict[str, np.ndarray]:
        return {}


FAMILIES = (Bert(),)
