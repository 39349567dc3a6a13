"""ik_llama.cpp, a fork of ggml, from a shared library that the user has built."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from qbench.peers import ggml, ggml_api
from qbench.peers.interface import Call, CopyCount, Layout, Unavailable, Weights
from qbench_kernels.codegen import threads as kernel_threads
from qbench_kernels.formats import BY_NAME

LIBRARY_VARIABLE = "IK_GGML_LIB"
_SLOWEST_MULTIPLICATIONS_PER_SECOND = 1e9  # a trial that takes longer than this allows has hung


def load(
    weights: Weights, threads: int, copies: CopyCount, stack: contextlib.ExitStack, path: Path | None = None
) -> list[Layout]:
    """The weights in the plain layout, and in the repacked one (its -rtr flag) where there is one."""
    named = path or os.environ.get(LIBRARY_VARIABLE)
    if not named:
        raise Unavailable(f"no library named (--ik-lib or {LIBRARY_VARIABLE})")
    if not Path(named).is_file():
        raise Unavailable(f"there is no file {named}")
    location, type_id = str(Path(named).resolve()), BY_NAME[weights.format].type_id

    def trial(batch: int, repack: bool) -> str | None:
        return _trial_failure(location, type_id, *weights.shape, batch, threads, repack)

    def bind(matrices: ggml_api.Matrices, repack: bool, x: np.ndarray) -> Call:
        if failure := trial(len(x), repack):
            raise Unavailable(failure)
        return ggml.bind(matrices, weights.shape[0], threads, None, x)

    layouts = []
    for name, repack in (("plain", False), ("repacked", True)):
        if trial(1, repack):
            continue
        library = _library(location)
        if (library.ggml_type_name(type_id) or b"").decode().lower() != weights.format:
            raise Unavailable(f"has no {weights.format}")
        held = stack.enter_context(contextlib.ExitStack())
        matrices = ggml_api.Matrices(library, held, type_id, weights.shape, copies(weights.raw.nbytes))
        matrices.fill(weights.raw.ctypes.data)
        if repack:
            for tensor in matrices.tensors:
                library.iqk_repack_tensor(tensor)
            # A tensor starts with its type, which stays the same if the library declined to repack.
            if ctypes.c_int.from_address(matrices.tensors[0]).value == type_id:
                held.close()
                continue
        layouts.append(Layout(name, weights.raw.nbytes, functools.partial(bind, matrices, repack)))
    if not layouts:
        raise Unavailable(trial(1, False))
    return layouts


@functools.cache
def _library(path: str) -> ggml_api.Library:
    kernel_threads.team()  # loads torch's OpenMP runtime first, so that the process has only that one
    return ggml_api.Library(path)


@functools.cache
def _trial_failure(
    path: str, type_id: int, rows: int, cols: int, batch: int, threads: int, repack: bool
) -> str | None:
    """Why this very case fails in a process of its own, if it does: the library aborts on some."""
    case = (type_id, rows, cols, batch, threads, int(repack))
    command = [sys.executable, "-I", "-S", ggml_api.__file__, path, *map(str, case)]
    timeout = 30 + rows * cols * batch / _SLOWEST_MULTIPLICATIONS_PER_SECOND
    try:
        trial = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
    except subprocess.TimeoutExpired:
        return "hangs on this case"
    if trial.returncode < 0:
        return "crashes on this case"
    if trial.returncode:
        return "cannot be used: " + trial.stderr.strip().rpartition("\n")[2].partition(": ")[2]
    return None
