"""A family that no file has: Arcee's arithmetic, under names, keys and transforms of its own."""

import dataclasses

import numpy as np

from qbench._families.family import Family
from qbench._families.parts import PLUS_ONE, Pairing, Part, changed


def reversed_rows(rows, config):
    return np.roll(np.arange(rows)[::-1], 5)


class MadeUp(Family):
    architecture, model_type, activations = "made-up", "arcee", ("relu2",)
    settings = tuple(
        dataclasses.replace(each, key=each.key.replace("feed_forward", "channel")) for each in Family.settings
    )
    pairings = (Family.pairings[0], Pairing(("up_proj",), "down_proj"))

    def attention(self, config):
        return changed(super().attention(config), "attn_v", row_order=reversed_rows)

    def feed_forward(self, config):
        width, hidden = config["hidden_size"], config["intermediate_size"]
        return [
            Part("mix_norm", "post_attention_layernorm", (width,), transform=PLUS_ONE),
            Part("widen", "mlp.up_proj", (hidden, width)),
            Part("narrow", "mlp.down_proj", (width, hidden)),
        ]


FAMILIES = (MadeUp(),)
