"""The part of ggml's C interface that ggml and its fork ik_llama.cpp share.

This file imports only the standard library, because it also runs as a script: a quick trial of one
multiplication in a process of its own, for a library that answers a case it lacks by aborting.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
import sys
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

_FLOAT32 = 0
_ALIGNMENT = 128
_GRAPH_NODES = 8
_BYTES_PER_OBJECT = 4096  # generous room in a context for one tensor and one small graph
_SLACK = 1 << 16  # after each buffer, for kernels that work in whole tiles


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("metadata_only", c_bool))


class _GgmlCplan(ctypes.Structure):
    # Only the first two fields are the same in every version; the library fills in the rest.
    _fields_ = (("work_bytes", c_size_t), ("work", c_void_p), ("rest", c_void_p * 30))


# name: (result, *arguments)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_buffer_get_base": (c_void_p, c_void_p),
    "ggml_backend_buft_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_buft_get_alloc_size": (c_size_t, c_void_p, c_void_p),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_cpu_reg": (c_void_p,),
    "ggml_backend_dev_supports_op": (c_bool, c_void_p, c_void_p),
    "ggml_backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_tensor_alloc": (None, c_void_p, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_free": (None, c_void_p),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_get_type_traits": (c_void_p, c_int),
    "ggml_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_graph_plan": (_GgmlCplan, c_void_p, c_int, c_void_p),
    "ggml_init": (c_void_p, _ContextOptions),
    "ggml_log_set": (None, c_void_p, c_void_p),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "ggml_quantize_requires_imatrix": (c_bool, c_int),
    "ggml_threadpool_free": (None, c_void_p),
    "ggml_threadpool_new": (c_void_p, c_void_p),
    "ggml_threadpool_params_init": (None, c_void_p, c_int),
    "ggml_type_name": (c_char_p, c_int),
    "iqk_repack_tensor": (None, c_void_p),
}


class Library:
    """A shared library's functions, as attributes with their C signatures."""

    def __init__(self, path: str) -> None:
        if os.name != "posix":
            raise OSError("ggml libraries are only loaded on Linux and macOS")
        # ctypes itself insists on resolving every symbol, and some builds leave unused ones undefined.
        # Deep binding keeps a library's calls inside it when a namesake is loaded too.
        process = ctypes.CDLL(None)
        process.dlopen.restype, process.dlerror.restype = c_void_p, c_char_p
        handle = process.dlopen(os.fsencode(path), os.RTLD_LAZY | getattr(os, "RTLD_DEEPBIND", 0))
        if not handle:
            raise OSError(os.fsdecode(process.dlerror() or b"cannot load the library"))
        self._library = ctypes.CDLL(path, handle=handle)

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, name)
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function


class Matrices:
    """Equal matrices in one kind of ggml buffer, and their products. `stack` frees everything."""

    def __init__(
        self,
        library: Library,
        stack: contextlib.ExitStack,
        type_id: int,
        shape: tuple[int, int],
        copies: int,
        buffer_type: int | None = None,
    ) -> None:
        self._library, self._stack, self._shape = library, stack, shape
        context = self._context(copies)
        self.tensors = [library.ggml_new_tensor_2d(context, type_id, *shape[::-1]) for _ in range(copies)]
        self._allocate(self.tensors, buffer_type)

    def fill(self, address: int) -> None:
        for tensor in self.tensors:
            self._library.ggml_backend_tensor_set(tensor, address, 0, self._library.ggml_nbytes(tensor))

    def trial_product(self) -> int:
        """A product that is never computed, to ask whether it could be."""
        context = self._context(2)
        x = self._library.ggml_new_tensor_2d(context, _FLOAT32, self._shape[1], 1)
        return self._library.ggml_mul_mat(context, self.tensors[0], x)

    def multiplier(
        self, x_address: int | None, batch: int, threads: int, pool: int | None = None
    ) -> tuple[Callable[[], None], int]:
        """A function that multiplies by the next matrix, and the address of its float32 result.

        Graphs, the plan and the work buffer are made here, once. All copies share the input, the output
        and the work buffer, so that only the weights are cold.
        """
        library, context = self._library, self._context(len(self.tensors) + 1)
        x = library.ggml_new_tensor_2d(context, _FLOAT32, self._shape[1], batch)
        self._allocate([x])
        if x_address:
            library.ggml_backend_tensor_set(x, x_address, 0, library.ggml_nbytes(x))
        products = [library.ggml_mul_mat(context, tensor, x) for tensor in self.tensors]
        self._allocate(products, shared=True)
        graphs = [library.ggml_new_graph_custom(context, _GRAPH_NODES, False) for _ in products]
        for graph, product in zip(graphs, products, strict=True):
            library.ggml_build_forward_expand(graph, product)

        plan = library.ggml_graph_plan(graphs[0], threads, pool)  # the fork ignores the third argument
        plan.work = self._buffer(library.ggml_backend_cpu_buffer_type(), plan.work_bytes)[1]
        compute, plan_pointer = library.ggml_graph_compute, ctypes.byref(plan)
        turns = itertools.cycle([c_void_p(graph) for graph in graphs])

        def run() -> None:
            compute(next(turns), plan_pointer)

        return run, library.ggml_get_data(products[0])

    def _context(self, objects: int) -> int:
        context = self._library.ggml_init(_ContextOptions((objects + 1) * _BYTES_PER_OBJECT, None, True))
        if not context:
            raise MemoryError("ggml has no context left")
        self._stack.callback(self._library.ggml_free, context)
        return context

    def _allocate(self, tensors: list[int], buffer_type: int | None = None, *, shared: bool = False) -> None:
        buffer_type = buffer_type or self._library.ggml_backend_cpu_buffer_type()
        size = _round_up(self._library.ggml_backend_buft_get_alloc_size(buffer_type, tensors[0]), _ALIGNMENT)
        stride = 0 if shared else size
        buffer, start = self._buffer(buffer_type, size + stride * (len(tensors) - 1))
        for index, tensor in enumerate(tensors):
            self._library.ggml_backend_tensor_alloc(buffer, tensor, start + index * stride)

    def _buffer(self, buffer_type: int, size: int) -> tuple[int, int]:
        buffer = self._library.ggml_backend_buft_alloc_buffer(buffer_type, size + _SLACK)
        if not buffer:
            raise MemoryError(f"ggml could not allocate {size} bytes")
        self._stack.callback(self._library.ggml_backend_buffer_free, buffer)
        start = _round_up(self._library.ggml_backend_buffer_get_base(buffer), mmap.PAGESIZE)
        if hasattr(mmap, "MADV_HUGEPAGE"):  # our own weights get huge pages, so a peer's do too
            ctypes.CDLL(None).madvise(c_void_p(start), c_size_t(size), mmap.MADV_HUGEPAGE)
        return buffer, start


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _trial(path: str, type_id: int, rows: int, cols: int, batch: int, threads: int, repack: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    library = Library(path)
    if not hasattr(library, "iqk_repack_tensor"):
        sys.exit("error: this is not ik_llama.cpp's ggml library")
    with contextlib.ExitStack() as stack:
        matrices = Matrices(library, stack, type_id, (rows, cols), 1)
        (tensor,) = matrices.tensors
        ctypes.memset(library.ggml_get_data(tensor), 0x11, library.ggml_nbytes(tensor))  # finite scales
        if repack:
            library.iqk_repack_tensor(tensor)
        x = (ctypes.c_float * (batch * cols)).from_buffer(bytearray(b"\x3c") * (4 * batch * cols))
        matrices.multiplier(ctypes.addressof(x), batch, threads)[0]()


if __name__ == "__main__":
    _trial(sys.argv[1], *map(int, sys.argv[2:]))
