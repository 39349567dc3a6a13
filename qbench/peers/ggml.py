"""ggml, as llama-cpp-python compiled it: an oracle for bytes, and a peer for speed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import itertools
from pathlib import Path

import numpy as np

from qbench.peers.ggml_api import Library, Matrices
from qbench.peers.interface import Call, CopyCount, Layout, Unavailable, Weights
from qbench_kernels.codegen import threads as kernel_threads
from qbench_kernels.formats import BY_NAME
from qbench_kernels.formats.format import Format

_POOL_OPTIONS_BYTES = 4096  # more than any version's ggml_threadpool_params
_DISCARD_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("geometry", ctypes.c_int64 * 3),
        ("is_quantized", ctypes.c_bool),
        ("decode", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


def available() -> bool:
    try:
        _library()
    except Unavailable:
        return False
    return True


def quantize(
    weights: np.ndarray,
    format_name: str,
    importance: np.ndarray | None = None,
    *,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """ggml's encoding of (rows, cols) weights, on one thread, as uint8 (rows, bytes per row)."""
    library, entry = _library(), _format(format_name)
    weights = np.ascontiguousarray(weights, np.float32)
    if weights.ndim != 2 or weights.shape[1] % entry.block_size:
        raise ValueError(f"weights must be (rows, a multiple of {entry.block_size}), not {weights.shape}")
    rows, cols = weights.shape
    if importance is not None:
        importance = np.ascontiguousarray(importance, np.float32)
        if importance.shape != (cols,):
            raise ValueError(f"importance must have shape ({cols},), not {importance.shape}")
    elif library.ggml_quantize_requires_imatrix(entry.type_id):
        raise ValueError(f"ggml cannot encode {entry.name} without importance")
    raw = _target(out, (rows, entry.row_bytes(cols)), np.uint8)
    if raw.size:
        per_column = None if importance is None else importance.ctypes.data
        source, target = weights.ctypes.data, raw.ctypes.data
        library.ggml_quantize_chunk(entry.type_id, source, target, 0, rows, cols, per_column)
    return raw


def dequantize(raw: np.ndarray, format_name: str, *, out: np.ndarray | None = None) -> np.ndarray:
    """ggml's decoding of uint8 (rows, bytes per row), as float32 (rows, cols)."""
    library, entry = _library(), _format(format_name)
    raw = np.ascontiguousarray(raw)
    if raw.dtype != np.uint8 or raw.ndim != 2 or raw.shape[1] % entry.block_bytes:
        raise ValueError(f"raw must be uint8 (rows, a multiple of {entry.block_bytes}), not {raw.shape}")
    weights = _target(out, (len(raw), raw.shape[1] // entry.block_bytes * entry.block_size), np.float32)
    traits = _TypeTraits.from_address(library.ggml_get_type_traits(entry.type_id))
    traits.decode(raw.ctypes.data, weights.ctypes.data, weights.size)
    return weights


def load(weights: Weights, threads: int, copies: CopyCount, stack: contextlib.ExitStack) -> list[Layout]:
    """The weights in ggml's plain layout, and in each repacked one that this build has for them."""
    library, type_id = _library(), _format(weights.format).type_id
    # llama.cpp keeps one thread pool; without one, ggml would make and free it in every call.
    options = ctypes.create_string_buffer(_POOL_OPTIONS_BYTES)
    library.ggml_threadpool_params_init(options, threads)
    pool = library.ggml_threadpool_new(options)
    stack.callback(library.ggml_threadpool_free, pool)

    registry = library.ggml_backend_cpu_reg()
    device = library.ggml_backend_reg_dev_get(registry, 0)
    layouts = []
    for name, buffer_type in {"plain": None, **_repacking_buffer_types(library, registry, device)}.items():
        with contextlib.ExitStack() as trial:
            product = Matrices(library, trial, type_id, weights.shape, 1, buffer_type).trial_product()
            if not library.ggml_backend_dev_supports_op(device, product):
                continue
        matrices = Matrices(library, stack, type_id, weights.shape, copies(weights.raw.nbytes), buffer_type)
        matrices.fill(weights.raw.ctypes.data)
        bind_x = functools.partial(bind, matrices, weights.shape[0], threads, pool)
        layouts.append(Layout(name, weights.raw.nbytes, bind_x))
    if not layouts:
        raise Unavailable(f"has no {weights.format}")
    return layouts


def bind(matrices: Matrices, rows: int, threads: int, pool: int | None, x: np.ndarray) -> Call:
    run, address = matrices.multiplier(x.ctypes.data, len(x), threads, pool)
    output = np.ctypeslib.as_array((ctypes.c_float * (len(x) * rows)).from_address(address))
    return Call(run, output.reshape(len(x), rows).copy, len(matrices.tensors))


def _target(out: np.ndarray | None, shape: tuple[int, int], dtype: type) -> np.ndarray:
    if out is not None and (out.shape != shape or out.dtype != dtype or not out.flags.carray):
        raise ValueError(f"out must be a contiguous, writable {np.dtype(dtype)} array of shape {shape}")
    return np.zeros(shape, dtype) if out is None else out


def _repacking_buffer_types(library: Library, registry: int, device: int) -> dict[str, int]:
    address = library.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    if not address:
        return {}
    listed = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(device)
    found = itertools.takewhile(bool, (listed[index] for index in itertools.count()))
    names = {library.ggml_backend_buft_name(kind).decode().lower(): kind for kind in found}
    return {name.replace("cpu_repack", "repacked"): kind for name, kind in names.items()}


def _format(name: str) -> Format:
    if name.lower() not in BY_NAME:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(BY_NAME)}")
    entry = BY_NAME[name.lower()]
    if (_library().ggml_type_name(entry.type_id) or b"").decode().lower() != entry.name:
        raise Unavailable(f"has no {entry.name}")
    return entry


@functools.cache
def _library() -> Library:
    # Importing llama_cpp would load all of llama.cpp, with its symbols made global.
    package = importlib.util.find_spec("llama_cpp")
    if not package or not package.origin:
        raise Unavailable("not installed (pip install llama-cpp-python)")
    folder = Path(package.origin).with_name("lib")
    paths = [path for name in ("libggml-cpu.so", "libggml-cpu.dylib") if (path := folder / name).exists()]
    if not paths:
        raise Unavailable("this llama-cpp-python has no ggml-cpu library")
    kernel_threads.team()  # loads torch's OpenMP runtime first, so that the process has only that one
    try:
        library = Library(str(paths[0]))
        library.ggml_log_set(_DISCARD_LOG, None)
        library.ggml_backend_cpu_reg()  # fills ggml's fp16 tables
    except (OSError, AttributeError) as error:
        raise Unavailable(f"cannot be loaded: {error}") from error
    return library
