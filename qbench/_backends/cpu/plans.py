"""From a matrix and a batch to the plan that multiplies them: the one cache of plans."""

from __future__ import annotations

import functools
from typing import Any

from qbench._backends.cpu.tuning import client
from qbench.tune import _cache
from qbench_kernels.codegen.threads import get_num_threads
from qbench_kernels.cpu import experts
from qbench_kernels.cpu.panels import Geometry
from qbench_kernels.cpu.plan import Plan, Problem
from qbench_kernels.cpu.product import Product, RowMajorProduct
from qbench_kernels.cpu.trust import trusted_isa

_Planned = tuple[Plan, experts.Routing | None]


@functools.lru_cache(maxsize=1024)
def row_major_product(dtype: str, rows: int, cols: int, tokens: int, threads: int) -> RowMajorProduct:
    return RowMajorProduct(trusted_isa(), dtype, rows, cols, tokens, threads)


def product_for(geometry: Geometry, tokens: int, precision: str, rows: int = 0, k: int = 0) -> Product:
    """The cached product for this shape. With `k`, each token meets `k` experts of `rows` rows."""
    return _product(geometry, tokens, precision, rows, k, get_num_threads(), _cache.generation)


def plan_for(geometry: Geometry, tokens: int, precision: str, rows: int = 0, k: int = 0) -> _Planned:
    """As `product_for`, for a graph, which has a table of its own."""
    return _plan(geometry, tokens, precision, rows, k, get_num_threads(), _cache.generation)


@functools.lru_cache(maxsize=4096)
def _product(*key: Any) -> Product:
    return Product(*_plan(*key))


@functools.lru_cache(maxsize=4096)
def _plan(
    geometry: Geometry, tokens: int, precision: str, rows: int, k: int, threads: int, generation: int
) -> _Planned:
    count = geometry.rows // rows if k else 1
    batch = experts.tokens_per_expert(tokens * k, count) if k else tokens
    problem = Problem(
        geometry.isa, geometry.layout, precision, geometry.rows // count, geometry.cols, batch, threads
    )
    plan = Plan(problem, client.config_for(problem), experts=min(tokens * k, count))
    return plan, experts.Routing(plan, count, tokens, k) if k else None
