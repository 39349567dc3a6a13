"""What a file says about the one row that its model gives for a text."""

from __future__ import annotations

from qbench._families.settings import Config

# Not keys of llama.cpp's, which leaves these to each caller.
NORMALIZE = "qbench.embedding.normalize"
PROMPT = "qbench.embedding.prompt"  # what goes before each text
TEXT_TEMPLATE = "qbench.embedding.template"  # or all that is read, with {document} in the place of the text
PAIR_TEMPLATE = "tokenizer.chat_template.rerank"  # with {query} and {document} in the places of the two
ANSWERS = ("yes", "no")  # the labels of a head whose score is the first logit less the second
DENSE = ("dense_2", "dense_3")  # the stems of the matrices that follow the pooling
CLASSIFIER = "cls.output"  # the stem of a reranker's last layer


def is_pooled(config: Config) -> bool:
    """Whether it is an embedder or a reranker. A decoder that generates has no such setting."""
    return "pooling" in config


def is_reranker(config: Config) -> bool:
    """Its model has a classification head, whose logits are the step's output."""
    return bool(config.get("pooling") == "rank")


def has_answers(config: Config) -> bool:
    return tuple(config.get("id2label", {}).values()) == ANSWERS


def dense_shapes(config: Config) -> dict[str, tuple[int, int]]:
    """By stem, in the order in which they are applied. Empty for most models."""
    inner, width = config.get("dense_size"), config["hidden_size"]
    return dict(zip(DENSE, [(inner, width), (width, inner)], strict=True)) if inner else {}


def pooling_of(config: Config, is_causal: bool) -> str:
    """A head reads a token that has seen all others. By default, sentence-transformers takes the mean."""
    if is_reranker(config):
        return "lasttoken" if is_causal else "cls"
    return "mean" if config["pooling"] == "none" else str(config["pooling"])


def normalizes(config: Config) -> bool:
    """Where the file does not say, pooled vectors are normalized, as llama.cpp's programs do by default."""
    return bool(config.get("normalize_embeddings", config["pooling"] != "none"))
