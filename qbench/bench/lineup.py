"""What the runner times in one case. A user's cases become a Lineup; a built-in suite may give its own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, TypeVar

from qbench.bench.definition import Case, Skip

T = TypeVar("T")


@dataclass(frozen=True)
class Variant(Case):
    """One way for an entrant to run, such as a layout of its weights. The fastest that is right counts."""

    _: KW_ONLY
    layout: str = ""
    # Gives the NMSE, or raises Mismatch. Without it, the result is compared with the first entrant's.
    check: Callable[[], float] | None = None
    repeats: int = 1  # how often one `execute` does the work
    turns: int = 0  # on a GPU, the calls that go round its copies of the data; a graph then replays them
    # For a share of the roofline: whether `nbytes` come from memory, and the peak that bounds `operations`.
    is_cold: bool | None = None
    arithmetic: str | None = None
    working_set: float = (
        math.inf
    )  # the bytes that it goes through again and again, of which some stay in cache
    float_operations: float = 0  # those of `operations` that the float32 peak bounds instead
    times_itself: bool = False  # `execute` gives the seconds that count, as from another process


class Kept:
    """What one caller's entrants have loaded, for as long as the cases are about the same subject."""

    def __init__(self) -> None:
        self._subject: Hashable = None
        self._values: dict[Hashable, Any] = {}
        self._stack = contextlib.ExitStack()

    def __call__(self, key: Hashable, load: Callable[[contextlib.ExitStack], T]) -> T:
        if key not in self._values:
            self._values[key] = load(self._stack)
        return self._values[key]

    def turn_to(self, subject: Hashable) -> None:
        if subject != self._subject:
            self.close()
            self._subject = subject

    def close(self) -> None:
        self._values.clear()
        self._stack.close()


@dataclass(frozen=True)
class Entrant:
    """`variants` is called only if the entrant is wanted. It may raise Skip."""

    variants: Callable[[Kept], Sequence[Case]]
    parameters: Mapping[str, Any] = field(default_factory=dict)  # for its entry
    stored_name: str = ""  # with it, its entry has no name or parameter from the benchmark


@dataclass(frozen=True)
class Lineup:
    entrants: Mapping[str, Entrant]
    subject: Hashable = None
    case: str = ""  # in place of the instance's name
    baselines: Collection[str] = ()  # entrants of which only the fastest matters
    checks_itself: bool = True  # or else the first entrant runs even if it is not wanted, as the reference
    has_users_code: bool = False  # as kernels, which may run on Numba's threads

    @classmethod
    def of(cls, made: Any) -> Lineup:
        """The lineup for whatever a benchmark's function has returned."""
        if isinstance(made, Lineup):
            return made
        named = {str(name): each for name, each in made.items()} if isinstance(made, Mapping) else {"": made}
        if not named:
            raise ValueError("the benchmark's function returned no implementations")
        return cls({name: _entrant(each) for name, each in named.items()}, checks_itself=False)


def _entrant(given: Any) -> Entrant:
    def variants(_: Kept) -> list[Case]:
        if isinstance(given, Skip):
            raise given
        return [given if isinstance(given, Case) else Case(given)]

    return Entrant(variants)


def as_variant(case: Case) -> Variant:
    if isinstance(case, Variant):
        return case
    return Variant(**{each.name: getattr(case, each.name) for each in fields(Case)})
