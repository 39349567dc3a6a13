"""One turn of decoding: a step reads more of some texts, and gives the logits of what may follow them."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from qbench._decoding.cache import Context
from qbench._decoding.runner import Feed, Runner


class Text:
    """A sequence that grows. Its `context` has what the model has read of its `ids`."""

    def __init__(
        self,
        context: Context,
        unread: Sequence[int],
        positions: Sequence[int] | None = None,
        anchor: int | None = None,
    ) -> None:
        """`positions` and `anchor` are as in a `Feed` of the unread tokens."""
        self.context, self.positions, self.anchor, self.is_done = context, positions, anchor, False
        self.ids = array("i", context.packed_ids)
        self.ids.extend(unread)

    @property
    def unread(self) -> int:
        return len(self.ids) - self.context.length

    @property
    def last_position(self) -> int:
        return max(self.positions) if self.positions else len(self.ids) - 1

    def append(self, token: int) -> None:
        """After a step has read all before it."""
        self.ids.append(token)
        if self.positions:
            self.positions = [self.positions[-1] + 1]


_Text = TypeVar("_Text", bound=Text)


class Part(NamedTuple, Generic[_Text]):
    """What one step reads of a text: so many of its unread tokens, and after the last of them a guess."""

    text: _Text
    tokens: int
    draft: Sequence[int] = ()


def read(runner: Runner, parts: Sequence[Part[_Text]], logits: np.ndarray | None = None) -> np.ndarray:
    """A text that is read to its end gets a row of logits, and one more for each token of its draft."""
    contexts, logits = runner.run([_feed(runner, *part) for part in parts], logits)
    for part, context in zip(parts, contexts, strict=True):
        part.text.context = context
    return logits


def in_lockstep(runner: Runner, texts: list[Text]) -> Iterator[np.ndarray]:
    """The next logits of all texts that are not done, for a caller who then appends a token to each."""
    while texts := [text for text in texts if not text.is_done]:
        yield read(runner, [Part(text, text.unread) for text in texts])


def _feed(runner: Runner, text: Text, count: int, draft: Sequence[int]) -> Feed:
    context, positions, stop = text.context, text.positions, text.context.length + count
    last = text.last_position
    if context.length and runner.takes_long_rope(last + 1) != context.has_long_rope:
        # It has passed the short context, and so is read again with the long factors.
        context, positions = runner.cache.empty, None
    kept = 1 + len(draft) if stop == len(text.ids) else 0
    return Feed(context, [*text.ids[context.length : stop], *draft], kept, positions, last, text.anchor)
