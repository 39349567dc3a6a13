"""Comparing what a file and its source do with text: token ids, chat templates and end tokens."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qbench._families.read_back import MismatchError
from qbench._families.tokens import chat, special_ids
from qbench._families.tokens.named_templates import TEMPLATES
from qbench.nn._gguf.proof.original import Original, UncheckedError, asking
from qbench.nn._gguf.tokenizer import tokenizer_from

_TEXTS = (
    "Hello world",
    "",
    " leading, trailing ",
    "The QUICK brown fOx DON'T jump; it's they'LL camelCase_snake-kebab.",
    "In 1969, 1234567 cost $3.14 (x² + ½ = ٣٤)",
    "def f(x):\r\n\tif x:  # note\n\n\n        return {'a': [1,2]}   \n" + " " * 21,
    "Café naïve Über İstanbul straße ПриВет ΟΔΟΣ",
    "cafe\u0301 \u212b \ufb01ne \uff21\uff42 \u1112\u1161\u11ab",
    "山川と中文字、カナー。한국어 हिन्दी ภาษาไทย مَرْحَبًا",
    "a🙂b 👩\u200d🚀\u00a0c\u3000d\ufeffe\x01f\u2581g",
    "https://a.b/c?d=e&f <b>x</b> ... !!! " + "ab" * 30,
)
_SAMPLED_TOKENS = 64  # added ones from each end, and as many others
_CHAT = [{"role": role, "content": f"Text {n}."} for n, role in enumerate(("user", "assistant", "user"))]


class Tokenizers:
    def __init__(self, metadata: dict[str, Any], original: Original) -> None:
        self._original, self._size = original, len(metadata.get("tokenizer.ggml.tokens", ()))
        try:
            self._written = tokenizer_from(metadata, Path("the file"))
        except ValueError as error:
            raise MismatchError(f"that its tokenizer does not load ({error})") from None

    def compare_ids(self) -> None:
        differences = []
        for source in self._original.tokenizers():
            if not (difference := self._difference(source)):
                return
            differences.append(difference)
        raise MismatchError(differences[-1])

    def _difference(self, source: Any) -> str | None:
        with asking("its tokenizer"):
            added = sorted(at for at in source.added_tokens_decoder if at < self._size)
            markers = source.convert_ids_to_tokens(
                sorted({*added[:_SAMPLED_TOKENS], *added[-_SAMPLED_TOKENS:]})
            )
            spread = np.linspace(0, min(source.vocab_size, self._size) - 1, _SAMPLED_TOKENS).astype(int)
            texts = [*_TEXTS, *(f"{each}a {each} b{each}\nc" for each in markers), source.decode(spread)]
            stated = self._original.stated_ids()
            moved = {
                at: stated.get(each.content, at)
                for at, each in source.added_tokens_decoder.items()
                if at >= source.vocab_size
            }
            wanted = [[moved.get(at, at) for at in source.encode(text)] for text in texts]
        for text, ids in zip(texts, wanted, strict=True):
            # A token past the embeddings cannot be in the file, and the model could not take it.
            if max(ids, default=0) < self._size and (found := self._written.encode(text)) != ids:
                at = _parting(found, ids)
                return (
                    f"the token ids of {text!r:.80}: from token {at} on, the source has {ids[at : at + 4]} "
                    f"and the file {found[at : at + 4]}"
                )
        return None

    def compare_templates(self) -> None:
        source = next(self._original.tokenizers())
        wanted, found = _templates(source), _templates(self._written)
        for name in sorted({*wanted, *found.keys() - {"rerank"}}):  # which a reranker's file adds
            if wanted.get(name) != found.get(name):
                at = _parting(wanted.get(name, ""), found.get(name, ""))
                raise MismatchError(f"the {name} chat template, from character {at} on")
        template = wanted.get("default", "")
        text = template and _rendered(template, source)
        if text and (own := _rendered(template, self._written) or "") != text:
            at = _parting(own, text)
            raise MismatchError(
                f"a chat, where the source has {text[at:]!r:.40} and the file {own[at:]!r:.40}"
            )


def _parting(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The first index at which they differ."""
    pairs = itertools.zip_longest(one, other)
    return next((at for at, (first, second) in enumerate(pairs) if first != second), 0)


def _templates(tokenizer: Any) -> dict[str, str]:
    """By name, which in a file has only letters and digits."""
    given = tokenizer.chat_template or {}
    named = {"default": given} if isinstance(given, str) else given
    named = {name: TEMPLATES.get(text, text) for name, text in named.items()}  # some are only names
    return {re.sub("[^A-Za-z0-9]", "_", name): text.removeprefix("\ufeff") for name, text in named.items()}


def _rendered(template: str, tokenizer: Any) -> str | None:
    """None if it refuses the chat. A template is a stranger's program, so transformers does not run it."""
    try:
        variables = tokenizer.special_tokens_map | {"add_generation_prompt": True}
        timeless = template.replace("strftime_now(", "(")  # the clock moves between two calls
        return chat.render(timeless, [_CHAT], variables)[0].text
    except Exception:  # it can fail in any way
        return None


def compare_ends(metadata: Mapping[str, Any], written: Any, original: Original) -> None:
    """The file may also end where the source's config or tokenizer does, and where llama.cpp always does."""
    size, settings = written.config.vocab_size, original.generation_config()
    ids = functools.partial(_ids, size)
    wanted, found = ids(settings.eos_token_id), ids(written.generation_config.eos_token_id)
    if lost := wanted - found:
        raise MismatchError(f"its end tokens: the source stops at {min(lost)}, and the file does not")
    unstated = {key: value for key, value in metadata.items() if not re.search("(eo[stm])_token_id", key)}
    extra = found - wanted - ids(special_ids(unstated, size)["eos_token_id"])
    if (extra := extra - ids(getattr(original.config(), "eos_token_id", None))) and original.has_tokenizer:
        try:
            tokenizer = next(original.tokenizers())
            end = original.stated_ids().get(tokenizer.eos_token, tokenizer.eos_token_id)
            extra -= ids([end or 0, *tokenizer.encode("")[-1:]])
        except UncheckedError:
            extra = set()
        if extra:
            raise MismatchError(f"its end tokens: the file stops at {min(extra)}, and the source does not")
    if lost := ids(getattr(settings, "suppress_tokens", None)) - ids(
        written.generation_config.suppress_tokens
    ):
        raise MismatchError(f"its suppressed tokens: the source never writes {min(lost)}, and the file may")


def _ids(size: int, given: Any) -> set[int]:
    return {int(at) for at in np.ravel([] if given is None else given) if 0 <= at < size}
