"""Guessing how a text goes on: as it did after the same last tokens before."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

_MATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the lengths that are searched for, and told apart
_CHANCES = (0.18, 0.4, 0.55, 0.68, 0.8, 0.86, 0.9, 0.93, 0.95, 0.98)  # of a guess after each, at first
_PRIOR_GUESSES = 10  # as how many those count


class Acceptance:
    """How often each kind of guess has been right."""

    def __init__(self, chances: Sequence[float]) -> None:
        self.chances, self._counts = list(chances), [_PRIOR_GUESSES] * len(chances)

    def record(self, kind: int, was_right: bool) -> None:
        self._counts[kind] = count = min(self._counts[kind] + 1, 64)  # a text changes its ways
        self.chances[kind] += (was_right - self.chances[kind]) / count


class Lookup:
    """It learns from every token, also from those for which its guess was not used."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, since strings are quick to search
        self._matched, self._source = 0, 0  # so many last tokens also stand before that place
        self._copied = 0  # where the last long match broke off, near which an edited text goes on
        self._acceptance = Acceptance(_CHANCES)

    def follow(self, ids: Sequence[int], prompt: int) -> None:
        """Catch up with the text, whose first so many tokens are the prompt."""
        if not self._text:
            self._text = "".join(map(chr, ids[:prompt]))
            self._search()
        for token in map(chr, ids[len(self._text) :]):
            is_right = bool(self._matched) and self._text[self._source] == token
            if self._matched:
                self._acceptance.record(_kind(self._matched), is_right)
            self._text += token
            if is_right:
                self._matched, self._source = self._matched + 1, self._source + 1
                self._copied = self._source if self._matched >= 6 else self._copied
            else:
                self._search()

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it is right if those before it are."""
        period, chances = len(self._text) - self._source, self._acceptance.chances
        for ahead in range(most if self._matched else 0):
            yield ord(self._text[self._source + ahead % period]), chances[_kind(self._matched + ahead)]

    def _search(self) -> None:
        text, self._matched = self._text, 0
        for length in _MATCHES:
            tail = text[-length:]
            found = text.find(tail, max(0, self._copied - length), self._copied + 16) if self._copied else -1
            if not 0 <= found < len(text) - length and (found := text.rfind(tail, 0, -1)) < 0:
                return
            self._matched, self._source = length, found + length


def _kind(matched: int) -> int:
    return bisect.bisect(_MATCHES, matched) - 1
