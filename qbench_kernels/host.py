"""What this machine's CPU reports."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import sys
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _ArmFeature(NamedTuple):
    arm_name: str
    entry: int  # of Linux's auxiliary vector
    bit: int


_ARM_FEATURES = {  # by LLVM's names
    "dotprod": _ArmFeature("FEAT_DotProd", _AT_HWCAP, 20),
    "i8mm": _ArmFeature("FEAT_I8MM", _AT_HWCAP2, 13),
    "bf16": _ArmFeature("FEAT_BF16", _AT_HWCAP2, 14),
}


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
    features: dict[str, bool] = {}
    with contextlib.suppress(RuntimeError):  # LLVM cannot probe every platform
        features |= binding.get_host_cpu_features()
    if architecture() == "aarch64":
        features |= _arm_features()
    return ",".join(f"{'+' if is_on else '-'}{name}" for name, is_on in sorted(features.items()))


def _arm_features() -> dict[str, bool]:
    """From the system. LLVM leaves these out, and then refuses them on a core that it cannot name."""
    if sys.platform == "linux":
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
        return {name: bool(getauxval(each.entry) >> each.bit & 1) for name, each in _ARM_FEATURES.items()}
    if sys.platform == "darwin":
        return {
            name: bool(sysctl(f"hw.optional.arm.{each.arm_name}")) for name, each in _ARM_FEATURES.items()
        }
    return {}


def sysctl(name: str) -> int:
    """One of macOS's numbers; zero for a name that the system does not know."""
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


@functools.cache
def cpu_features() -> frozenset[str]:
    return frozenset(flag[1:] for flag in feature_flags().split(",") if flag.startswith("+"))


@functools.cache
def architecture() -> str:
    """x86_64, aarch64, or another of LLVM's names."""
    name = str(binding.get_process_triple()).partition("-")[0]
    return "aarch64" if name == "arm64" else name
