"""From a matrix and a batch to the plan that multiplies them: the one cache of plans."""

from __future__ import annotations

import functools

from qbench._backends.cpu.tuning import client
from qbench.tune import _cache
from qbench_kernels.codegen.threads import get_num_threads
from qbench_kernels.cpu.panels import Geometry
from qbench_kernels.cpu.plan import Plan, Problem


def plan_for(geometry: Geometry, tokens: int, precision: str, prepared: bool = False) -> Plan:
    return _plan(geometry, tokens, precision, prepared, get_num_threads(), _cache.generation)


@functools.lru_cache(maxsize=4096)
def _plan(
    geometry: Geometry, tokens: int, precision: str, prepared: bool, threads: int, generation: int
) -> Plan:
    problem = Problem(geometry.isa, geometry.layout, precision, geometry.rows, geometry.cols, tokens, threads)
    return Plan(problem, client.config_for(problem), prepared=prepared)
