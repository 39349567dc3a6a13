"""How much memory this process can still take."""

from __future__ import annotations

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
