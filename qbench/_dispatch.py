"""From a weight and a batch to the plan that runs them on the CPU."""

from __future__ import annotations

import functools

from qbench_kernels import threads
from qbench_kernels.cpu import configs
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.cpu.plan import Config, Plan, Problem

_PLANS_PER_WEIGHT = 64

_shared_plan = functools.lru_cache(maxsize=1024)(Plan)


def plan_for(panels: Panels, tokens: int, precision: str) -> Plan:
    key = (tokens, precision, threads.get_num_threads())
    plan = panels.plans.get(key)
    if plan is None:
        problem = Problem(panels.isa, panels.layout, precision, panels.rows, panels.cols, tokens, key[2])
        if len(panels.plans) >= _PLANS_PER_WEIGHT:
            panels.plans.clear()
        plan = panels.plans[key] = _shared_plan(problem, _config_for(problem))
    return plan


def _config_for(problem: Problem) -> Config:
    return configs.default(problem)
