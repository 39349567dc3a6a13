"""Texts, and pairs of them, as the tokens that an embedder or a reranker reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qbench._families.tokens.codec import built

_CHARACTERS_PER_TOKEN = 16  # at first, in the guess at how much of a long text to tokenize


class Encoding:
    """It cuts texts to `length` tokens as transformers does: the longer of a pair first, and from the end."""

    def __init__(self, metadata: Mapping[str, Any], context: int, length: int | None) -> None:
        """Without a `length`, it takes the tokenizer's own, within the model's `context`."""
        vocabulary, self._tokenizer = built(metadata)
        self.length = length or min(context, vocabulary.max_length() or context)
        if self.length <= (frame := self._tokenizer.num_special_tokens_to_add(False)):
            raise ValueError(f"a context of {self.length} leaves no room beside {frame} special tokens")

    def encode(self, *texts: str) -> tuple[list[int], list[int], bool]:
        """The ids and types of one text or a pair, and whether any token had to go."""
        first, second = (*map(self._start_of, texts), None)[:2]
        parts = [first] if second is None else [first, second]
        room = self.length - self._tokenizer.num_special_tokens_to_add(second is not None)
        if room < len(parts):
            raise ValueError(f"a context of {self.length} leaves no room for a pair of texts")
        if is_cut := sum(map(len, parts)) > room:
            *shorter, longer = sorted(parts, key=len)
            for part in shorter:
                part.truncate(min(len(part), room // 2))
            longer.truncate(room - sum(map(len, shorter)))
        whole = self._tokenizer.post_process(first, second)
        return whole.ids, whole.type_ids, is_cut

    def _start_of(self, text: str) -> Any:
        """Its tokens. A long text gives many more than fit, so where it is cut changes none that stay."""
        characters = _CHARACTERS_PER_TOKEN * self.length + 1024
        while True:
            try:
                (part := text[:characters]).encode()
            except UnicodeEncodeError:
                raise ValueError("it is not valid UTF-8") from None
            # This form lets other threads run. With one text it starts none of its own.
            (tokens,) = self._tokenizer.encode_batch_fast([part], add_special_tokens=False)
            if characters >= len(text) or len(tokens) > 2 * self.length + 64:
                return tokens
            characters *= 4
