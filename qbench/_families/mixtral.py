"""Mixtral, which GGUF counts as a Llama with experts."""

from __future__ import annotations

from qbench._families.family import Part, mixture
from qbench._families.llama import Llama
from qbench._families.settings import Config, Setting


class Mixtral(Llama):
    model_type, relatives, has_experts = "mixtral", (), True
    settings = (
        *Llama.settings,
        Setting("expert_count", "num_local_experts"),
        Setting("expert_used_count", "num_experts_per_tok"),
    )

    def feed_forward(self, config: Config) -> list[Part]:
        return mixture(config, config["num_local_experts"], config["intermediate_size"])


FAMILY = Mixtral()
