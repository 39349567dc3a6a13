"""A language model that reranks: it reads a query and a document in a prompt, and answers yes or no."""

from __future__ import annotations

from typing import Any

import numpy as np

from qbench._families import pooled
from qbench._families.checkpoint import HEAD, check_holds_weights
from qbench._families.json_files import read_object
from qbench._families.settings import Config
from qbench._families.tokens.special import PREFIX
from qbench._quantizer.folder import ModelFolder
from qbench._quantizer.pooling import Steps
from qbench.gguf._lazy import LazyTensor


def answers_with_a_token(folder: ModelFolder, steps: Steps, config: Config) -> bool:
    """Qwen's first checkpoints look like any language model, so their names tell, as for llama.cpp."""
    if "ForCausalLM" not in str(config.get("architectures")) or steps.places("Pooling"):
        return False
    names = f"{folder.name} {folder.base_name} {config.get('_name_or_path')}".lower()
    card = folder.base_path / "README.md"
    is_titled = card.is_file() and b"# qwen3-reranker" in card.read_bytes().lower()
    return bool(steps.places("LogitScore")) or "qwen3-reranker" in names or is_titled


def with_answers_alone(
    weights: dict[str, LazyTensor], steps: Steps, metadata: dict[str, Any]
) -> dict[str, LazyTensor]:
    """Of the output layer, only the rows of yes and no stay."""
    tokens, places = metadata[f"{PREFIX}tokens"], steps.places("LogitScore")
    stated = read_object(places[0] / "config.json") if places else {}
    ids = [stated.get("true_token_id"), stated.get("false_token_id")]
    if not stated:
        ids = [tokens.index(word) if word in tokens else -1 for word in pooled.ANSWERS]
    ids = ids[:1] if ids[1] is None else ids
    if not (head := weights.get(HEAD) or weights.get("embed_tokens.weight")):
        raise ValueError(f"the tensor {HEAD!r} is missing")
    if not all(type(at) is int and 0 <= at < head.rows for at in ids):
        raise ValueError("it is a reranker, but its vocabulary lacks a token for yes or for no")
    check_holds_weights(head)
    rows = np.concatenate([head.floats(head.read(slice(at, at + 1))) for at in ids])  # type: ignore[operator]
    others = {name: tensor for name, tensor in weights.items() if name != HEAD}
    return others | {"score.weight": LazyTensor.of("score.weight", rows)}
