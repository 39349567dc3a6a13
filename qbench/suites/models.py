"""The shapes of a model's weights: of one layer of a well-known model, or all that a config.json implies."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

Shape = tuple[int, int]  # outputs, inputs

_CONFIG = "config.json"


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


HELP = f"a checkpoint's Hub name, folder or {_CONFIG}, or one layer of {', '.join(MODELS)}"


def projections(model: str) -> dict[Shape, list[str]]:
    """Each distinct weight shape in `model`, with a projection's name for each time that a token meets it."""
    layer = MODELS.get(model.lower())
    grouped: dict[Shape, list[str]] = {}
    for name, shape in _of_layer(*layer) if layer else _of_checkpoint(model):
        grouped.setdefault(shape, []).append(name)
    return grouped


def _of_layer(hidden: int, key_value: int, feed_forward: int) -> Iterable[tuple[str, Shape]]:
    return {
        "q": (hidden, hidden),
        "k": (key_value, hidden),
        "v": (key_value, hidden),
        "o": (hidden, hidden),
        "gate": (feed_forward, hidden),
        "up": (feed_forward, hidden),
        "down": (hidden, feed_forward),
    }.items()


def _of_checkpoint(model: str) -> Iterable[tuple[str, Shape]]:
    """The matrices that a file of its text model would have quantized, less the tables that are looked up."""
    from qbench import _families
    from qbench._errors import blaming
    from qbench._families import configs, json_files, mixes
    from qbench._families.parts import EMBEDDING

    given = json_files.read_object(_config_path(model))
    with blaming(f"the config of {model}"):
        family, text = _families.of_checkpoint(given)
        config = configs.from_checkpoint(family, text)
    used = configs.metadata(family, config).get(f"{family.architecture}.expert_used_count", 1)
    for part in family.parts(config):
        if mixes.is_quantizable(part.name, part.shape) and not part.stem.endswith(EMBEDDING):
            *experts, rows, cols = part.shape
            if experts and used > experts[0]:
                raise ValueError(f"the config of {model} gives each token {used} of {experts[0]} experts")
            yield from [(part.stem.rpartition(".")[2], (rows, cols))] * (used if experts else 1)


def _config_path(model: str) -> Path:
    from qbench._hub import REPOSITORY, download, expanded

    place = expanded(model)
    if place.suffix.lower() == ".json":
        if not os.path.isfile(place):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
            raise ValueError(f"there is no file {model}")
        return place
    advice = "For a GGUF model, use qbench qmatmul --gguf"
    if not os.path.isdir(place):  # noqa: PTH112
        if os.path.exists(place) or not REPOSITORY.fullmatch(model):  # noqa: PTH110
            raise ValueError(f"--model takes {HELP}, and {model!r:.200} is none of them. {advice}")
        place = download(model, [_CONFIG])
    if not (place / _CONFIG).is_file():
        raise ValueError(f"{model} has no {_CONFIG}. {advice}")
    return place / _CONFIG
