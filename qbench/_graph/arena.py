"""The memory plan: which intermediate values take turns in one buffer of the arena.

A buffer is as large as its largest value, so one plan serves every batch size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbench_kernels.codegen.vector import CACHE_LINE


@dataclass(eq=False, slots=True)
class Block:
    """A value that is in use from one phase to another, both included."""

    size: int  # its place in the list of sizes that a batch gives
    first: int = -1
    last: int = -1
    buffer: int = 0


class MemoryPlan:
    def __init__(self, blocks: Sequence[Block], nbytes: Sequence[int], *, share: bool) -> None:
        """Set each block's buffer. The largest with these sizes go first, so that like meets like."""
        busy: list[int] = []  # for each buffer, a bit for each phase
        for block in sorted(blocks, key=lambda block: -nbytes[block.size]):
            phases = (2 << block.last) - (1 << block.first)
            free = (number for number, taken in enumerate(busy) if not taken & phases) if share else iter(())
            if (buffer := next(free, len(busy))) == len(busy):
                busy.append(0)
            block.buffer = buffer
            busy[buffer] |= phases
        self._holds = np.zeros((len(busy), len(nbytes)), np.int64)
        self._holds[[block.buffer for block in blocks], [block.size for block in blocks]] = 1

    def offsets(self, nbytes: Sequence[int]) -> list[int]:
        """Where each buffer starts, and then where the last one ends."""
        lines = -(-(self._holds * nbytes).max(1, initial=0) // CACHE_LINE)
        return [0, *(lines.cumsum() * CACHE_LINE).tolist()]
