"""Qwen 2 and Qwen 2.5."""

from __future__ import annotations

from qbench._families.family import WINDOW, Family
from qbench._families.parts import Part, changed
from qbench._families.settings import Config


class Qwen2(Family):
    architecture = model_type = "qwen2"
    idle_keys = WINDOW.key  # which their configs name, and leave off

    def attention(self, config: Config) -> list[Part]:
        return changed(super().attention(config), "attn_q attn_k attn_v", has_bias=True)


FAMILIES = (Qwen2(),)
