"""The one decoding loop: take in what waits, run a step, and let the caller choose the next tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from qbench._decoding.cache import Context
from qbench._decoding.runner import Feed, Runner


@dataclass(eq=False)
class Text:
    """A sequence that grows. Its `context` has what the model has read of it, and `unread` the rest."""

    context: Context
    unread: Sequence[int]
    positions: Sequence[int]  # of the unread tokens
    anchor: int | None = None  # as in a `Feed`
    is_done: bool = False

    def append(self, token: int) -> None:
        """After a step has read all before it."""
        self.unread, self.positions = [token], [self.positions[-1] + 1]


_Text = TypeVar("_Text", bound=Text)


def decode(runner: Runner, texts: Iterable[_Text], most: int) -> Iterator[tuple[list[_Text], np.ndarray]]:
    """Yields up to `most` texts with their next logits. The caller appends to each, or marks it as done."""
    waiting, running = iter(texts), list[_Text]()
    while running := running + list(itertools.islice(waiting, most - len(running))):
        contexts, logits = runner.run([_feed(runner, text) for text in running])
        for text, context in zip(running, contexts, strict=True):
            text.context = context
        yield running, logits
        running = [text for text in running if not text.is_done]


def _feed(runner: Runner, text: Text) -> Feed:
    context = text.context
    if context.length and runner.takes_long_rope(text.positions[-1] + 1) != context.has_long_rope:
        # It has passed the short context, and so is read again with the long factors.
        return Feed(runner.cache.empty, [*context.ids.tolist(), *text.unread], anchor=text.anchor)
    return Feed(context, text.unread, 1, text.positions, anchor=text.anchor)
