"""The memory plan: where in one arena each intermediate value lives."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from qbench_kernels.codegen.vector import CACHE_LINE


@dataclass(eq=False, slots=True)
class Block:
    """Bytes that are in use from one phase to another, both included."""

    nbytes: int
    first: int = -1
    last: int = -1
    offset: int = 0


def plan(blocks: Sequence[Block], *, share: bool) -> int:
    """Set each block's offset, and return the arena's size. The largest go first, each in the lowest gap."""
    alive: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)  # by phase, what is taken
    size = 0
    for block in sorted(blocks, key=lambda block: -block.nbytes):
        phases = [alive[phase] for phase in range(block.first, block.last + 1)]
        offset = 0 if share else size
        for start, end in sorted({span for taken in phases for span in taken}):
            if start < offset + block.nbytes and offset < end:
                offset = end
        block.offset, end = offset, offset + block.nbytes + -block.nbytes % CACHE_LINE
        for taken in phases:
            taken.append((offset, end))
        size = max(size, end)
    return size
