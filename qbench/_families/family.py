"""What a family declares. The defaults are those of a decoder with attention and a gated MLP."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from qbench._families import rope
from qbench._families.settings import Config, ConfigKeys, MetadataKeys, Setting

EMBEDDING, OUTPUT = "token_embd", "output"


@dataclass(frozen=True)
class Part:
    """A module with a weight. Experts are one part, with the shape of their gate and up projections."""

    stem: str  # in GGUF, before ".weight"
    module: str  # in transformers
    shape: tuple[int, ...]
    has_bias: bool = False  # in a checkpoint; a file simply has one or not
    # For each of so many rows in transformers, which row of the file it is.
    row_order: Callable[[int, Config], np.ndarray] | None = None
    offset: float = 0.0  # what the file has added to a norm's weight


@dataclass(frozen=True)
class Pairing:
    """Projections in one module with only steps within a head or a channel between `first` and `last`.

    So the ranks of a sharded model can each take some heads or channels, and communicate once.
    """

    first: tuple[str, ...]
    last: str
    heads_of: str = ""  # the projection with the fewest heads, which cannot be divided; empty for channels
    norms: tuple[str, ...] = ()  # that all heads share


class Family:
    architecture: ClassVar[str]  # GGUF's general.architecture
    model_type: ClassVar[str]  # transformers'
    relatives: ClassVar[tuple[str, ...]] = ()  # other model types that shard in the same way
    has_experts: ClassVar[bool] = False
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    flags: ClassVar[tuple[str, ...]] = ()  # in config.json, which decide what parts there are
    config_defaults: ClassVar[Mapping[str, int]] = {}  # where they differ from those of `settings`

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
        width, hidden = config["hidden_size"], config["intermediate_size"]
        return [
            Part("ffn_norm", "post_attention_layernorm", (width,)),
            Part("ffn_gate", "mlp.gate_proj", (hidden, width)),
            Part("ffn_up", "mlp.up_proj", (hidden, width)),
            Part("ffn_down", "mlp.down_proj", (width, hidden)),
        ]

    def parts(self, config: Config) -> list[Part]:
        """The embedding first, and last the output layer, which may be tied to it."""
        table = (config["vocab_size"], config["hidden_size"])
        layer = [*self.attention(config), *self.feed_forward(config)]
        return [
            Part(EMBEDDING, "model.embed_tokens", table),
            *(
                dataclasses.replace(
                    part, stem=f"blk.{n}.{part.stem}", module=f"model.layers.{n}.{part.module}"
                )
                for n in range(config["num_hidden_layers"])
                for part in layer
            ),
            Part("output_norm", "model.norm", table[1:]),
            Part(OUTPUT, "lm_head", table),
        ]

    def config_from_file(self, metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Config:
        """transformers has a reader of its own, but that drops Qwen 3's head size and all RoPE scaling."""
        if "prism.hadamard.version" in metadata:
            raise ValueError(
                "its weights need a Hadamard transform (prism.hadamard), which qbench cannot apply"
            )
        if len(embedding := shapes.get(f"{EMBEDDING}.weight", ())) != 2:
            raise ValueError(f"it lacks the matrix '{EMBEDDING}.weight'")
        keys = MetadataKeys(metadata, self.architecture)
        config = self._read(keys)
        if config["num_hidden_layers"] > len(shapes):
            raise keys.refusal("block_count", f"within the reach of its {len(shapes)} tensors")
        for key in ("attention.value_length", "rope.dimension_count"):
            if keys.size(key, config["head_dim"]) != config["head_dim"]:
                raise keys.refusal(key, f"the head size, {config['head_dim']}")
        if self.has_experts and config["num_experts_per_tok"] > keys.size("expert_count"):
            raise keys.refusal("expert_used_count", f"at most {keys.size('expert_count')}")
        if self.has_experts and keys.number("expert_weights_scale", 0) not in (0, 1):
            raise keys.refusal("expert_weights_scale", "1")
        return config | {
            "vocab_size": embedding[0],
            "rope_parameters": rope.from_metadata(keys, config),
            "tie_word_embeddings": f"{OUTPUT}.weight" not in shapes,
        }

    def config_from_checkpoint(self, given: Mapping[str, Any]) -> Config:
        if given.get("quantization_config"):
            raise ValueError(
                "the model is quantized already (it has a quantization_config); use its float original"
            )
        if (activation := given.get("hidden_act", self.activations[0])) not in self.activations:
            raise ValueError(
                f"GGUF's {self.architecture} has the activation {self.activations[0]}, not {activation!r:.40}"
            )
        if given.get("use_sliding_window"):
            raise ValueError(f"GGUF's {self.architecture} has no sliding window, which this model uses")
        keys = ConfigKeys({**self.config_defaults, **{name: v for name, v in given.items() if v is not None}})
        config = self._read(keys)
        return config | {
            "vocab_size": keys.size("vocab_size"),
            "rope_parameters": rope.from_checkpoint(keys, config, self.rope_types),
            **{flag: bool(given.get(flag)) for flag in ("tie_word_embeddings", *self.flags)},
        }

    def metadata(self, config: Config) -> dict[str, Any]:
        values = {setting.key: config[setting.name] for setting in self.settings}
        values |= {"vocab_size": config["vocab_size"], "attention.value_length": config["head_dim"]}
        return {
            f"{self.architecture}.{key}": value for key, value in (values | rope.to_metadata(config)).items()
        }

    def _read(self, keys: MetadataKeys | ConfigKeys) -> Config:
        config: Config = {"model_type": self.model_type}
        for setting in self.settings:
            config[setting.name] = setting.read(keys, config)
        if (heads := config["num_attention_heads"]) % (shared := config["num_key_value_heads"]):
            raise ValueError(
                f"the number of key-value heads must be a divisor of the {heads} heads, unlike {shared}"
            )
        if config["head_dim"] % 2:
            raise ValueError(f"RoPE needs heads of an even width, not {config['head_dim']}")
        return config


def changed(parts: list[Part], stems: str, **fields: Any) -> list[Part]:
    """With other fields in the parts that `stems` names, separated by spaces."""
    return [dataclasses.replace(part, **fields) if part.stem in stems.split() else part for part in parts]


def mixture(config: Config, experts: int, hidden: int) -> list[Part]:
    """A feed-forward block of gated experts."""
    width = config["hidden_size"]
    return [
        Part("ffn_norm", "post_attention_layernorm", (width,)),
        Part("ffn_gate_inp", "mlp.gate", (experts, width)),
        Part("ffn", "mlp.experts", (experts, hidden, width)),
    ]
