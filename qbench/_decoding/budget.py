"""How much memory an engine's caches may take."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from qbench._decoding.prefixes import Prefixes
from qbench._memory import available_memory

_SHARE = 0.5  # of what the caches have and what is free
_FRESH_SECONDS = 1.0


class Budget:
    def __init__(self, stores: Sequence[Prefixes]) -> None:
        """One store for each cache."""
        self._stores, self._limit, self._asked = stores, 0, -math.inf

    @property
    def used(self) -> int:
        return sum(store.cache.nbytes for store in self._stores)

    def limit(self) -> int:
        if (now := time.monotonic()) > self._asked + _FRESH_SECONDS:
            self._limit, self._asked = int(_SHARE * (available_memory() + self.used)), now
        return self._limit

    def nbytes_for(self, count: int) -> int:
        """What so many more tokens of a sequence may take."""
        return sum(store.cache.nbytes_for(count) for store in self._stores)

    def make_room(self, nbytes: int, spared: int = 0) -> bool:
        """Forget the oldest stored texts until it fits, but for the `spared` newest. Whether it then does."""
        while self.used + nbytes > self.limit():
            if len((fullest := max(self._stores, key=lambda each: len(each.stored))).stored) <= spared:
                return False
            fullest.stored.pop()
        return True
