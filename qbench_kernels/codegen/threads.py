"""All threading: one process-wide thread count, and the ways to spread serial kernels over it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from qbench_kernels import cores
from qbench_kernels.codegen import windows_threads
from qbench_kernels.locks import once

ON_WINDOWS = sys.platform == "win32"
MAX_THREADS = 1024
# Weights in a chunk: enough to hide Python's cost per call, and few enough to stay in cache.
_CHUNK_WEIGHTS = 1 << 20
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_BIND_TO_PRIMARY = 2  # omp_proc_bind_primary: all threads share the first one's place

_count = 0


class _ThisThread(threading.local):
    works_alone = False


_this_thread = _ThisThread()


def get_num_threads() -> int:
    """The number of threads that qbench's CPU kernels use."""
    global _count
    if _this_thread.works_alone:
        return 1
    _count = _count or min(_openmp_setting("OMP_NUM_THREADS") or cores.worth_using(usable_cpus()), _limit())
    return _count


def set_num_threads(n: int) -> None:
    """Set the number of threads for the whole process, up to OMP_THREAD_LIMIT.

    torch's and NumPy's counts are not touched.
    """
    global _count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the thread count must be an integer, not {type(n).__name__}")
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the thread count must be from 1 to {MAX_THREADS}, not {n}")
    _count = min(operator.index(n), _limit())


def _limit() -> int:
    """Asked for more, OpenMP starts this many in silence."""
    return min(_openmp_setting("OMP_THREAD_LIMIT") or MAX_THREADS, MAX_THREADS)


def _openmp_setting(name: str) -> int:
    """For the outermost region; zero if it is unset or is no positive number."""
    with contextlib.suppress(ValueError):
        return max(0, int(os.environ.get(name, "").split(",")[0]))
    return 0


def usable_cpus() -> set[int]:
    """The logical CPUs on which this process's kernels may run."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return _cpus_of_places() or os.sched_getaffinity(0)


def _cpus_of_places() -> set[int]:
    """Under OMP_PROC_BIND or OMP_PLACES, OpenMP pins the thread that loads it, and alone knows the rest."""
    if sys.platform != "linux" or not (openmp := _openmp()):
        return set()
    places, cpus = range(openmp.omp_get_num_places()), set[int]()
    for place in places[:1] if openmp.omp_get_proc_bind() == _BIND_TO_PRIMARY else places:
        ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, ids)
        cpus.update(ids)
    return cpus


def _unpin() -> None:
    """A thread that OpenMP did not start inherits the pin of the one that did start it."""
    if cpus := _cpus_of_places():
        with contextlib.suppress(OSError):  # the process has lost those CPUs since
            os.sched_setaffinity(0, cpus)


@contextlib.contextmanager
def torch_on(count: int) -> Iterator[None]:
    """For this thread's torch operators between two regions of ours.

    With another count than those have, OpenMP would end and start threads at each turn.
    """
    with contextlib.ExitStack() as restore:
        if not ON_WINDOWS and (openmp := _openmp()):
            restore.callback(openmp.omp_set_num_threads, openmp.omp_get_max_threads())
            openmp.omp_set_num_threads(count)
        yield


def for_each_chunk(work: Callable[[slice], None], rows: int, cols: int, *, multiple: int = 1) -> None:
    """Call `work`, which releases the GIL, on chunks that cover the rows and start at `multiple`s."""
    step = max(1, _CHUNK_WEIGHTS // max(1, cols * multiple)) * multiple
    chunks = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    workers = min(len(chunks), get_num_threads())
    if workers <= 1:
        for chunk in chunks:
            work(chunk)
        return
    # A pool that lives for one call leaves nothing behind for a fork to break.
    pool = ThreadPoolExecutor(workers, initializer=_unpin)
    try:
        list(pool.map(work, chunks))
    finally:
        pool.shutdown(cancel_futures=True)


def on_each_thread(work: Callable[[], Iterator[None]]) -> None:
    """Run the generator once on each thread, this one too. Within it, kernels use only that thread.

    After an error or Ctrl-C, the others stop at their next yield.
    """
    has_failed, others = threading.Event(), get_num_threads() - 1

    def run() -> None:
        try:
            _this_thread.works_alone = True
            for _ in work():
                if has_failed.is_set():
                    break
        except BaseException:
            has_failed.set()
            raise
        finally:
            _this_thread.works_alone = False

    with ThreadPoolExecutor(max(1, others), initializer=_unpin) as pool:
        try:
            started = [pool.submit(run) for _ in range(others)]
            run()
            for each in started:
                each.result()
        finally:
            has_failed.set()


class Team(ctypes.Structure):
    """The addresses through which generated code starts threads; zero where there is none.

    It prefers `openmp`, which shares torch's threads: two pools that spin on the same cores slow
    each other several times over. A fork leaves OpenMP's pool without its threads, so a child starts
    and joins POSIX threads instead. With neither, the calling thread does all the work.
    """

    _fields_ = tuple((name, ctypes.c_void_p) for name in ("openmp", "create", "join", "sleep"))


@once  # tables hold its address
def team() -> Team | windows_threads.Team:
    if ON_WINDOWS:
        return windows_threads.find_team(_torch_libraries())
    found, process = Team(), ctypes.CDLL(None)
    with contextlib.suppress(AttributeError):
        found.create, found.join = _address(process.pthread_create), _address(process.pthread_join)
        found.sleep = _address(process.usleep)

    def leave_openmp() -> None:
        found.openmp = None
        _unpin()

    if _is_forked():
        leave_openmp()
    elif openmp := _openmp():
        found.openmp = _address(openmp.GOMP_parallel)
    os.register_at_fork(after_in_child=leave_openmp)
    return found


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _torch_libraries() -> list[Path]:
    """The folders of the libraries that torch ships, found without importing it."""
    if not ((torch := importlib.util.find_spec("torch")) and torch.origin):
        return []
    package = Path(torch.origin).parent
    return [package / "lib", package.with_name("torch.libs")]


@functools.cache
def _openmp() -> ctypes.CDLL | None:
    """The runtime that torch ships, or the system's."""
    candidates: list[Path | str] = []
    for folder in _torch_libraries():
        candidates += sorted([*folder.glob("libgomp*"), *folder.glob("libomp*")])
    for candidate in [*candidates, "libgomp.so.1"]:
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(str(candidate)), "GOMP_parallel"):
                return library
    return None


def _is_forked() -> bool:
    """Whether this process is a fork, even one made before qbench was imported."""
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError, ValueError, IndexError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False
