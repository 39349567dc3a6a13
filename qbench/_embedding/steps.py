"""A job's texts as steps that are full and fit the cache, and the threads that take them.

In a long job each thread tokenizes and runs steps of its own. So no thread waits for another or for Python,
and no activation moves between cores. A short job's steps are shared by all threads, as a prompt's are.
"""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable, Iterator

import numpy as np

from qbench._decoding.runner import MOST_TOKENS
from qbench._embedding.reader import Reader, Text
from qbench_kernels.codegen import threads

_OWN_TOKENS, _FEWEST_TOKENS = 384, 96  # in a step of one thread
_STEPS_WAITING = 3  # for each thread. With more texts to choose from, steps are fuller and take fewer sizes
_REFILL = 4  # times as many are tokenized in one go, since each step drives the tokenizer out of the cache


def read_all(
    reader: Reader,
    count: int,
    text_at: Callable[[int], Text],
    pooling: str,
    take: Callable[[list[Text], np.ndarray], None],
) -> None:
    """Give `take` each step's texts and rows. It and `text_at` are called from several threads at once.

    `text_at` gives texts that `Reader.check` would pass. Empty ones are left out.
    """
    workers = threads.get_num_threads()
    waiting = _Waiting(count, text_at, _STEPS_WAITING * workers * _OWN_TOKENS)

    def work(most: int, sharers: int) -> Iterator[None]:
        while texts := waiting.next_step(most, sharers):
            take(texts, reader.read(texts, pooling))
            yield

    if not reader.is_causal and workers > 1 and count >= 2 * workers and waiting.fill(workers * _OWN_TOKENS):
        threads.on_each_thread(lambda: work(_OWN_TOKENS, workers))
    else:
        for _ in work(MOST_TOKENS if workers > 1 else _OWN_TOKENS, 1):
            pass


class _Waiting:
    """The texts that have been tokenized and not yet read, of which there are never many."""

    def __init__(self, count: int, text_at: Callable[[int], Text], wanted: int) -> None:
        self._text_at, self._wanted = text_at, wanted
        self._numbers, self._lock = iter(range(count)), threading.Lock()
        self._texts: list[Text] = []  # by length
        self._tokens = 0

    def fill(self, tokens: int) -> bool:
        """Whether there were enough texts for so many."""
        while self._tokens < tokens:
            with self._lock:
                number = next(self._numbers, None)
            if number is None:
                return False
            if (text := self._text_at(number)).ids:
                with self._lock:
                    bisect.insort(self._texts, text, key=_length)
                    self._tokens += len(text.ids)
        return True

    def next_step(self, most: int, sharers: int) -> list[Text]:
        """The longest text, and then again and again the longest that still fits."""
        is_ending = self._tokens < self._wanted and not self.fill(_REFILL * self._wanted)
        step = list[Text]()
        with self._lock:
            if is_ending and sharers > 1:  # shorter steps, so that the threads finish together
                most = min(
                    most, max(_FEWEST_TOKENS, self._tokens // sharers // _FEWEST_TOKENS * _FEWEST_TOKENS)
                )
            room = most
            fitting = len(self._texts)
            while fitting:
                step.append(self._texts.pop(fitting - 1))
                room -= _length(step[-1])
                fitting = bisect.bisect_right(self._texts, room, key=_length)
            self._tokens -= most - room
        return step


def _length(text: Text) -> int:
    return len(text.ids)
