"""What a file says about the one row that its model gives for a text."""

from __future__ import annotations

from qbench._families.settings import Config

# Not a key of llama.cpp's, which leaves it to each caller.
NORMALIZE = "qbench.embedding.normalize"
CLASSIFIER = "cls.output"  # the stem of a reranker's last layer


def is_pooled(config: Config) -> bool:
    """Whether it is an embedder or a reranker. A decoder that generates has no such setting."""
    return "pooling" in config


def is_reranker(config: Config) -> bool:
    """Its model has a classification head, whose logits are the step's output."""
    return bool(config.get("pooling") == "rank")


def pooling_of(config: Config, is_causal: bool) -> str:
    """A head reads a token that has seen all others. By default, sentence-transformers takes the mean."""
    if is_reranker(config):
        return "lasttoken" if is_causal else "cls"
    return "mean" if config["pooling"] == "none" else str(config["pooling"])


def normalizes(config: Config) -> bool:
    """Where the file does not say, pooled vectors are normalized, as llama.cpp's programs do by default."""
    return bool(config.get("normalize_embeddings", config["pooling"] != "none"))
