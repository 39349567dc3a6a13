"""The weight shapes of one decoder layer of well-known models."""

from __future__ import annotations

from typing import NamedTuple

Shape = tuple[int, int]  # outputs, inputs


class _Layer(NamedTuple):
    hidden: int
    key_value: int  # key/value heads times the head size
    feed_forward: int


MODELS = {
    "llama-7b": _Layer(4096, 4096, 11008),
    "llama-3-8b": _Layer(4096, 1024, 14336),
    "llama-70b": _Layer(8192, 1024, 28672),
    "qwen2.5-7b": _Layer(3584, 512, 18944),
}


def projections(model: str) -> dict[Shape, list[str]]:
    """Each distinct weight shape in a layer of `model`, with the projections that have it."""
    if model.lower() not in MODELS:
        raise ValueError(f"unknown model {model!r}; the models are {', '.join(MODELS)}")
    hidden, key_value, feed_forward = MODELS[model.lower()]
    shapes = {
        "q": (hidden, hidden),
        "k": (key_value, hidden),
        "v": (key_value, hidden),
        "o": (hidden, hidden),
        "gate": (feed_forward, hidden),
        "up": (feed_forward, hidden),
        "down": (hidden, feed_forward),
    }
    grouped: dict[Shape, list[str]] = {}
    for name, shape in shapes.items():
        grouped.setdefault(shape, []).append(name)
    return grouped
