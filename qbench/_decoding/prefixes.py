"""Texts that a model has read, kept so that a prompt which starts like one of them need not be read again."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from qbench._decoding.cache import Cache, Context, nbytes_of

_MOST_CONTEXTS, _MOST_BYTES = 32, 1 << 30
_ALWAYS_KEPT = 6  # all that a conversation's last turn stores, however long it is


class Prefixes:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.stored: list[Context] = []  # the newest first

    def longest(self, ids: Sequence[int], has_long_rope: bool, others: Iterable[Context] = ()) -> Context:
        """The longest start of these ids from which a step can go on, here or in the other contexts."""
        wanted, best = array("i", ids).tobytes(), self.cache.empty
        for context in itertools.chain(others, self.stored):
            length = shared_length(context.packed_ids, wanted, best.length + 1)
            if length and context.has_long_rope == has_long_rope:
                best = self.cache.trimmed(context, length) or best
        return best

    def store(self, context: Context) -> None:
        if not context.length:
            return
        stored = [context, *(each for each in self.stored if not self._replaces(context, each))]
        # A short text is cheap to read again, and an old one unlikely to come.
        while len(stored) > _MOST_CONTEXTS:
            del stored[min(range(_ALWAYS_KEPT, len(stored)), key=lambda age: stored[age].length / age)]
        while len(stored) > _ALWAYS_KEPT and nbytes_of(stored) > _MOST_BYTES:
            stored.pop()
        self.stored = stored

    def _replaces(self, new: Context, old: Context) -> bool:
        """Whether it can be trimmed to all that the old one can."""
        return (
            new.has_long_rope == old.has_long_rope
            and new.packed_ids.startswith(old.packed_ids)
            and (new.length == old.length or not self.cache.recurrent)
            and all(a.first <= b.first for a, b in zip(new.tables, old.tables, strict=True))
        )


def shared_length(a: bytes, b: bytes, least: int) -> int:
    """Of the common start of two texts of int32 ids, or 0 if it is less than `least`."""
    if (size := min(len(a), len(b)) // 4) < least or a[: 4 * least] != b[: 4 * least]:
        return 0
    differences = np.frombuffer(a, np.int32, size) != np.frombuffer(b, np.int32, size)
    return int(differences.argmax()) if differences.any() else size
