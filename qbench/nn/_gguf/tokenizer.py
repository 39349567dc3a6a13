"""A transformers tokenizer from a GGUF file's metadata, and the metadata of a transformers tokenizer."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from qbench._errors import blaming, import_for_models
from qbench._families.tokens.codec import built
from qbench._families.tokens.pipeline import PIPELINE, Pipeline, state_of
from qbench._families.tokens.special import PREFIX, ROLES
from qbench._families.tokens.vocabulary import fitting_name
from qbench._hub import gguf_path
from qbench.gguf import open_gguf


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """A transformers tokenizer for a GGUF file, by path or by Hub name.

    It gives the checkpoint's ids if qbench converted the file, and else llama.cpp's.
    """
    path = gguf_path(path)
    with open_gguf(path) as file:
        metadata = file.metadata
    return tokenizer_from(metadata, path)


def tokenizer_from(metadata: dict[str, Any], path: Path) -> Any:
    """`path` is the file that the metadata came from."""
    if f"{PREFIX}tokens" not in metadata:
        raise ValueError(f"{path} holds no tokenizer")
    import_for_models("transformers")
    from qbench.nn._gguf.file_tokenizer import TokenizersBackend

    with blaming(str(path)):
        vocabulary, backend = built(metadata)
    tokenizer = TokenizersBackend.around(backend, vocabulary, name_or_path=str(path.absolute().parent))
    stored = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    tokenizer._origin = stored, _settings(tokenizer), _added(tokenizer)
    return tokenizer


def metadata_of(tokenizer: Any, size: int) -> dict[str, Any]:
    """The `tokenizer.*` keys for a model with `size` rows of embeddings."""
    from qbench._families.tokens import fidelity

    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(f"tokenizer must be a fast transformers tokenizer, not {type(tokenizer).__name__}")
    backend, length, named = (
        tokenizer.backend_tokenizer,
        tokenizer.model_max_length,
        tokenizer.special_tokens_map,
    )
    if not hasattr(tokenizer, "_origin"):
        return fidelity.with_pipeline(_converted(tokenizer, size), backend, length, named)
    metadata = _changed(tokenizer, size)
    # llama.cpp knows Phi-3's blanks by the model's name, which the caller writes.
    name = fitting_name("", {each.content: each.rstrip for each in tokenizer.added_tokens_decoder.values()})
    if length == tokenizer.init_kwargs.get("model_max_length"):  # which may only be the model's context
        length = Pipeline.read(metadata, max(size, len(tokenizer))).max_length
    is_plain = PIPELINE not in metadata and not (length and length < fidelity.NO_LIMIT)
    if is_plain and fidelity.is_described_by(metadata | {"general.name": name}, backend):
        return metadata
    return fidelity.with_pipeline(metadata, backend, length, named)


def _changed(tokenizer: Any, size: int) -> dict[str, Any]:
    """The keys of the file that it came from, with what a user has changed since."""
    stored, settings, added = tokenizer._origin
    now = _settings(tokenizer)
    metadata = stored | {key: now.get(key) for key in settings | now if now.get(key) != settings.get(key)}
    changed = {at: token for at, token in _added(tokenizer).items() if token != added.get(at)}
    if changed or size != len(stored[f"{PREFIX}tokens"]):
        metadata |= _resized(stored, changed, size)
    return {key: value for key, value in metadata.items() if value is not None}


def _converted(tokenizer: Any, size: int) -> dict[str, Any]:
    from qbench._families.tokens.conversion import metadata_from

    settings = tokenizer.special_tokens_map | {"chat_template": tokenizer.chat_template}
    try:
        return metadata_from(json.loads(tokenizer.backend_tokenizer.to_str()), settings, size)
    except ValueError as error:
        raise ValueError(f"cannot convert the tokenizer: {error}") from None


def _settings(tokenizer: Any) -> dict[str, Any]:
    """The keys that a user can change, apart from the tokens."""
    from qbench._families.tokens.conversion import frame, templates

    framed = frame(state_of(tokenizer.backend_tokenizer.post_processor))
    values = {f"add_{role}_token": role in framed for role in ("bos", "eos")}
    for role, key in ROLES.items():
        if (text := tokenizer.special_tokens_map.get(f"{role}_token")) is not None:
            values[f"{key}_token_id"] = at = tokenizer.backend_tokenizer.token_to_id(text)
            if at is None:
                raise ValueError(f"the tokenizer's {role}_token {text!r} is not among its tokens")
    return {PREFIX + key: value for key, value in values.items()} | templates(tokenizer.chat_template)


def _added(tokenizer: Any) -> dict[int, tuple[str, bool]]:
    return {at: (token.content, token.special) for at, token in tokenizer.added_tokens_decoder.items()}


def _resized(stored: dict[str, Any], added: dict[int, tuple[str, bool]], size: int) -> dict[str, Any]:
    from qbench._families.tokens.conversion import PADDING_SCORE, added_token, padding_token

    tokens = stored[f"{PREFIX}tokens"]
    types = stored.get(f"{PREFIX}token_type", np.full(len(tokens), TokenType.NORMAL)).tolist()
    listed = list(zip(tokens, types, strict=False))
    listed += map(padding_token, range(len(listed), max(size, max(added, default=0) + 1)))
    for at, (text, is_special) in added.items():
        listed[at] = added_token(text, is_special, stored[f"{PREFIX}model"])
    if lost := [text for text, kind in listed[size:] if kind != TokenType.UNUSED]:
        raise ValueError(
            f"the tokenizer's token {lost[0]!r} is past the model's {size} embeddings; "
            "call model.resize_token_embeddings(len(tokenizer))"
        )
    values = {
        f"{PREFIX}tokens": [text for text, _ in listed[:size]],
        f"{PREFIX}token_type": np.array([kind for _, kind in listed[:size]], np.int32),
    }
    if (scores := stored.get(f"{PREFIX}scores")) is not None:
        values[f"{PREFIX}scores"] = np.pad(scores, (0, size), constant_values=PADDING_SCORE)[:size]
    return values
