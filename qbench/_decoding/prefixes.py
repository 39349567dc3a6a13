"""Texts that a model has read, kept so that a prompt which starts like one of them need not be read again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qbench._decoding.cache import Cache, Context, nbytes_of

_MOST_CONTEXTS, _MOST_BYTES = 32, 1 << 30
_ALWAYS_KEPT = 4  # all that a conversation's last turn stores, however long it is


class Prefixes:
    """It takes no lock: of two threads that store at once, one may be forgotten."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._stored: list[Context] = []  # the newest first

    def longest(self, ids: Sequence[int], has_long_rope: bool) -> Context:
        """The longest start of these ids from which a step can go on."""
        wanted, best = np.array(ids, np.int32), self._cache.empty
        for context in self._stored:
            if (
                context.has_long_rope == has_long_rope
                and (length := _common(context.ids, wanted)) > best.length
            ):
                best = self._cache.trimmed(context, length) or best
        return best

    def store(self, context: Context) -> None:
        stored = [context, *(each for each in self._stored if not self._replaces(context, each))]
        while (
            len(stored) > _MOST_CONTEXTS
        ):  # a short text is cheap to read again, and an old one unlikely to come
            del stored[min(range(_ALWAYS_KEPT, len(stored)), key=lambda age: stored[age].length / age)]
        while len(stored) > _ALWAYS_KEPT and nbytes_of(stored) > _MOST_BYTES:
            stored.pop()
        self._stored = stored

    def _replaces(self, new: Context, old: Context) -> bool:
        """Even for all but the old one's last token, which is what its prompt needs if it comes again."""
        is_start = new.has_long_rope == old.has_long_rope and new.packed_ids.startswith(old.packed_ids)
        if not is_start or new.length == old.length:
            return is_start
        return not self._cache.recurrent and self._cache.trimmed(new, old.length - 1) is not None


def _common(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    return int(np.append(a[:size] != b[:size], True).argmax())
