"""SmolLM3, a Llama in which every fourth layer has no RoPE."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families.family import FULL, SLIDING, WINDOW
from qbench._families.llama import Llama
from qbench._families.settings import Config, ConfigKeys, MetadataKeys


def _turning(config: Config, period: int = 4) -> list[int]:
    return [int((n + 1) % period != 0) for n in range(config["num_hidden_layers"])]


class SmolLM3(Llama):
    architecture = model_type = "smollm3"
    config_defaults: ClassVar = {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True}

    def from_file(self, keys: MetadataKeys, config: Config, tensors: Mapping[str, Any]) -> Config:
        pattern = keys.by_layer("attention.rope_pattern", config["num_hidden_layers"], _turning(config))
        return super().from_file(keys, config, tensors) | {"no_rope_layers": list(map(int, pattern))}

    def unwritten_window(self, keys: ConfigKeys, config: Config) -> int | None:
        usual = [
            FULL if turns or not keys.get("use_sliding_window") else SLIDING for turns in _turning(config)
        ]
        slides = keys.get(WINDOW.name) and SLIDING in keys.layer_types(usual, SLIDING, FULL)
        return keys.size(WINDOW.name) if slides else None

    def from_checkpoint(self, keys: ConfigKeys, config: Config) -> Config:
        if keys.get("no_rope_layers", _turning(config, keys.size("no_rope_layer_interval", 4))) != _turning(
            config
        ):
            raise ValueError("GGUF's smollm3 leaves RoPE out of every fourth layer, unlike no_rope_layers")
        return super().from_checkpoint(keys, config)


FAMILIES = (SmolLM3(),)
