"""What a family declares. The defaults are those of a decoder with attention and a gated MLP."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from qbench._families import rope
from qbench._families.parts import EMBEDDING, OUTPUT, Pairing, Part, gated
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting
from qbench.gguf._lazy import LazyTensor

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = Setting("attention.sliding_window", "sliding_window", is_optional=True)
WINDOW_PATTERN = "attention.sliding_window_pattern"


class Family:
    architecture: ClassVar[str]  # GGUF's general.architecture
    model_type: ClassVar[str]  # transformers'
    relatives: ClassVar[tuple[str, ...]] = ()  # other model types that convert and shard in the same way
    foreign: ClassVar[tuple[str, ...]] = ()  # model types that convert once `as_own` has rewritten the config
    has_experts: ClassVar[bool] = False
    is_embedder: ClassVar[bool] = False  # it predicts no tokens
    has_dense_steps: ClassVar[bool] = False  # its files may have matrices that follow the pooling
    ranks: ClassVar[bool] = False  # it may have a head that scores a text, in place of any other
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    has_partial_rope: ClassVar[bool] = False
    yarn: ClassVar[Mapping[str, Any]] = rope.YARN_DEFAULTS  # where a file does not say
    biases: ClassVar[Mapping[str, str]] = {}  # flags in config.json, and the stems that each gives a bias
    fixed: ClassVar[Mapping[str, Any]] = {}  # in the config, as llama.cpp knows no other value
    config_defaults: ClassVar[Mapping[str, Any]] = {}  # where they differ from those of `settings`
    inner_defaults: ClassVar[Mapping[str, Any]] = {}  # the sizes that a `text_config` may leave out
    idle_keys: ClassVar[str] = ""  # a pattern of further keys in files that change nothing
    renames: ClassVar[Mapping[str, str]] = {}  # from patterns in a checkpoint's names to the model's names
    interleaves_experts: ClassVar[bool] = False  # as transformers holds gpt-oss's, which are also transposed
    mlx_shifts_norms: ClassVar[bool] = False  # MLX saves them with the 1 added that transformers adds later
    layers_module: ClassVar[str] = "model.layers"

    settings: ClassVar[tuple[Setting, ...]] = (
        Setting("block_count", "num_hidden_layers"),
        Setting("context_length", "max_position_embeddings", config_default=32768),
        Setting("embedding_length", "hidden_size"),
        Setting("feed_forward_length", "intermediate_size"),
        Setting("attention.head_count", "num_attention_heads"),
        Setting("attention.head_count_kv", "num_key_value_heads", default=lambda c: c["num_attention_heads"]),
        Setting(
            "attention.key_length", "head_dim", default=lambda c: c["hidden_size"] // c["num_attention_heads"]
        ),
        Setting("attention.layer_norm_rms_epsilon", "rms_norm_eps", float, config_default=1e-6),
    )
    pairings: ClassVar[tuple[Pairing, ...]] = (
        Pairing(("q_proj", "k_proj", "v_proj"), "o_proj", heads_of="k_proj", norms=("q_norm", "k_norm")),
        Pairing(("gate_proj", "up_proj"), "down_proj"),
    )

    def claims(self, keys: MetadataKeys) -> bool:
        """Whether a file of its architecture is this family's."""
        return self.has_experts == bool(keys.size("expert_count", 0, least=0))

    def converts(self, given: Config) -> bool:
        """Whether a checkpoint of its model type is this family's."""
        return True

    def completed(self, config: Config, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """A checkpoint's tensors by their short names, with what only a file has."""
        return tensors

    def as_own(self, given: Config) -> Config:
        """The config.json of a `foreign` model type, with this family's names."""
        return given

    def unwritten_window(self, keys: ConfigKeys, config: Config) -> int | None:
        """The sliding window that a layer of this checkpoint has, though the family's files have none."""
        return None

    def attention(self, config: Config) -> list[Part]:
        width, head = config["hidden_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
        return [
            Part("attn_norm", "input_layernorm", (width,)),
            Part("attn_q", "self_attn.q_proj", (queries, width)),
            Part("attn_k", "self_attn.k_proj", (keys, width)),
            Part("attn_v", "self_attn.v_proj", (keys, width)),
            Part("attn_output", "self_attn.o_proj", (width, queries)),
        ]

    def feed_forward(self, config: Config) -> list[Part]:
        return [Part("ffn_norm", "post_attention_layernorm", (config["hidden_size"],)), *self.mlp(config)]

    def mlp(self, config: Config) -> list[Part]:
        return gated("mlp", config["hidden_size"], config["intermediate_size"])

    def layer(self, config: Config, number: int) -> list[Part]:
        return [*self.attention(config), *self.feed_forward(config)]

    def layers(self, config: Config) -> list[Part]:
        biased = " ".join(stems for flag, stems in self.biases.items() if config[flag]).split()
        return [
            dataclasses.replace(
                part,
                stem=f"blk.{n}.{part.stem}",
                module=f"{self.layers_module}.{n}.{part.module}".rstrip("."),
                has_bias=part.has_bias or part.stem in biased,
            )
            for n in range(config["num_hidden_layers"])
            for part in self.layer(config, n)
        ]

    def parts(self, config: Config) -> list[Part]:
        """The embedding comes first. The output layer may be tied to it."""
        table = (config["vocab_size"], config["hidden_size"])
        return [
            Part(EMBEDDING, "model.embed_tokens", table),
            *self.layers(config),
            Part("output_norm", "model.norm", table[1:]),
            Part(OUTPUT, "lm_head", table),
        ]

    def spare(self, config: Config) -> tuple[str, ...]:
        """The beginnings of tensors' names, in a file or a checkpoint, that the model does without."""
        return ()

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        """What the config has beyond `settings`. It takes from `tensors` those that go into it."""
        keys.expect("attention.value_length", config["head_dim"], "the head size")
        return {"rope_parameters": rope.from_file(keys, config, tensors, self)}

    def implied(self, config: Config) -> dict[str, float]:
        """Keys that a file may have with these values alone."""
        head = config.get("head_dim") or config["hidden_size"] / config["num_attention_heads"]
        return {"embedding_length_out": config["hidden_size"], "attention.scale": head**-0.5}

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        given = keys.object("rope_scaling") or keys.object("rope_parameters")
        return {"rope_parameters": rope.from_checkpoint(given, keys, config, self)}

    def to_file(self, config: Config) -> dict[str, Any]:
        """The keys beyond `settings`."""
        return {"attention.value_length": config["head_dim"], **rope.to_file(config)}

    def tables(self, config: Config) -> dict[str, np.ndarray]:
        """The tensors that a file has, and that come from the config."""
        return rope.tables(config)


def other_than(settings: tuple[Setting, ...], names: str) -> tuple[Setting, ...]:
    return tuple(setting for setting in settings if setting.name not in names.split())


def every(period: int, layers: int, others: str) -> list[str]:
    """Layer types with full attention at the end of each period."""
    return [others if not period or (n + 1) % period else FULL for n in range(layers)]


def windows_in_file(keys: MetadataKeys, layers: int, period: int) -> list[str]:
    """Layer types, from a flag for each layer or from their period."""
    if isinstance(keys.get(WINDOW_PATTERN, period), list):
        return [SLIDING if is_sliding else FULL for is_sliding in keys.by_layer(WINDOW_PATTERN, layers)]
    return every(keys.size(WINDOW_PATTERN, period, least=0), layers, SLIDING)


def windows_to_file(config: Config) -> dict[str, Any]:
    return {WINDOW_PATTERN: [kind == SLIDING for kind in config["layer_types"]]}
