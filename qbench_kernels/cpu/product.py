"""A product on its own, outside any graph: a plan, and the table that runs it."""

from __future__ import annotations

import struct
from typing import Any

from qbench_kernels.codegen import memory, parallel, tables
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Phase, Table, Task
from qbench_kernels.cpu import row_major
from qbench_kernels.cpu.experts import Routing
from qbench_kernels.cpu.plan import Plan

# Below these sizes, waking other threads costs more than they save.
_PARALLEL_PRODUCTS = 1 << 19
_ACTIVATIONS_PER_ITEM = 1 << 14

_WEIGHTS, _X, _Y, _BIAS_OR_IDS, _X_STRIDE = ((tables.FIRST_FREE_SLOT + n, 0) for n in range(5))
_pack = struct.Struct("Q8x5Qq").pack


class _Runnable:
    table: Table
    arena_bytes = 0
    _run: Any

    def run(self, weights: int, x: int, x_stride: int, y: int, bias_or_ids: int) -> None:
        """Without the GIL. The addresses are of the weights and of float32; a bias may be zero."""
        arena = memory.arena(self.arena_bytes)
        self._run(_pack(self.table.address, arena[1], weights, x, y, bias_or_ids, x_stride))


class RowMajorProduct(_Runnable):
    def __init__(self, isa: Isa, dtype: str, rows: int, cols: int, tokens: int, threads: int) -> None:
        threads = threads if rows * cols * tokens >= _PARALLEL_PRODUCTS else 1
        task = row_major.task(isa, dtype, (rows, cols, tokens), threads, (_Y, _X, _WEIGHTS), None)
        self.table, self._run = Table([[task]], threads), parallel.driver(isa)


class Product(_Runnable):
    """By a matrix, or with `routing` by experts. The records follow the threads' scratch in the arena."""

    def __init__(self, plan: Plan, routing: Routing | None = None) -> None:
        problem = plan.problem
        tokens = routing.tokens * routing.k if routing else problem.tokens
        threads = problem.threads if tokens * problem.rows * problem.cols >= _PARALLEL_PRODUCTS else 1

        def phases(work: tables.Address) -> list[Phase]:
            if routing:
                return [
                    [routing.sort(_BIAS_OR_IDS, work)],
                    [routing.prepare(_X, work)],
                    [routing.multiply(_WEIGHTS, _Y, work)],
                ]
            share = -(-_ACTIVATIONS_PER_ITEM // problem.cols)
            return [
                [Task([plan.prepare(_X, _X_STRIDE, work)], tokens, share)],
                [plan.multiply(_WEIGHTS, work, _Y, _BIAS_OR_IDS)],
            ]

        work_at = threads * tables.scratch_bytes(phases((tables.ARENA, 0)))
        self.routing = routing
        self.plan = plan
        self.table = Table(phases((tables.ARENA, work_at)), threads)
        self._run = parallel.driver(plan.isa)
        self.arena_bytes = work_at + (routing.work_bytes if routing else plan.records_bytes)
