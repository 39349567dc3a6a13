"""The memory plan: where in one arena each intermediate value lives."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbench_kernels.codegen import memory
from qbench_kernels.codegen.vector import CACHE_LINE

Arena = tuple[int, int, np.ndarray | None]  # size, address, and the array that owns the memory


@dataclass
class Block:
    """Bytes that are in use from one step to another, both included."""

    nbytes: int
    first: int
    last: int
    offset: int = 0


def plan(blocks: Sequence[Block], *, share: bool) -> int:
    """Set each block's offset, and return the arena's size. The largest go first, each in the lowest gap."""
    placed: list[Block] = []
    size = 0
    for block in sorted(blocks, key=lambda block: -block.nbytes):
        block.offset = 0 if share else size
        rivals = [other for other in placed if other.first <= block.last and block.first <= other.last]
        for rival in sorted(rivals, key=lambda other: other.offset):
            if rival.offset < block.offset + block.nbytes:
                block.offset = max(block.offset, _end(rival))
        placed.append(block)
        size = max(size, _end(block))
    return size


def _end(block: Block) -> int:
    return -(-(block.offset + block.nbytes) // CACHE_LINE) * CACHE_LINE


class _Arenas(threading.local):
    """Each thread has one arena, for all graphs: it is then in cache, however many layers take turns."""

    arena: Arena = (0, 0, None)


arenas = _Arenas()


def take_arena(nbytes: int) -> Arena:
    """This thread's arena, which no graph that runs in the meantime gets. Assign it back afterwards."""
    arena, arenas.arena = arenas.arena, _Arenas.arena
    if arena[0] >= nbytes:
        return arena
    block = memory.zeros(nbytes)
    return nbytes, memory.address(block), block
