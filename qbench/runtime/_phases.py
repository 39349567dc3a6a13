"""From tasks in the graph's order to phases, so that threads meet as seldom as the data allows.

Each task goes in the first phase that its inputs allow, so products of one input run together. Tasks in which
each token needs only its own values form one chain, which takes a few tokens through all of them, in cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qbench.runtime._memory import Block
from qbench_kernels.codegen import tables
from qbench_kernels.codegen.tables import Call, Task
from qbench_kernels.graph.steps import WORK_PER_THREAD

_CHAIN_WORK = 1 << 19  # in an item: its values then fit in the second-level cache
_MERGED_WORK = 1 << 20


class Piece(NamedTuple):
    """Until memory is planned, the slot of an operand may be a Block."""

    task: Task
    writes: Any  # a slot or a Block. The task waits for the earlier writers of this and of its operands
    work: int
    per_token: bool = False  # whether its units are tokens that do not depend on each other
    after: Sequence[Any] = ()  # further slots or Blocks whose writers it waits for


@dataclass
class Phase:
    apart: list[Piece] = field(default_factory=list)
    chains: dict[int, list[Piece]] = field(default_factory=dict)  # by their number of tokens
    work: int = 0

    def resolved(self, threads: int, blocks_at: int) -> list[Task]:
        def call(given: Call) -> Call:
            operands: Any = given.operands
            placed = [
                (tables.ARENA, blocks_at + slot.offset + at) if type(slot) is Block else (slot, at)
                for slot, at in operands
            ]
            return Call(given.function, placed, *given[2:])

        found, most = [], min(_MERGED_WORK, self.work // threads)
        for task, _, work, *_ in self.apart:
            # Each task was split for all threads. Beside others it can have fewer and longer items.
            merged = max(1, most * task.units // max(1, work * task.share)) if len(self.apart) > 1 else 1
            found.append(Task(list(map(call, task.calls)), task.units, task.share * merged))
        for tokens, chain in self.chains.items():
            work = sum(piece.work for piece in chain)
            items = max(1, min(threads, work // WORK_PER_THREAD), work // _CHAIN_WORK)
            share = -(-tokens // items)
            found.append(Task([call(each) for piece in chain for each in piece.task.calls], tokens, share))
        return found

    @property
    def scratch_bytes(self) -> int:
        tasks = [piece.task for pieces in (self.apart, *self.chains.values()) for piece in pieces]
        return tables.scratch_bytes([tasks])


class Scheduler:
    """It also notes in each Block the phases in which it is alive."""

    def __init__(self, *, fuse: bool) -> None:
        self.phases: list[Phase] = []
        self._fuse, self._floor = fuse, 0
        # The last phase that writes each value, and the tokens of the chain that does so, or else zero.
        self._written: dict[Any, tuple[int, int]] = {}

    def add(self, piece: Piece) -> int:
        """Give the number of its phase."""
        chain = piece.task.units if piece.per_token else 0
        slots = {slot for call in piece.task.calls for slot, _ in call.operands} | {
            piece.writes,
            *piece.after,
        }
        number = self._floor if self._fuse else len(self.phases)
        for slot in slots & self._written.keys():
            phase, written_by = self._written[slot]
            number = max(number, phase + (not chain or written_by != chain))
        if number == len(self.phases):
            self.phases.append(Phase())
        target = self.phases[number]
        (target.chains.setdefault(chain, []) if chain else target.apart).append(piece)
        target.work += piece.work
        self._written[piece.writes] = (number, chain)
        for slot in slots:
            if type(slot) is Block:
                slot.first, slot.last = number if slot.first < 0 else slot.first, max(slot.last, number)
        return number

    def barrier(self) -> int:
        """Let nothing that follows join an earlier phase, and give the number of those."""
        self._floor = len(self.phases)
        return self._floor
