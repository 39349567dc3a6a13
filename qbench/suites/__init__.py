"""The built-in benchmarks. A module here that has `SUITES`, a dict of benchmarks by suite name, is found."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence

from qbench.bench.definition import Benchmark


def built_in() -> dict[str, Sequence[Benchmark]]:
    found: dict[str, Sequence[Benchmark]] = {}
    for module in pkgutil.iter_modules(__path__):
        # Only the modules that register something are imported: the others may need torch or a GPU.
        name = f"{__name__}.{module.name}"
        loader = module.module_finder.find_spec(name, None).loader  # type: ignore[union-attr]
        if "\nSUITES" in (loader.get_source(name) or "\nSUITES"):  # type: ignore[union-attr]
            found |= getattr(importlib.import_module(name), "SUITES", {})
    return dict(sorted(found.items()))
