"""Numba functions as tasks of the parallel loop that matmul uses, so that they share its threads."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from qbench_kernels import jit, threads
from qbench_kernels.cpu import isa, memory, parallel

_SIGNATURE = ((types.CPointer(types.int64), types.int64, types.int64), types.void)
_PARALLEL_ELEMENTS = 1 << 15  # below this, waking other threads costs more than they save


class Task:
    """Wraps function(arguments, item, slot), where `arguments` are `run`'s, with arrays as addresses."""

    def __init__(self, function: Callable[[Any, int, int], None]) -> None:
        self._function = function

    @functools.cached_property
    def _compiled(self) -> CFunc:
        compiled = CFunc(self._function, _SIGNATURE, locals={}, options={"error_model": "numpy"})
        compiled._cache = jit._KernelCache(self._function)
        compiled.compile()
        return compiled

    def run(self, items: int, elements: int, *arguments: np.ndarray | int) -> None:
        """Call the function for each item, without the GIL. `elements` is the size of the whole job."""
        numbers = [memory.address(each) if isinstance(each, np.ndarray) else each for each in arguments]
        context = (ctypes.c_int64 * len(numbers))(*numbers)
        launch, launcher = _parallel_for()
        count = threads.get_num_threads() if elements >= _PARALLEL_ELEMENTS else 1
        launch(self._compiled.address, context, items, count, *launcher)


@functools.cache
def _parallel_for() -> tuple[Callable[..., None], tuple[int, int]]:
    current = isa.current()
    launch = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)(parallel.parallel_for(current))
    return launch, parallel.launcher(current)


@intrinsic
def floats_at(_: Any, address: Any, offset: Any) -> Any:
    """A pointer to the float32 that lies `offset` elements after `address`. It has no bounds to check."""
    pointer = types.CPointer(types.float32)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.gep(builder.inttoptr(arguments[0], context.get_value_type(pointer)), [arguments[1]])

    return pointer(types.int64, types.int64), emit
