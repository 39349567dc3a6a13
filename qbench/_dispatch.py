"""From a weight and a batch to the plan that runs them on the CPU."""

from __future__ import annotations

import functools

from qbench.tune import _cache, _matmul, _tuner
from qbench_kernels.codegen import threads
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.cpu.plan import Config, Plan, Problem

_PLANS_PER_WEIGHT = 64

_shared_plan = functools.lru_cache(maxsize=1024)(Plan)


def plan_for(panels: Panels, tokens: int, precision: str) -> Plan:
    key = (tokens, precision, threads.get_num_threads(), _cache.generation)
    try:
        return panels.plans[key]
    except KeyError:
        pass  # outside the handler, an error in tuning is not chained to this one
    problem = Problem(panels.isa, panels.layout, precision, panels.rows, panels.cols, tokens, key[2])
    if len(panels.plans) >= _PLANS_PER_WEIGHT:
        panels.plans.clear()
    plan = panels.plans[key] = _shared_plan(problem, config_for(problem))
    return plan


def config_for(problem: Problem) -> Config:
    """The cached winner, else a new one if tuning is enabled, else the default."""
    return _chosen(problem, _cache.generation, _tuner.is_enabled())


@functools.lru_cache(maxsize=1024)
def _chosen(problem: Problem, generation: int, may_tune: bool) -> Config:
    if may_tune:
        return _matmul.config_of(problem, _matmul.tune(problem))
    return _matmul.config_of(problem, None if _cache.is_empty() else _matmul.lookup(problem))
