"""The instruction sets. Each module here that defines `ISA` is found; nothing is registered."""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil

from qbench_kernels.codegen.isa.base import Isa


@functools.cache
def known() -> dict[str, Isa]:
    """Every instruction set by name, the fastest first."""
    modules = (importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    found = [module.ISA for module in modules if hasattr(module, "ISA")]
    return {isa.name: isa for isa in sorted(found, key=lambda isa: -isa.rank)}


def available() -> list[Isa]:
    return [isa for isa in known().values() if isa.runs_here()]


def spelt(name: str) -> str:
    """As the names here are, from one such as AVX-512_VNNI."""
    return name.strip().lower().replace("-", "").replace("_", "")


def current() -> Isa:
    """The one that QBENCH_ISA names, or else the fastest that this CPU runs."""
    name = spelt(os.environ.get("QBENCH_ISA", ""))
    usable = available()
    for isa in usable:
        if name in ("", isa.name):
            return isa
    problem = "this CPU cannot run" if name in known() else "is not an instruction set"
    raise ValueError(f"QBENCH_ISA is {name!r}, which {problem}; use {', '.join(i.name for i in usable)}")
