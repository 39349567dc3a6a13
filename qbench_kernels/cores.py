"""How many cores are worth a thread each.

Many phases have one item for each thread, and so last as long as the slowest core takes. A second thread on a
core adds nothing, and a hybrid CPU's efficiency cores are left out unless they are most of what there is.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import struct
import sys
from collections.abc import Set
from pathlib import Path

from qbench_kernels import cgroups, host

_DEVICES = Path("/sys/devices")
_FAST_CAPACITY = 0.65  # of the best core's. Arm's middle cores are above it, and its little ones below
_MOST_SLOW_FOR_EACH_FAST = 3  # beyond this, all cores at the slow ones' pace beat the fast ones alone
_CPU_SET = struct.Struct(
    "<12xHxB2xB13x"
)  # Windows' SYSTEM_CPU_SET_INFORMATION: group, core and efficiency class


def worth_using(cpus: Set[int]) -> int:
    """Among these logical CPUs, and within a container's quota."""
    import psutil

    total = psutil.cpu_count(logical=False) or len(cpus)
    fast, slow = _fast_and_slow(cpus)
    if fast and slow:
        total = fast + slow if slow > _MOST_SLOW_FOR_EACH_FAST * fast else fast
    return min(total, len(cpus), *map(math.ceil, cgroups.cpu_quotas()))


def _fast_and_slow(cpus: Set[int]) -> tuple[int, int]:
    """Counts of physical cores, or zeros where the system does not say."""
    system: str = sys.platform
    if system == "darwin":
        return host.sysctl("hw.perflevel0.physicalcpu"), host.sysctl("hw.perflevel1.physicalcpu")
    if system == "win32":
        return _on_windows()
    with contextlib.suppress(OSError, ValueError):
        return _on_linux(cpus)
    return 0, 0


def _on_linux(cpus: Set[int]) -> tuple[int, int]:
    def read(cpu: int, name: str) -> str:
        return (_DEVICES / f"system/cpu/cpu{cpu}" / name).read_text()

    if (atoms := _DEVICES / "cpu_atom/cpus").exists():  # Intel's, whose capacities may all read the same
        spans = [span.split("-") for span in atoms.read_text().strip().split(",")]
        slow = {cpu for cpu in cpus if any(int(span[0]) <= cpu <= int(span[-1]) for span in spans)}
    else:
        capacities = {cpu: int(read(cpu, "cpu_capacity")) for cpu in cpus}
        least = _FAST_CAPACITY * max(capacities.values())
        slow = {cpu for cpu in cpus if capacities[cpu] < least}

    def count(among: Set[int]) -> int:
        return len({read(cpu, "topology/thread_siblings_list") for cpu in among})

    return count(cpus - slow), count(slow)


def _on_windows() -> tuple[int, int]:
    records, size = ctypes.create_string_buffer(_CPU_SET.size * (os.cpu_count() or 1)), ctypes.c_ulong()
    ctypes.CDLL("kernel32").GetSystemCpuSetInformation(records, len(records), ctypes.byref(size), None, 0)
    classes = [record[-1] for record in set(_CPU_SET.iter_unpack(records.raw[: size.value]))]
    fast = classes.count(max(classes, default=0))
    return fast, len(classes) - fast
