"""Texts, and pairs of them, as the tokens that an embedder or a reranker reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qbench._families.tokens.codec import built
from qbench._families.tokens.limits import LONGEST_RUN, check_limits, without_panics

_CHARACTERS_PER_TOKEN = 16  # at first, in the guess at how much of a long text to tokenize


class Encoding:
    """It cuts texts to `length` tokens as transformers does: the longer of a pair first, and from the end."""

    def __init__(self, metadata: Mapping[str, Any], context: int, length: int | None) -> None:
        """Without a `length`, it takes the tokenizer's own, within the model's `context`."""
        vocabulary, self._tokenizer = built(metadata)
        self.length = length or min(context, vocabulary.max_length() or context)
        self.tokens = len(vocabulary.tokens)
        if self.length <= (frame := self._tokenizer.num_special_tokens_to_add(False)):
            raise ValueError(f"a context of {self.length} leaves no room beside {frame} special tokens")
        self._characters = _CHARACTERS_PER_TOKEN * self.length + 1024
        # So a huge text costs little even if it has few tokens, as one of blanks or a single word has.
        self._most_characters = max(self._characters, LONGEST_RUN // 4)

    def checked(self, text: str) -> str:
        """As much as can be read of it, and one character to show that it goes on."""
        text = text[: self._most_characters + 1]
        try:
            if not text.isascii():
                text.encode()
        except UnicodeEncodeError:
            raise ValueError("it is not valid UTF-8") from None
        return text

    def encode(self, *texts: str) -> tuple[list[int], list[int] | None, bool]:
        """For one `checked` text or a pair: the ids, the types of a pair's, and whether any was cut."""
        ids, types, is_cut = self._encode(*texts)
        return ids, types, is_cut or max(map(len, texts)) > self._most_characters

    def _encode(self, *texts: str) -> tuple[list[int], list[int] | None, bool]:
        is_pair, is_short = len(texts) > 1, max(map(len, texts)) <= self._characters
        whole = self._tokens_of(texts, framed=True) if is_short else None
        if whole is not None and len(whole) <= self.length:
            return whole.ids, whole.type_ids if is_pair else None, False
        parts = list(map(self._start_of, texts))
        if (room := self.length - self._tokenizer.num_special_tokens_to_add(is_pair)) < len(parts):
            raise ValueError(f"a context of {self.length} leaves no room for a pair of texts")
        is_cut = sum(map(len, parts)) > room
        if is_cut:
            *shorter, longer = sorted(parts, key=len)
            for part in shorter:
                _cut(part, room // 2)
            _cut(longer, room - sum(map(len, shorter)))
        whole = self._tokenizer.post_process(*parts)
        return whole.ids, whole.type_ids if is_pair else None, is_cut

    def _start_of(self, text: str) -> Any:
        """Its tokens. A long text gives many more than fit, so where it is cut changes none that stay."""
        characters = self._characters
        while True:
            tokens = self._tokens_of((text[:characters],), framed=False)
            if characters >= len(text) or len(tokens) > 2 * self.length + 64:
                return tokens
            characters *= 4

    def _tokens_of(self, texts: tuple[str, ...], *, framed: bool) -> Any:
        check_limits(self._tokenizer, texts)
        with without_panics():
            # This form lets other threads run. With one input it needs none of its own.
            return self._tokenizer.encode_batch_fast(
                [texts if texts[1:] else texts[0]], add_special_tokens=framed
            )[0]


def _cut(tokens: Any, length: int) -> None:
    """The library keeps what it cuts off in pieces, and frames each with each of the other text's."""
    tokens.truncate(length + 1)
    tokens.truncate(length)  # which leaves it one piece, of one token
