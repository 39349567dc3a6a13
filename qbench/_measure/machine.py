"""A description of this machine and its software, for people and for records."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import threadpoolctl

from qbench._memory import available_memory
from qbench_kernels import host
from qbench_kernels.codegen.threads import get_num_threads, set_num_threads, usable_cpus
from qbench_kernels.cpu.trust import trusted_isa

_PACKAGES = (
    "qbench",
    "numpy",
    "numba",
    "llvmlite",
    "scipy",
    "torch",
    "triton",
    "llama-cpp-python",
    "onnxruntime",
    "openvino",
    "openvino-genai",
    "nncf",
    "mistralrs",
)
_CPUS = Path("/sys/devices/system/cpu")
_ASSUMED_CACHE_BYTES = 64 << 20


class Cache(NamedTuple):
    type: str
    level: int
    size: int
    cpus: frozenset[int]  # that share it


@functools.cache
def caches() -> tuple[Cache, ...]:
    """Every distinct cache of the CPUs that this process may use; none where the system does not say."""
    found = set()
    for cpu in usable_cpus():
        for folder in (_CPUS / f"cpu{cpu}" / "cache").glob("index*"):
            with contextlib.suppress(OSError, ValueError):
                kind, level, size, mask = (
                    (folder / name).read_text().strip()
                    for name in ("type", "level", "size", "shared_cpu_map")
                )
                bits = int(mask.replace(",", ""), 16)
                cpus = frozenset(bit for bit in range(bits.bit_length()) if bits >> bit & 1)
                found.add(Cache(kind, int(level), int(size.removesuffix("K")) << 10, cpus))
    return tuple(sorted(found, key=lambda cache: (cache.level, cache.type)))


def last_level_cache_bytes() -> int:
    top = max((cache.level for cache in caches()), default=0)
    return sum(cache.size for cache in caches() if cache.level == top) or _ASSUMED_CACHE_BYTES


def cold_bytes() -> int:
    """How much data a loop must walk through for hardly any of it to stay in cache."""
    cache = last_level_cache_bytes()
    return max(128 << 20, 2 * cache, min(8 * cache, 1 << 30))


def check_memory(needed: int) -> None:
    if needed > (free := available_memory()):
        raise ValueError(
            f"this won't fit in memory: it needs about {needed / 1e9:,.1f} GB of {free / 1e9:,.1f} GB free"
        )


def has_bfloat16() -> bool:
    return bool(host.cpu_features() & {"avx512bf16", "amx-bf16", "bf16"})


def gpus() -> list[str]:
    """The names of the NVIDIA GPUs, from the driver: a CPU build of torch would see none."""
    if not (tool := shutil.which("nvidia-smi")):
        return []
    try:
        command = [tool, "--query-gpu=name", "--format=csv,noheader"]
        listed = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in listed.splitlines() if line.strip()]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def blas() -> list[str]:
    """The loaded BLAS libraries, with the kernels that they chose: a wrong choice flatters us."""
    libraries = (found for found in threadpoolctl.threadpool_info() if found["user_api"] == "blas")
    fields = ("internal_api", "version", "architecture")
    return [" ".join(filter(None, map(library.get, fields))) for library in libraries]


@contextlib.contextmanager
def thread_counts(threads: int, *, with_torch: bool, with_numba: bool = False) -> Iterator[None]:
    """The same number of threads for qbench, the loaded BLAS libraries and torch."""
    with contextlib.ExitStack() as restore:
        if with_torch:
            import torch

            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if with_numba:
            import numba

            restore.callback(numba.set_num_threads, numba.get_num_threads())
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        restore.enter_context(threadpoolctl.threadpool_limits(threads, user_api="blas"))
        restore.callback(set_num_threads, get_num_threads())
        set_num_threads(threads)
        if get_num_threads() < threads:
            raise ValueError(f"cannot measure on {threads} threads: OMP_THREAD_LIMIT is {get_num_threads()}")
        yield


def git_state(folder: Path) -> dict[str, Any]:
    """The commit that `folder` is at, and whether tracked files differ from it; empty outside git."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, timeout=10, check=True).stdout.decode("latin-1")

    try:
        commit, changes = git("rev-parse", "HEAD"), git("status", "--porcelain", "--untracked-files=no")
    except (OSError, subprocess.SubprocessError):
        return {}
    return {"git_commit": commit.strip(), "git_dirty": bool(changes)}


def describe() -> dict[str, Any]:
    return {
        "cpu": host.cpu_model(),
        "microarchitecture": host.cpu_name(),
        "instruction_set": trusted_isa().name,
        "physical_cores": psutil.cpu_count(logical=False),
        "usable_cpus": len(usable_cpus()),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "gpus": gpus(),
        "blas": blas(),
        "versions": versions(),
    }
