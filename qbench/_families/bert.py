"""BERT and RoBERTa, as embedders and as cross-encoders. To GGUF they are one architecture."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from qbench._families import pooled
from qbench._families.family import Family, other_than
from qbench._families.parts import EMBEDDING, Part
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting
from qbench._families.tokens.special import PREFIX

# Not a key of llama.cpp's: the rows that the table of positions has lost at its start, and zero for BERT.
_POSITION_OFFSET = "qbench.position_offset"
_LARGEST_OFFSET = 1 << 16


class Bert(Family):
    architecture = model_type = "bert"
    is_embedder = ranks = True
    activations = ("gelu",)
    settings = (
        *other_than(Family.settings, "num_key_value_heads head_dim rms_norm_eps"),
        Setting("attention.layer_norm_epsilon", "layer_norm_eps", float, config_default=1e-12),
    )
    fixed: ClassVar = {"position_embedding_type": "absolute", "is_decoder": False}
    config_defaults: ClassVar = {"max_position_embeddings": 512}
    renames: ClassVar = {r"\.gamma$": ".weight", r"\.beta$": ".bias"}
    layers_module = "encoder.layer"
    pairings = ()
    # In a cross-encoder: the encoder, the layer whose tanh reads the first token, and the one for the logits.
    encoder_module, pooler_module, classifier_module = "bert", "bert.pooler.dense", "classifier"

    def claims(self, keys: MetadataKeys) -> bool:
        return super().claims(keys) and _model_type(keys) == self.model_type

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
        parts, width = self._encoder(config), config["hidden_size"]
        if not pooled.is_reranker(config):
            return parts
        return [
            *(dataclasses.replace(each, module=f"{self.encoder_module}.{each.module}") for each in parts),
            Part("cls", self.pooler_module, (width, width), True),
            Part(pooled.CLASSIFIER, self.classifier_module, (len(config["id2label"]), width), True),
        ]

    def _encoder(self, config: Config) -> list[Part]:
        width, types, offset = config["hidden_size"], config["type_vocab_size"], _offset(config)
        table = (config["max_position_embeddings"] - offset, width)
        return [
            Part(EMBEDDING, "embeddings.word_embeddings", (config["vocab_size"], width)),
            Part(
                "position_embd", "embeddings.position_embeddings", table, is_float32=True, skipped_rows=offset
            ),
            Part("token_types", "embeddings.token_type_embeddings", (types, width), is_float32=True),
            Part("token_embd_norm", "embeddings.LayerNorm", (width,), True),
            *self.layers(config),
        ]

    def spare(self, config: Config) -> tuple[str, ...]:
        return (
            "embeddings.position_ids",
            "embeddings.token_type_ids",
            *["pooler."] * (not pooled.is_reranker(config) or "pooler" not in self.pooler_module),
            "lm_head.",
            "cls.predictions.",
            "cls.seq_",
        )

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        heads = config["num_attention_heads"]
        keys.expect("attention.causal", False)
        keys.expect("attention.head_count_kv", heads, "the number of heads")
        for side in ("key", "value"):
            keys.expect(f"attention.{side}_length", config["hidden_size"] // heads, "the head size")
        if pooled.is_reranker(config) and not {"cls.weight", "cls.output.weight"} <= tensors.keys():
            raise ValueError(
                "it is a cross-encoder without its pooler, which llama.cpp's converter drops, so its scores "
                "would be wrong. Convert the model's checkpoint with qbench quantize"
            )
        table = tensors["token_types.weight"].shape if "token_types.weight" in tensors else ()
        return {"type_vocab_size": math.prod(table[:-1])}

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        return {"type_vocab_size": keys.size("type_vocab_size", 2)}

    def to_file(self, config: Config) -> dict[str, Any]:
        return {
            "attention.causal": False,
            "context_length": config["max_position_embeddings"] - _offset(config),
            _POSITION_OFFSET: _offset(config),
            f"{PREFIX}token_type_count": config["type_vocab_size"],
        }

    def tables(self, config: Config) -> dict[str, np.ndarray]:
        return {}


class Roberta(Bert):
    """It counts positions on from its padding token's id. A file starts with the row of the first token."""

    model_type = "roberta"
    encoder_module, pooler_module, classifier_module = "roberta", "classifier.dense", "classifier.out_proj"

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        offset = _offset_in_file(keys)
        positions = config["max_position_embeddings"] + offset
        found = super().from_file(keys, config, tensors)
        return found | {"pad_token_id": offset - 1, "max_position_embeddings": positions}

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        if (padding := keys.get("pad_token_id", 1)) not in range(config["max_position_embeddings"] - 1):
            raise ValueError(f"a pad_token_id of {padding!r:.40} leaves no position for a token")
        return super().from_checkpoint(keys, config) | {"pad_token_id": int(padding)}


class XlmRoberta(Roberta):
    model_type, relatives = "xlm-roberta", ("camembert",)


def _offset(config: Config) -> int:
    return 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1


def _offset_in_file(keys: MetadataKeys) -> int:
    """llama.cpp's converter does not say. RoBERTa has one token type, and pads with token 1."""
    signs = [keys.metadata.get(f"{PREFIX}{key}", 0) for key in ("token_type_count", "padding_token_id")]
    offset = keys.metadata.get(_POSITION_OFFSET, 2 * all(np.array_equal(sign, 1) for sign in signs))
    if not isinstance(offset, int | np.integer) or not 0 <= offset <= _LARGEST_OFFSET:
        raise ValueError(f"{_POSITION_OFFSET} must be from 0 to {_LARGEST_OFFSET}, not {offset!r:.40}")
    return int(offset)


def _model_type(keys: MetadataKeys) -> str:
    if not _offset_in_file(keys):
        return "bert"
    return "xlm-roberta" if str(keys.metadata.get(f"{PREFIX}model")) == "t5" else "roberta"


FAMILIES = (Bert(), Roberta(), XlmRoberta())
