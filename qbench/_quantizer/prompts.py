"""The words that an embedder or a reranker reads around each text, as a file's metadata."""

from __future__ import annotations

from typing import Any

from qbench._errors import import_for_models
from qbench._families import pooled
from qbench._families.json_files import read_object
from qbench._families.tokens import chat
from qbench._families.tokens.vocabulary import TEMPLATE, Vocabulary
from qbench._quantizer.pooling import Steps

# What Qwen3-Reranker was trained to read.
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def for_embedder(metadata: dict[str, Any], steps: Steps) -> dict[str, Any]:
    """One that was trained on messages reads each text in its chat template."""
    if "message" not in (_settings(steps).get("modality_config") or ()):
        return _prefix(steps)
    if not (template := _rendered(metadata, steps, {"user": "{document}"})):
        raise ValueError("it embeds messages, but its chat template does not show a user's text")
    return {pooled.TEXT_TEMPLATE: template}


def for_reranker(metadata: dict[str, Any], steps: Steps, is_language_model: bool) -> dict[str, Any]:
    """llama.cpp's template for a pair. A model with a classifier may read the bare texts instead."""
    if pooled.PAIR_TEMPLATE in metadata:
        return {}
    template = _rendered(metadata, steps, {"query": "{query}", "document": "{document}"})
    if not (template := template or _QWEN_PROMPT * is_language_model):
        return _prefix(steps)
    return {pooled.PAIR_TEMPLATE: template, f"{TEMPLATE}s": [*metadata.get(f"{TEMPLATE}s", ()), "rerank"]}


def _prefix(steps: Steps) -> dict[str, Any]:
    return {pooled.PROMPT: prompt} if (prompt := steps.prompt()) else {}


def _settings(steps: Steps) -> dict[str, Any]:
    return read_object(steps.path / "sentence_bert_config.json")


def _rendered(metadata: dict[str, Any], steps: Steps, contents: dict[str, str]) -> str:
    """A message for each role, as sentence-transformers sends them. Empty if the template drops one."""
    if TEMPLATE not in metadata:
        return ""
    roles = ({"system": prompt} if (prompt := steps.prompt()) else {}) | contents
    messages = [{"role": role, "content": content} for role, content in roles.items()]
    vocabulary = Vocabulary(metadata)
    variables = {name: vocabulary.tokens[at] for name, at in vocabulary.named_roles().items()}
    variables |= (_settings(steps).get("processing_kwargs") or {}).get("chat_template") or {}
    try:
        text = chat.render(metadata[TEMPLATE], [messages], variables)[0].text
    except import_for_models("jinja2").TemplateError:
        return ""
    return text if all(content in text for content in contents.values()) else ""
