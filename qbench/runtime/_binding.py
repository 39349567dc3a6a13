"""A program for one batch size: its tasks, their phases, their places in the arena, and the tables."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qbench._backends.cpu.plans import product_for
from qbench.runtime import _memory
from qbench.runtime._fusion import Step
from qbench.runtime._graph import Constant, InTorch, Node, Operator, PackedProduct, Scalar
from qbench.runtime._memory import Block
from qbench.runtime._phases import Piece, Scheduler
from qbench.runtime._throttle import Throttle
from qbench_kernels.codegen import tables
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Table, Task
from qbench_kernels.graph import sizes
from qbench_kernels.graph.fused import Loop
from qbench_kernels.graph.sizes import Size
from qbench_kernels.graph.steps import WORK_PER_THREAD

_PARALLEL_WORK = 1 << 19  # in a table; less would not pay for waking the threads
_TABLE_WORK = 1 << 34  # for each thread: some tenths of a second, after which Python can see Ctrl-C
_NOTHING = (tables.ABSOLUTE, 0)


class Batch(NamedTuple):
    """A decoder's tokens come as sequences of `length`, and only the last `kept` of each reach the output."""

    tokens: int
    length: int = 1
    kept: int = 1

    def rows(self, node: Node) -> int:
        return self.tokens // self.length * self.kept if node.is_late else self.tokens


class Binding:
    def __init__(
        self,
        steps: Sequence[Step],
        slots: Mapping[Node, int],
        isa: Isa,
        batch: Batch,
        threads: int,
        *,
        fuse: bool,
        share: bool,
    ) -> None:
        self.isa, self.batch, self.threads, self._slots, self._fuse = isa, batch, threads, slots, fuse
        self.throttle = Throttle(threads)
        self.blocks: dict[Hashable, Block] = {}  # by node, or by what else they hold
        self.quantized_by: dict[Step, Step] = {}  # the products whose input another has quantized
        self._first_user: dict[Block, Step] = {}
        scheduler, ends = Scheduler(fuse=fuse), list[tuple[int, InTorch | None]]()
        for step in steps:
            if isinstance(step.node, InTorch):
                ends.append((scheduler.barrier(), step.node))
            elif sizes.at(step.node.numel, batch.rows(step.node)):
                for piece in self._pieces(step, [self.address(*operand) for operand in step.operands]):
                    scheduler.add(piece)
        phases = scheduler.phases
        self.blocks_at = threads * max((phase.scratch_bytes for phase in phases), default=0)
        self.blocks = {key: block for key, block in self.blocks.items() if block.first >= 0}
        self.arena_bytes = self.blocks_at + _memory.plan(list(self.blocks.values()), share=share)
        # Native code runs each table, and then torch the operator beside it, if there is one.
        self.segments: list[tuple[Table, InTorch | None]] = []
        first = 0
        for end, operator in [*ends, (len(phases), None)]:
            work = 0
            for number in range(first, end):
                if work > _TABLE_WORK * threads:
                    self.segments.append((self._table(phases[first:number]), None))
                    first, work = number, 0
                work += phases[number].work
            self.segments.append((self._table(phases[first:end]), operator))
            first = end

    def address(self, node: Node, offset: Size = 0) -> Any:
        rows = self.batch.rows(node)
        start = 4 * sizes.at(offset, rows)
        if isinstance(node, Constant):
            return tables.ABSOLUTE, node.floats.data_ptr() + start
        if isinstance(node, Scalar):
            return tables.IN_SLOTS, 8 * self._slots[node]
        return self._slots.get(node) or self.block(node, 4 * sizes.at(node.numel, rows)), start

    def block(self, key: Hashable, nbytes: int) -> Block:
        return self.blocks.get(key) or self.blocks.setdefault(key, Block(nbytes))

    def _table(self, phases: Sequence[Any]) -> Table:
        threads = self.threads if sum(phase.work for phase in phases) >= _PARALLEL_WORK else 1
        return Table([phase.resolved(threads, self.blocks_at) for phase in phases], threads)

    def _pieces(self, step: Step, operands: list[Any]) -> Iterator[Piece]:
        node, kernel, written = step.node, step.kernel, operands[0][0]
        rows = self.batch.rows(node)
        if isinstance(node, Operator):
            yield from node.pieces(self, rows, *operands)
        elif isinstance(node, PackedProduct):
            yield from self._product(step, node, rows, *operands)
        elif kernel:
            work = kernel.work(rows)
            # A chain is split by tokens alone, which would leave a large step of few tokens to few threads.
            if step.units_per_token and (rows >= 4 * self.threads or work <= 2 * WORK_PER_THREAD * rows):
                assert isinstance(kernel, Loop)
                yield Piece(
                    Task([kernel.call(self.isa, operands, rows, step.units_per_token)], rows),
                    written,
                    work,
                    True,
                )
            else:
                yield Piece(kernel.task(self.isa, operands, rows, self.threads), written, work)

    def _product(
        self, step: Step, node: PackedProduct, rows: int, y: Any, x: Any, third: Any = _NOTHING
    ) -> Iterator[Piece]:
        """Products that quantize one input in the same way share its records."""
        panels, source = node.panels, node.operands[0]
        tokens = sizes.at(source.numel, rows) // panels.cols
        k = sizes.at(node.shape[1], rows) if node.by_experts else 0
        product = product_for(
            panels.geometry, tokens, node.precision, sizes.at(node.shape[-1], 0) * bool(k), k
        )
        plan, routing, weights = product.plan, product.routing, (tables.ABSOLUTE, panels.address)
        key = (
            (x, tokens, (third, k, routing.activations) if routing else plan.activations)
            if self._fuse
            else step
        )
        records: Any = (self.block(key, routing.work_bytes if routing else plan.records_bytes), 0)
        if (first := self._first_user.setdefault(records[0], step)) is not step:
            self.quantized_by[step] = first
        elif routing:
            yield Piece(routing.sort(third, records), records[0], tokens * k)
            yield Piece(routing.prepare(x, records), records[0], 4 * tokens * k * panels.cols)
        else:
            call = plan.prepare(x, (tables.ABSOLUTE, 4 * panels.cols), records)
            work = 4 * tokens * panels.cols
            if scale := source.units_per_token(panels.cols):
                yield Piece(Task([call._replace(scale=scale)], rows), records[0], work, True)
            else:
                yield Piece(Task([call], tokens, max(1, WORK_PER_THREAD * tokens // work)), records[0], work)
        task = (
            routing.multiply(weights, y, records, panels)
            if routing
            else plan.multiply(weights, records, y, third, panels)
        )
        yield Piece(task, y[0], sizes.at(node.numel, rows) * panels.cols)
