"""The built-in benchmarks. Each of `_MODULES` has `SUITES`, and imports torch only as a case is made."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

from qbench.bench.definition import Benchmark

_MODULES = ("coding", "load", "operators", "qmatmul", "runtime")


def built_in() -> dict[str, Sequence[Benchmark]]:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in _MODULES)
    return dict(sorted(suite for module in modules for suite in module.SUITES.items()))
