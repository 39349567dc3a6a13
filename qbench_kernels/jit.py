"""Numba compilation for serial kernels, stored in our own cache.

Numba's `cache=True` misses edits to any file but the defining one, fails on a truncated entry, and
cannot be moved for one package alone.
"""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, compiler, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from qbench_kernels import cache, locks

Function = TypeVar("Function", bound=Callable[..., Any])

locks.held_across_fork(global_compiler_lock._lock)


class _KernelCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _key(self, signature: Any, context: Any) -> str:
        function = self._function
        source = cache.source_digest(Path(inspect.getfile(function)).parent)
        target = (numba.__version__, context.codegen().magic_tuple(), numba.config.BOUNDSCHECK)
        return repr((function.__module__, function.__qualname__, str(signature), source, target))

    def load_overload(self, signature: Any, context: Any) -> Any:
        payload = cache.load(self._key(signature, context))
        if payload is None:
            return None
        rtsys.initialize(context)
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        cache.save(self._key(signature, result.target_context), serialize.dumps(result._reduce()))


def kernel(function: Function) -> Function:
    """Compile a function that Python calls: without the GIL, with IEEE arithmetic, cached on disk."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    dispatcher._cache = _KernelCache(function)
    dispatcher.targetoptions["no_cfunc_wrapper"] = True
    return cast(Function, dispatcher)


def device_function(function: Function) -> Function:
    """Compile a function that only kernels call, into each of its callers. It allocates no arrays."""
    # Without Numba's runtime, passing an array costs no atomic count of its references.
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))
