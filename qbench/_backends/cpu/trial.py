"""A made-up matmul to try configs on: as cold as a model's, and bounded in time and in memory."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from qbench._measure import machine
from qbench._memory import available_memory
from qbench_kernels.codegen import memory
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.cpu.plan import Config, Plan, Problem
from qbench_kernels.cpu.product import Product
from qbench_kernels.formats.sample import random_planes

_MOST_BYTES = 512 << 20  # of weights, all copies together
_MOST_COLUMNS = 1 << 15
_MOST_OUTPUTS = 1 << 23
# Beyond these, for each thread, more rows only repeat the same pieces of work.
_ENOUGH_PRODUCTS = 1 << 31
_ENOUGH_ROWS = 256
_SMALLEST_COLD_MATRIX = 1 << 18  # weights; a model of smaller ones stays in cache
_POOL_ROWS = 64
_WIDEST_BLOCK = 256
_ROUNDING = 1e-5  # float32's, as a share of the sum of the products' magnitudes


class Trial:
    """Each panel of the weights is drawn from a small pool, whose float64 product then checks every row."""

    def __init__(self, problem: Problem, default: Config) -> None:
        self._default = default
        self._plans: dict[Config | None, Product] = {}
        budget = min(machine.cold_bytes(), _MOST_BYTES, available_memory() // 4)
        self.problem = problem = _bounded(problem, budget)
        random, scheme, lanes = np.random.default_rng(0), problem.layout.scheme, problem.isa.lanes

        self._pool = random_planes(scheme, _POOL_ROWS, problem.cols, random)
        pool = Panels.build(problem.isa, scheme, _POOL_ROWS, problem.cols, self._pool.select).data
        picks = random.integers(len(pool), size=-(-problem.rows // lanes))
        self._sources = (picks[:, None] * lanes + np.arange(lanes)).reshape(-1)[: problem.rows]

        # Calls take turns on copies. On one hot copy, the prefetch distance would seem not to matter.
        nbytes = len(picks) * pool[0].nbytes
        copies = max(1, budget // nbytes) if problem.rows * problem.cols >= _SMALLEST_COLD_MATRIX else 1
        self._weights = memory.zeros(copies * nbytes).reshape(copies, len(picks), *pool.shape[1:])
        pool.take(picks, axis=0, out=self._weights[0], mode="clip")
        self._weights[1:] = self._weights[0]
        self._turns = itertools.cycle([memory.address(copy) for copy in self._weights])

        # Within a block there is one magnitude, so rounding to int8 loses nothing.
        sizes = random.uniform(0.5, 2, (problem.tokens, -(-problem.cols // _WIDEST_BLOCK))).astype(np.float32)
        signs = random.integers(-1, 2, (problem.tokens, problem.cols), np.int8)
        self._x = signs * sizes.repeat(_WIDEST_BLOCK, axis=1)[:, : problem.cols]

    def __deepcopy__(self, memo: dict[int, object]) -> Trial:
        return self  # no run writes to it

    def new_output(self) -> np.ndarray:
        return np.full((self.problem.tokens, self.problem.rows), np.nan, np.float32)

    def run(self, config: Config | None, out: np.ndarray) -> np.ndarray:
        """Multiply with a config, or with the default."""
        plan = self._plans.get(config)
        if plan is None:
            plan = self._plans[config] = Product(Plan(self.problem, config or self._default))
        plan.run(next(self._turns), memory.address(self._x), self._x.strides[0], memory.address(out), 0)
        return out

    def reference(self, out: np.ndarray) -> np.ndarray:
        """The default's result, once plain NumPy has confirmed it."""
        x, (scaled, mins) = self._x.astype(np.float64), self._pool.terms()
        exact = x @ (scaled + mins).T
        allowed = _ROUNDING * np.abs(x) @ (np.abs(scaled) + np.abs(mins)).T
        for found, expected, bound in zip(self.run(None, out), exact, allowed, strict=True):
            if not (np.abs(found - expected[self._sources]) <= bound[self._sources]).all():
                raise ArithmeticError(f"the default kernel gives a wrong result for {self.problem}")
        return out


def _bounded(problem: Problem, budget: int) -> Problem:
    cols, layout = min(problem.cols, _MOST_COLUMNS), problem.layout
    row_bytes = cols // layout.scheme.block_size * layout.record_bytes / layout.lanes
    shares = max(1, _ENOUGH_PRODUCTS // (cols * problem.tokens * _ENOUGH_ROWS))
    limits = (
        shares * _ENOUGH_ROWS * problem.threads,
        int(budget / row_bytes),
        _MOST_OUTPUTS // problem.tokens,
    )
    return dataclasses.replace(problem, rows=max(1, min(problem.rows, *limits)), cols=cols)
