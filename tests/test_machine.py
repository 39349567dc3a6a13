"""Containers and hybrid CPUs, as folders of made-up system files."""

import types

import psutil
import pytest

from qbench._memory import available_memory
from qbench_kernels import cgroups

GB = 10**9


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def contain(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    return lambda memberships, files: write(tmp_path, files | {"memberships": memberships})


@pytest.mark.parametrize(
    ("memberships", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/", {"memory.max": 8 * GB, "memory.stat": f"anon {2 * GB}\nfile {5 * GB}\nshmem {GB}"}, 5),
        ("0::/job/step", {"job/memory.max": 4 * GB, "job/step/memory.max": "max", "other/memory.max": 1}, 4),
        ("0::/job", {"job/memory.max": 4 * GB, "job/memory.high": 3 * GB}, 3),
        ("0::/", {"memory.high": GB, "memory.stat": f"anon {2 * GB}"}, 0),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
        (
            "4:memory:/a/b\n0::/",
            {"memory/a/memory.limit_in_bytes": 6 * GB, "memory/a/memory.stat": f"rss 0\ntotal_rss {4 * GB}"},
            2,
        ),
    ],
)
def test_available_memory_is_the_least_that_any_group_has_left(
    contain, monkeypatch, memberships, files, free
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=64 * GB))
    contain(memberships, files)
    assert available_memory() == free * GB
