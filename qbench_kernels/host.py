"""What this machine's CPU reports."""

from __future__ import annotations

import contextlib
import functools
import platform
from pathlib import Path

from llvmlite import binding


@functools.cache
def cpu_model() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def cpu_name() -> str:
    """LLVM's name for the microarchitecture, such as znver3."""
    return str(binding.get_host_cpu_name())


@functools.cache
def feature_flags() -> str:
    """Every instruction set extension, as "+avx2,-avx512f": on if the CPU and the system support it."""
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot probe every platform
        return ""


@functools.cache
def cpu_features() -> frozenset[str]:
    return frozenset(flag[1:] for flag in feature_flags().split(",") if flag.startswith("+"))


@functools.cache
def architecture() -> str:
    """x86_64, aarch64, or another of LLVM's names."""
    name = str(binding.get_process_triple()).partition("-")[0]
    return "aarch64" if name == "arm64" else name
