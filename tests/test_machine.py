"""Containers and hybrid CPUs, as folders of made-up system files."""

import ctypes
import os
import struct
import subprocess
import sys
import types

import psutil
import pytest

import qbench
from qbench._memory import available_memory
from qbench_kernels import cgroups, cores, host
from qbench_kernels.codegen import threads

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


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50_000}


@pytest.fixture
def count_on(tmp_path, monkeypatch, contain):
    def count(physical, cpus):
        monkeypatch.setattr(psutil, "cpu_count", lambda logical: physical)
        monkeypatch.setattr(threads, "usable_cpus", lambda: set(cpus))
        return qbench.get_num_threads()

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_count", 0)
    monkeypatch.setattr(cores, "_DEVICES", tmp_path)
    monkeypatch.setattr(cores, "sys", types.SimpleNamespace(platform="linux"))
    return count


@pytest.mark.parametrize(
    ("memberships", "files", "wanted"),
    [
        ("0::/", {}, 32),
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/a.slice/b:c", {"a.slice/cpu.max": "600000 100000", "a.slice/b:c/cpu.max": "max 100000"}, 6),
        ("0::/a/b", {"a/cpu.max": "600000 100000", "a/b/cpu.max": "40000 10000", "c/cpu.max": "1 1"}, 4),
        ("3:cpu,cpuacct:/", version_1("cpu", -1), 32),
        ("3:cpu,cpuacct:/docker/f00\n0::/", version_1("cpu", 250_000), 5),
        ("3:cpu:/docker/f00/inner", version_1("cpu", 400_000) | version_1("cpu/inner", 350_000), 7),
        ("4:cpuset:/x\n3:cpu:/job/1", version_1("cpu/job", 100_000) | version_1("cpu/x", 1), 2),
    ],
)
def test_the_thread_count_keeps_to_the_least_quota(contain, count_on, memberships, files, wanted):
    contain(memberships, files)
    assert count_on(32, range(64)) == wanted


@pytest.mark.parametrize(
    ("fast", "slow", "cpus", "wanted"),
    [(8, 16, range(32), 8), (6, 10, range(8, 16), 2), (2, 8, range(12), 10), (8, 8, range(16, 20), 4)],
)
def test_intels_efficiency_cores_are_left_out_unless_they_are_most(
    tmp_path, count_on, fast, slow, cpus, wanted
):
    siblings = [f"{cpu & ~1}-{cpu | 1}" if cpu < 2 * fast else cpu for cpu in range(2 * fast + slow)]
    write(tmp_path, {f"system/cpu/cpu{n}/topology/thread_siblings_list": s for n, s in enumerate(siblings)})
    write(tmp_path, {"cpu_atom/cpus": f"{2 * fast},{2 * fast + 1}-{len(siblings) - 1}"})
    assert count_on(fast + slow, cpus) == wanted


@pytest.mark.parametrize(
    ("capacities", "wanted"),
    [([414] * 4 + [1024] * 4, 4), ([280] * 3 + [855] * 4 + [1024], 5), ([1024] * 6, 6)],
)
def test_arms_little_cores_are_left_out(tmp_path, count_on, capacities, wanted):
    for cpu, capacity in enumerate(capacities):
        write(
            tmp_path / f"system/cpu/cpu{cpu}",
            {"cpu_capacity": capacity, "topology/thread_siblings_list": cpu},
        )
    assert count_on(len(capacities), range(len(capacities))) == wanted


def test_a_mac_uses_its_performance_cores(count_on, monkeypatch):
    cores.sys.platform = "darwin"
    monkeypatch.setattr(host, "sysctl", {"hw.perflevel0.physicalcpu": 10, "hw.perflevel1.physicalcpu": 4}.get)
    assert count_on(14, range(14)) == 10


def test_windows_uses_the_cores_of_the_highest_class(count_on, monkeypatch):
    def describe(records, room, size, *_):
        for cpu in range(20):  # six cores of two threads, and eight of one
            core, is_fast = cpu & ~1 if cpu < 12 else cpu, cpu < 12
            struct.pack_into("<IIIH5B", records, 32 * cpu, 32, 0, 256 + cpu, 0, cpu, core, 0, 0, is_fast)
        size._obj.value = room

    cores.sys.platform = "win32"
    monkeypatch.setattr(os, "cpu_count", lambda: 20)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: types.SimpleNamespace(GetSystemCpuSetInformation=describe))
    assert count_on(14, range(20)) == 6


@pytest.mark.skipif(sys.platform != "linux" or len(threads.usable_cpus()) < 2, reason="needs CPUs to pin to")
@pytest.mark.parametrize("setting", [{"OMP_PROC_BIND": "spread"}, {"OMP_PLACES": "threads"}])
def test_binding_openmps_threads_leaves_qbench_all_cpus(setting):
    program = """
import os
from qbench_kernels import cores
from qbench_kernels.codegen import threads
cpus, seen = os.sched_getaffinity(0), []
threads.team()  # loads OpenMP, as importing torch does
assert len(os.sched_getaffinity(0)) == 1
assert threads.get_num_threads() == cores.worth_using(cpus)
threads.set_num_threads(2)
threads.for_each_chunk(lambda _: seen.append(os.sched_getaffinity(0)), 2, 1 << 20)
assert seen == [cpus, cpus]
if not (child := os.fork()):
    os._exit(os.sched_getaffinity(0) != cpus)
assert os.waitpid(child, 0)[1] == 0
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    subprocess.run([sys.executable, "-c", program], env=environment | setting, check=True)
