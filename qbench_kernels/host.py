"""What this machine's CPU reports."""

from __future__ import annotations

import functools

from llvmlite import binding


@functools.cache
def cpu_name() -> str:
    """LLVM's name for the microarchitecture, such as znver3."""
    return str(binding.get_host_cpu_name())


@functools.cache
def cpu_features() -> frozenset[str]:
    """The instruction set extensions that both the CPU and the operating system support."""
    try:
        return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot probe every platform
        return frozenset()
