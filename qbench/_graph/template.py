"""A program's table with blanks for the numbers that depend on the batch.

Phases and the memory plan take tens of milliseconds for a whole model, and depend only on the form of its
tasks, of which a program has a few. Filling in the blanks is then one NumPy expression.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from qbench._graph.arena import Block, MemoryPlan
from qbench._graph.fusion import Operation
from qbench._graph.in_place import overwritten
from qbench._graph.lowering import RESULT, TEMPORARY, Extent, Kind, Piece, Temporary
from qbench._graph.nodes import Foreign, Node
from qbench._graph.phases import Outline, Scheduler
from qbench_kernels.codegen import tables
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call
from qbench_kernels.graph import sizes
from qbench_kernels.graph.sizes import Size


class Placed(NamedTuple):
    operation: Operation
    kind: int  # its number
    addresses: Sequence[Address | Node]  # a node for what lives in the arena


class Lowering:
    """One of each kind of operation, for one extent."""

    def __init__(
        self, kinds: Sequence[Kind], isa: Isa, threads: int, extent: Extent, last: Lowering | None
    ) -> None:
        """What runs for the kept tokens alone comes from the `last` one, if that had the same."""
        self.kinds, self.threads, self.extent = kinds, threads, extent
        self.pieces: list[Piece] = []
        self.temporaries = [Temporary(0)] * len(kinds)
        self.starts = [0]  # of each kind's pieces
        is_like = last and (last.threads, last.extent[1:]) == (threads, extent[1:])
        self._lowered: list[list[Piece | Temporary]] = [
            last._lowered[n]
            if last and is_like and kind.kept_tokens_only
            else [*kind.lowered(isa, threads, extent)]
            for n, kind in enumerate(kinds)
        ]
        for number, lowered in enumerate(self._lowered):
            for each in lowered:
                if isinstance(each, Piece):
                    self.pieces.append(each)
                else:
                    self.temporaries[number] = each
            self.starts.append(len(self.pieces))
        self.calls = [piece.task.calls[0] for piece in self.pieces]

    @property
    def form(self) -> Hashable:
        """Lowerings of one form fit one template."""
        firsts: dict[Hashable, int] = {}
        sharing = [firsts.setdefault(each.form, number) for number, each in enumerate(self.temporaries)]
        return tuple(self.starts), tuple([piece.per_token for piece in self.pieces]), tuple(sharing)


class Filled(NamedTuple):
    body: np.ndarray
    work: np.ndarray  # of each phase
    scratch_bytes: int  # for each thread, at the start of the arena
    offsets: list[int]  # of the buffers that follow, and of their end
    nbytes: list[int]  # by `Block.size`


class Template:
    """A word is a fixed number and two blanks, which index the list of numbers that a batch gives."""

    def __init__(self, placed: Sequence[Placed], lowering: Lowering, *, fuse: bool, share: bool) -> None:
        self.blocks: dict[Hashable, Block] = {}  # by node, or by what else they hold
        self.prepared_by: dict[Operation, Operation] = {}  # the products whose input another has quantized
        self.ends: list[tuple[int, Foreign | None]] = []  # phases before which the caller runs an operator
        self._fuse, self._scheduler = fuse, Scheduler(fuse=fuse)
        self._overwritten = overwritten([each.operation for each in placed]) if share and fuse else {}
        self._sizes: dict[tuple[Size, bool], int] = {}  # which follow the temporaries'
        self._first_users: dict[Block, Operation] = {}
        # The list starts with a zero, and has each call's function, scale and offsets.
        self._call_at = list(itertools.accumulate((2 + len(c.operands) for c in lowering.calls), initial=1))
        for each in placed:
            if isinstance(each.operation.node, Foreign):
                self.ends.append((self._scheduler.barrier(), each.operation.node))
            else:
                self._schedule(each, lowering)
        self.ends.append((len(phases := self._scheduler.phases), None))
        self.blocks = {key: block for key, block in self.blocks.items() if block.first >= 0}
        self._memory = MemoryPlan(
            list(dict.fromkeys(self.blocks.values())), self._nbytes(lowering), share=share
        )

        # Then come the numbers of each outline, and the buffers' places.
        outlines = [phase.outline for phase in phases]
        self._outlines: list[Outline] = list(dict.fromkeys(outlines))
        counts = (1 + 3 * (len(each.apart) + len(each.chains)) for each in self._outlines)
        *starts, buffers_at = itertools.accumulate(counts, initial=self._call_at[-1])
        numbered = {outline: number for number, outline in enumerate(self._outlines)}
        self._outline_of = np.array([numbered[outline] for outline in outlines], np.intp)

        def placed_call(call: Any) -> Call:
            operands = [
                (tables.ARENA, (0, blank, buffers_at + slot.buffer))
                if type(slot) is Block
                else (slot, (at, blank, 0))
                for slot, at, blank in call.operands
            ]
            return call._replace(operands=operands)

        blanks = []
        for phase, number in zip(phases, self._outline_of.tolist(), strict=True):
            numbers = ((0, blank, 0) for blank in itertools.count(starts[number]))
            items = next(numbers)
            tasks = [([*itertools.islice(numbers, 3)], [*map(placed_call, calls)]) for calls in phase.tasks]
            blanks.append((items, tasks))
        words = [word if type(word) is tuple else (word, 0, 0) for word in tables.lay_out(blanks)]
        flat = np.fromiter(itertools.chain.from_iterable(words), np.int64, 3 * len(words))
        self._fixed, self._first, self._second = flat.reshape(-1, 3).T.copy()
        del self._scheduler, self._first_users, self._overwritten

    def fill(self, lowering: Lowering) -> Filled:
        numbers, work = [0], []
        for call in lowering.calls:
            numbers += call.function, call.scale, *[offset for _, offset in call.operands]
        for outline in self._outlines:
            total, split = outline.split(lowering.pieces, lowering.threads)
            work.append(total)
            numbers += split
        scratch = tables.in_lines(max([call.scratch_bytes for call in lowering.calls], default=0))
        offsets = self._memory.offsets(nbytes := self._nbytes(lowering))
        known = np.array(numbers + [lowering.threads * scratch + at for at in offsets], np.int64)
        body = self._fixed + known.take(self._first) + known.take(self._second)
        return Filled(body, np.array(work, np.int64).take(self._outline_of), scratch, offsets, nbytes)

    def pieces_at(self, words: np.ndarray) -> np.ndarray:
        """The numbers of the pieces whose calls' records start at these words of a body."""
        return np.searchsorted(self._call_at, self._first[words])

    def _nbytes(self, lowering: Lowering) -> list[int]:
        tokens, kept = lowering.extent[:2]
        own = [4 * sizes.at(numel, kept if is_kept else tokens) for numel, is_kept in self._sizes]
        return [each.nbytes for each in lowering.temporaries] + own

    def _schedule(self, placed: Placed, lowering: Lowering) -> None:
        operation, kind = placed.operation, placed.kind
        if lowering.starts[kind] == lowering.starts[kind + 1]:
            return
        places: dict[int, tuple[Any, int]] = {
            RESULT - number: (self._block_of(each, lowering), 0) if isinstance(each, Node) else each
            for number, each in enumerate(placed.addresses)
        }
        temporary = lowering.temporaries[kind]
        is_shared = self._fuse and temporary.form is not None
        key = (temporary.form, *(places[slot] for slot in temporary.inputs)) if is_shared else operation
        places[TEMPORARY] = (block := self.blocks.setdefault(key, Block(kind))), 0
        if (first := self._first_users.setdefault(block, operation)) is not operation:
            self.prepared_by[operation] = first
        for number in range(lowering.starts[kind], lowering.starts[kind + 1]):
            piece, at = lowering.pieces[number], self._call_at[number]
            if first is not operation and piece.writes == TEMPORARY:
                continue
            operands: Any = [
                (*(places[slot] if slot < 0 else (slot, 0)), blank)
                for blank, (slot, _) in enumerate(lowering.calls[number].operands, at + 2)
            ]
            function, scale = (0, at, 0), (0, at + 1, 0)
            reads = {operand[0] for operand in operands} | {places[slot][0] for slot in piece.after}
            chain = operation.node.kept_tokens_only if piece.per_token else None
            call = Call(function, operands, scale)  # type: ignore[arg-type]
            self._scheduler.add((number, call), reads, places[piece.writes][0], chain)

    def _block_of(self, node: Node, lowering: Lowering) -> Block:
        if node not in self.blocks:
            size = self._sizes.setdefault((node.numel, node.kept_tokens_only), len(self._sizes))
            spent = (self.blocks[each] for each in self._overwritten.get(node, ()) if each in self.blocks)
            self.blocks[node] = next(spent, None) or Block(len(lowering.kinds) + size)
        return self.blocks[node]
