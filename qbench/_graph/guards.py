"""Guards: the conditions on the batch size and the scalar arguments under which a trace holds."""

from __future__ import annotations

import contextvars
import operator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from qbench_kernels.graph import sizes
from qbench_kernels.graph.sizes import Size

BATCH_SOURCE = -1  # stands for the batch size among the numbers of inputs
STATE_SOURCE = -2  # and this for a number that an earlier call left in the module
RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


class UnsupportedError(Exception):
    """An operator in the table cannot take these arguments."""


class RefusedError(ValueError):
    """The module does something that no static graph can."""


class RetraceError(Exception):
    """The trace has to start again, with the batch size fixed."""


@dataclass
class Guards:
    inputs: tuple[Any, ...]  # the example
    batch: int  # its batch size
    conditions: set[tuple[Size, str, Size]] = field(default_factory=set)
    fixed_by: str = ""  # what needs the batch size to be the example's
    pinned: set[int] = field(default_factory=set)  # scalar arguments that have to keep their values
    types: dict[int, type] = field(default_factory=dict)  # and those that have to keep their types

    def broken_by(self, batch: int) -> list[str]:
        return sorted(
            f"{left} {relation} {right}"
            for left, relation, right in self.conditions
            if not RELATIONS[relation](sizes.at(left, batch), sizes.at(right, batch))
        )


current_guards: contextvars.ContextVar[Guards] = contextvars.ContextVar("guards")


def holds(left: Size, relation: str, right: Size) -> bool:
    """Compare sizes as in the example, and from now on accept only batches that compare alike."""
    guards = current_guards.get()
    outcome = bool(RELATIONS[relation](sizes.at(left - right, guards.batch), 0))
    if not isinstance(left - right, int):
        relation = relation if outcome else _OPPOSITES[relation]
        if relation == "==":
            fix_batch(f"the module needs {left} == {right}")
        guards.conditions.add((left, relation, right))
    return outcome


def pin(sources: frozenset[int]) -> None:
    """Accept only the example's values for these scalar arguments."""
    current_guards.get().pinned |= sources - {BATCH_SOURCE}
    if BATCH_SOURCE in sources:
        fix_batch("the module needs the batch size as a Python number")


def fix_batch(reason: str) -> NoReturn:
    # The note outlives the exception, which the module or torch's argument parser may swallow.
    current_guards.get().fixed_by = current_guards.get().fixed_by or reason
    raise RetraceError(reason)
