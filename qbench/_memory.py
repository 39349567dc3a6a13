"""How much memory this process can still take."""

from __future__ import annotations

import gc

import psutil

from qbench_kernels import cgroups


def available_memory() -> int:
    """In bytes: what the machine has free, or less in a container or under `ulimit -v`."""
    limits = [psutil.virtual_memory().available, *cgroups.free_memory()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(address_space - process.memory_info().vms)
    return max(0, min(limits))


def collect_if_short_of(nbytes: int) -> None:
    """Before weights of this size load. A deleted model has cycles, and so stays until a collection."""
    if 2 * nbytes > available_memory():  # repacked weights can take nearly twice their file's size
        gc.collect()
