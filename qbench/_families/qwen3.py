"""Qwen 3, which normalizes each head's queries and keys."""

from __future__ import annotations

from typing import ClassVar

from qbench._families.family import Family, Part
from qbench._families.settings import Config


class Qwen3(Family):
    architecture = model_type = "qwen3"
    config_defaults: ClassVar = {"head_dim": 128}

    def attention(self, config: Config) -> list[Part]:
        norms = [Part(f"attn_{side}_norm", f"self_attn.{side}_norm", (config["head_dim"],)) for side in "qk"]
        return [*super().attention(config), *norms]


FAMILY = Qwen3()
