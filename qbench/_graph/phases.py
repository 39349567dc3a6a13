"""From tasks in the graph's order to phases, so that threads meet as seldom as the data allows.

Each task goes in the first phase that its inputs allow, so products of one input run together. Tasks in which
each token needs only its own values form one chain, which takes a few tokens through all of them, in cache.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qbench._graph.arena import Block
from qbench._graph.lowering import Piece
from qbench_kernels.codegen.tables import Call
from qbench_kernels.graph.steps import WORK_PER_THREAD

_CHAIN_WORK = 1 << 19  # in an item: its values then fit in the second-level cache
_MERGED_WORK = 1 << 20


class Outline(NamedTuple):
    """A phase by the numbers of its pieces, which phases that differ only in their addresses share."""

    apart: tuple[int, ...]
    chains: tuple[tuple[int, ...], ...]

    def split(self, pieces: Sequence[Piece], threads: int) -> tuple[int, list[int]]:
        """Its work. Then its items, and for each task its items, units and share."""
        chain_work = [sum([pieces[number].work for number in chain]) for chain in self.chains]
        total = sum([pieces[number].work for number in self.apart], sum(chain_work))
        numbers, most = [0], min(_MERGED_WORK, total // threads)
        for number in self.apart:
            (_, units, share), work = pieces[number][:2]
            if len(self.apart) > 1:  # it was split for all threads, and can now have fewer and longer items
                share *= max(1, most * units // max(1, work * share))
            numbers += -(-units // share), units, share
        for chain, work in zip(self.chains, chain_work, strict=True):
            tokens = pieces[chain[0]].task.units
            share = -(-tokens // max(1, min(threads, work // WORK_PER_THREAD), work // _CHAIN_WORK))
            numbers += -(-tokens // share), tokens, share
        numbers[0] = sum(numbers[1::3])
        return total, numbers


@dataclass
class Phase:
    """Each entry is a piece's number, and its call on one operation's addresses."""

    apart: list[tuple[int, Call]] = field(default_factory=list)
    chains: dict[Hashable, list[tuple[int, Call]]] = field(default_factory=dict)

    @property
    def outline(self) -> Outline:
        chains = (tuple(number for number, _ in chain) for chain in self.chains.values())
        return Outline(tuple(number for number, _ in self.apart), tuple(chains))

    @property
    def tasks(self) -> list[list[Call]]:
        """The calls of each, in the outline's order."""
        chains = ([call for _, call in chain] for chain in self.chains.values())
        return [*([call] for _, call in self.apart), *chains]


class Scheduler:
    """It also notes in each Block the phases in which it is alive."""

    def __init__(self, *, fuse: bool) -> None:
        self.phases: list[Phase] = []
        self._fuse, self._floor = fuse, 0
        self._written: dict[Any, tuple[int, Hashable]] = {}  # the last phase that writes each, and its chain

    def add(self, entry: tuple[int, Call], reads: set[Any], writes: Any, chain: Hashable) -> None:
        """Values are slots or Blocks. `chain` names the tokens that it takes one by one, or is None."""
        values, number = reads | {writes}, self._floor if self._fuse else len(self.phases)
        for value in values & self._written.keys():
            phase, written_by = self._written[value]
            number = max(number, phase + (chain is None or written_by != chain))
        if number == len(self.phases):
            self.phases.append(Phase())
        target = self.phases[number]
        (target.apart if chain is None else target.chains.setdefault(chain, [])).append(entry)
        self._written[writes] = (number, chain)
        for value in values:
            if type(value) is Block:
                value.first = number if value.first < 0 else min(value.first, number)
                value.last = max(value.last, number)

    def barrier(self) -> int:
        """Let nothing that follows join an earlier phase, and give the number of those."""
        self._floor = len(self.phases)
        return self._floor
