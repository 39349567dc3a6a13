"""Qwen 2 and Qwen 2.5, also as the text model of Qwen-VL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from qbench._families.family import FULL, SLIDING, WINDOW, Family
from qbench._families.parts import Part, changed
from qbench._families.settings import Config, ConfigKeys


class Qwen(Family):
    """What Qwen 2 and Qwen 3 share."""

    idle_keys = WINDOW.key  # which their configs name, and leave off
    config_defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096}
    vl_defaults: ClassVar[Mapping[str, Any]]

    def as_own(self, given: Config) -> Config:
        """Qwen-VL's RoPE has sections for an image's axes. For text, they are all the usual RoPE."""
        scaling = ConfigKeys(given).object("rope_scaling")
        is_plain = "mrope" in (scaling.get("type"), scaling.get("rope_type"))
        return {**self.vl_defaults, **given} | ({"rope_scaling": None} if is_plain else {})

    def unwritten_window(self, keys: ConfigKeys, config: Config) -> int | None:
        if not (keys.get("use_sliding_window") and keys.get(WINDOW.name)):
            return None
        first = 0 if keys.get("max_window_layers") == 0 else keys.size("max_window_layers", 28)
        usual = [FULL if n < first else SLIDING for n in range(config["num_hidden_layers"])]
        slides = self.has_experts or SLIDING in keys.layer_types(usual, SLIDING, FULL)
        return keys.size(WINDOW.name) if slides else None


class Qwen2(Qwen):
    architecture = model_type = "qwen2"
    foreign = ("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text")
    vl_defaults: ClassVar = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}

    def attention(self, config: Config) -> list[Part]:
        return changed(super().attention(config), "attn_q attn_k attn_v", has_bias=True)


FAMILIES = (Qwen2(),)
