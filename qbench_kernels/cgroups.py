"""The limits that Linux's control groups, of version 1 or 2, put on this process.

A limit may be set on any group above the process's own, as systemd, Slurm and Kubernetes do. joblib and the
like read only the root.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_UNRECLAIMABLE = ("anon", "shmem"), ("total_rss", "total_shmem")  # in version 2, and in version 1


def cpu_quotas() -> Iterator[float]:
    """The time that each group with a quota may take, in CPUs."""
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        with contextlib.suppress(ValueError):  # no quota is "max" or -1
            quota, period = map(int, words)
            if quota > 0:
                yield quota / period


def free_memory() -> Iterator[int]:
    """The bytes left under each limit. Cached files count as free, since the kernel drops them at need."""
    for group in _groups("memory"):
        for limit in _words(group / "memory.max", group / "memory.high", group / "memory.limit_in_bytes"):
            if limit.isdecimal():
                words = _words(group / "memory.stat")
                usage = dict(zip(words[::2], words[1::2], strict=False))
                used = max(sum(int(usage.get(name, 0)) for name in names) for names in _UNRECLAIMABLE)
                yield int(limit) - used


def _groups(controller: str) -> Iterator[Path]:
    """The folders from the root down to this process's group."""
    paths: dict[str, str] = {}
    for line in _text(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)
    for name in (controller, ""):  # version 2 has one tree, with no name
        root, parts = _MOUNT / name, Path(paths.get(name, "/")).parts[1:]
        # A container may have its own group mounted as the root, while the path still starts at the host's.
        while parts and not (root / parts[0]).is_dir():
            parts = parts[1:]
        yield from itertools.accumulate(parts, Path.joinpath, initial=root)


def _words(*files: Path) -> list[str]:
    return [word for file in files for word in _text(file).split()]


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
