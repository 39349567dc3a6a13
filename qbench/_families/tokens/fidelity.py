"""Writes down what a tokenizer does beyond what GGUF's keys say."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from qbench._families.tokens import backend
from qbench._families.tokens.pipeline import (
    FLAGS,
    LONGEST_WORD,
    STAGES,
    TOKEN_NAME,
    Pipeline,
    is_bounded,
    state_of,
    without_pipeline,
)
from qbench._families.tokens.special import SpecialTokens, TokenType
from qbench._families.tokens.vocabulary import Vocabulary

_NOT_OPTIONS = ("type", "vocab", "merges", "dropout")
NO_LIMIT = 1 << 40  # transformers writes 1e30 for none


def with_pipeline(
    metadata: Mapping[str, Any],
    tokenizer: Any,
    max_length: int | None = None,
    named: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """With the keys that make qbench give the ids of `tokenizer`, a `tokenizers.Tokenizer`.

    `metadata` has GGUF's keys for it, and `named` is its `special_tokens_map`.
    """
    metadata = without_pipeline(metadata)
    vocabulary = Vocabulary(metadata, pipeline=Pipeline({"pre_tokenizer": None}))  # so any name will do
    source = json.loads(tokenizer.to_str())
    tokens, model = backend.spelled(vocabulary), source["model"]
    known = {at: text for text, at in tokenizer.get_vocab().items() if at < len(tokens)}
    # transformers closes the gaps between added tokens' ids. The checkpoint's files have the right ones.
    elsewhere = {text for at, text in enumerate(tokens) if at not in known}
    known = {at: text for at, text in known.items() if text not in elsewhere}
    spellings = {at: text for at, text in known.items() if tokens[at] != text}
    added: dict[int, Any] = dict.fromkeys(known.keys() & set(vocabulary.of_types(*backend.MATCHED)))
    ends = SpecialTokens(metadata, len(tokens)).ends
    for token in source["added_tokens"]:
        if (at := token["id"]) in known:
            is_shown = vocabulary.types[at] == TokenType.USER_DEFINED  # such as gpt-oss's channels
            is_hidden = at in ends or (token["special"] and not is_shown)
            added[at] = {flag: token[flag] for flag in FLAGS} | {"special": is_hidden}
    options = {key: value for key, value in model.items() if key not in _NOT_OPTIONS}
    if "max_input_chars_per_word" in options:
        options["max_input_chars_per_word"] = min(options["max_input_chars_per_word"], LONGEST_WORD)
    stages = {name: source[name] for name in STAGES}
    for name in ("pre_tokenizer", "normalizer"):
        if not is_bounded(stages):  # no reader would run it, so llama.cpp's has to do
            del stages[name]
    merges = None
    if "merges" in model:
        ids = {text: at for at, text in enumerate(tokens)} | {text: at for at, text in known.items()}
        pairs = list(map(tuple, model["merges"]))
        if (
            vocabulary.model == "llama"
            or spellings
            or pairs != backend.listed_merges(vocabulary, tokens, ids)
        ):
            merges = np.array([ids[part] for pair in pairs for part in pair], np.int32)
    max_length = int(max_length) if max_length and 0 < max_length < NO_LIMIT else None
    frame = vocabulary.first, vocabulary.last
    variables = {} if named is None else _template_variables(vocabulary, named, known)
    pipeline = Pipeline(stages, options, spellings, added, frame, max_length, merges, variables)
    return metadata | pipeline.as_metadata()


def _template_variables(
    vocabulary: Vocabulary, named: Mapping[str, str], known: Mapping[int, str]
) -> dict[str, int | None]:
    """Qwen's config has a BOS and its tokenizer none, for one, so a template's bos_token is to be empty."""
    templates, by_keys = vocabulary.chat_template or "", vocabulary.named_roles()
    names = TOKEN_NAME.findall(templates if isinstance(templates, str) else " ".join(templates.values()))
    ids = {text: at for at, text in known.items() if text in named.values()}
    return {name: at for name in names if (at := ids.get(named.get(name, ""))) != by_keys.get(name)}


def is_described_by(metadata: Mapping[str, Any], tokenizer: Any) -> bool:
    """Whether these keys give this very `tokenizers.Tokenizer`."""
    with warnings.catch_warnings(action="ignore"):  # they were given when it was loaded
        built = backend.build(Vocabulary(metadata))
    return repr(built.get_added_tokens_decoder()) == repr(tokenizer.get_added_tokens_decoder()) and all(
        state_of(getattr(built, name)) == state_of(getattr(tokenizer, name)) for name in STAGES
    )
