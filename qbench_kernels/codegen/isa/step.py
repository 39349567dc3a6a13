"""The innermost step of an int8 microkernel: its shape, how its operands are packed, and its instructions.

An instruction set with another kind of multiply subclasses `Step`. The loop nest and the scaling stay.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from qbench_kernels.codegen.vector import I32, Value

Cell = tuple[int, int]  # token, panel
# A step's number within its strip, and for each panel what `pack_weights` gave.
StepWeights = tuple[int, Sequence[Sequence[Value]]]


@dataclass(frozen=True)
class Step:
    """The four-byte dot product. A step takes a panel's rows (mr), `tokens` (nr) and `columns` (kr)."""

    tokens: ClassVar[int] = 1
    columns: ClassVar[int] = 4

    def pack_weights(self, quads: list[Value]) -> list[Value]:
        """From the quads of a step's columns, as many vectors."""
        return quads

    def pack_activations(self, codes: Value, at: Value, token: Value, tokens: Value, stride: int) -> None:
        """Store a strip's codes, for which a token has room `at`, and the next one `stride` further on."""
        at.store(codes)

    def accumulate(
        self,
        isa: Any,
        sums: Mapping[Cell, Value | None],
        steps: Iterable[StepWeights],
        room_of: Callable[[int], Value],
    ) -> Mapping[Cell, Any]:
        """Each cell's sum, where None is zero, plus its products. `room_of` a token is its `at`."""
        for step, weights in steps:
            x = functools.cache(lambda token, step=step: isa.broadcast(room_of(token), step, I32))
            terms = ((total, weights[panel][0], x(token)) for (token, panel), total in sums.items())
            sums = dict(zip(sums, isa.dots(terms), strict=True))
        return sums
