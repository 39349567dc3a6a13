"""A caller's texts, checked, and taken a portion at a time, so that none is held for long."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from qbench._errors import blaming

# In a portion. Threads meet at its end, so it has work for some seconds.
_MOST_TEXTS, _MOST_CHARACTERS = 1 << 13, 1 << 22


class Inputs:
    """`checked` gives the form in which one input is read, or raises. `name` is the argument's."""

    def __init__(self, name: str, given: Any, checked: Callable[[Any], Any], hint: str) -> None:
        if not isinstance(given, Iterable) or isinstance(
            given, str | bytes | bytearray | Mapping | set | frozenset
        ):
            raise TypeError(hint)
        if hasattr(given, "columns"):  # whose iterator gives the columns, or their names
            raise TypeError("a table is not a list of texts; pass one of its columns")
        self.name, self._given, self._checked = name, given, checked
        # What can be read twice is checked first, so that a long job does not fail near its end.
        is_stored = isinstance(given, Sequence) or hasattr(given, "__array__")
        self.count = sum(1 for _ in self._each()) if is_stored else None

    def portions(self) -> Iterator[list[Any]]:
        portion, characters = [], 0
        for each in self._each():
            portion.append(each)
            characters += len(each)
            if len(portion) == _MOST_TEXTS or characters >= _MOST_CHARACTERS:
                yield portion
                portion, characters = [], 0
        if portion:
            yield portion

    def _each(self) -> Iterator[Any]:
        for number, each in enumerate(self._given):
            try:
                each = self._checked(each.as_py() if hasattr(each, "as_py") else each)  # Arrow's scalars
            except (TypeError, ValueError):
                with blaming(f"{self.name}[{number}]"):
                    raise
            yield each
