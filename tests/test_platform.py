"""What differs between systems, without torch. `make platforms` runs this on Arm and on Windows."""

import ctypes
import os
import struct
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from instruction_sets import EXPECTED
from oracle import assert_product, assert_qmatmul, gaussian, random_tensor

import qbench
from qbench._measure import machine
from qbench_kernels import host
from qbench_kernels.codegen import memory, parallel, tables, threads
from qbench_kernels.cpu.trust import trusted_isa

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@pytest.mark.skipif(not EXPECTED, reason="needs a CPU that is known beforehand")
def test_the_cpu_gets_its_instruction_set_and_two_threads():
    assert (trusted_isa().name, qbench.get_num_threads()) == (EXPECTED, 2)


def test_macos_is_asked_for_arms_features(monkeypatch):
    def sysctlbyname(name, value, *_):
        value._obj.value = name == b"hw.optional.arm.FEAT_DotProd"

    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert {"+dotprod", "-i8mm"} <= set(host.feature_flags.__wrapped__().split(","))


def threads_that_meet(count):
    """Runs items of which none can end before all have begun."""
    barrier, met = threading.Barrier(count, timeout=60), set()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def kernel(_):
        barrier.wait()
        met.add(threading.get_ident())

    task = tables.Task([tables.Call(ctypes.cast(kernel, ctypes.c_void_p).value, [])], count)
    table, arena = tables.Table([[task]], count), memory.zeros(1)
    parallel.driver(trusted_isa())(struct.pack("Q8xQ", table.address, arena.ctypes.data))
    return len(met)


@pytest.mark.parametrize("shares_openmp", [True, False])
@pytest.mark.parametrize("count", [2, 5])
def test_as_many_threads_run_as_were_asked_for(count, shares_openmp, monkeypatch):
    if not shares_openmp:
        monkeypatch.setattr(threads.team(), "openmp", None)
    assert threads_that_meet(count) == count


def test_the_count_and_a_benchmark_keep_to_openmps_limit(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.setenv("OMP_THREAD_LIMIT", "3")
    monkeypatch.setattr(threads, "_count", 0)
    assert qbench.get_num_threads() == 3
    for asked, used in ((2, 2), (4, 3)):
        qbench.set_num_threads(asked)
        assert qbench.get_num_threads() == used
    with pytest.raises(ValueError, match="OMP_THREAD_LIMIT is 3"), machine.thread_counts(4, with_torch=False):
        pass


@on_windows
def test_windows_shares_the_openmp_threads_of_torch(tmp_path):
    """Where torch is missing, a package of that name holds LLVM's build of the same runtime."""
    if not threads.team().openmp:
        (folder := tmp_path / "torch" / "lib").mkdir(parents=True)
        (folder.parent / "__init__.py").touch()
        (folder / "libiomp5md.dll").write_bytes(Path(sys.prefix, "Library/bin/libomp.dll").read_bytes())
    program = """
import ctypes, test_platform
from qbench_kernels.codegen import threads
threads.team().create = None  # which rules out threads of our own
assert [test_platform.threads_that_meet(count) for count in (2, 5, 3)] == [2, 5, 3]
test_platform.test_products_on_two_threads("q4_0", 40)
"""
    paths = os.pathsep.join(map(str, [tmp_path, Path(__file__).parent, Path(__file__).parents[1]]))
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, input=b"")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("tokens", [1, 7, 40])
@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_products_on_two_threads(name, tokens):
    assert_qmatmul(gaussian(tokens, 1024), random_tensor(name, 531, 1024))


def test_experts():
    w, x = random_tensor("q4_0", 3 * 21, 256), gaussian(11, 256)
    ids = np.random.default_rng(0).integers(3, size=(11, 2))
    y = qbench.qmatmul_experts(x, qbench.QTensor.from_bytes(w.to_bytes(), "q4_0", (3, 21, 256)), ids)
    for (token, place), expert in np.ndenumerate(ids):
        assert_product(y[token, place][None], x[token][None], w[21 * expert : 21 * (expert + 1)])


def test_saving_over_an_opened_file_works_or_says_why_not(tmp_path):
    path, old, new = tmp_path / "model.gguf", gaussian(4, 32), gaussian(4, 32, seed=2)
    qbench.save_gguf(path, {"w": old})
    with qbench.open_gguf(path) as file:
        held = file.tensors["w"]
    if sys.platform == "win32":
        with pytest.raises(PermissionError, match="cannot replace a file that is open"):
            qbench.save_gguf(path, {"w": new})
    else:
        qbench.save_gguf(path, {"w": new})
    assert np.array_equal(held, old) and list(tmp_path.iterdir()) == [path]
    del held
    qbench.save_gguf(path, {"w": new})
    assert np.array_equal(qbench.open_gguf(path).tensors["w"], new)


@pytest.mark.parametrize("error", [OSError, RuntimeError])
def test_a_record_needs_no_load_average(error, monkeypatch):
    from qbench.bench import record

    def getloadavg():
        raise error("PdhAddEnglishCounterW failed")

    assert record.new_context()["instruction_set"] == trusted_isa().name
    monkeypatch.setattr(psutil, "getloadavg", getloadavg)
    assert record.new_context()["load_avg"] == []
