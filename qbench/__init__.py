"""Matmul by weights in GGML's block formats, without expanding them.

The names in `__all__` are the public API, with those that `qbench.tune` lists. The rest is private.
"""

import importlib
from typing import Any

from qbench.formats import FORMATS
from qbench.ops import qmatmul, qmatmul_experts
from qbench.tensor import QTensor, quantize
from qbench_kernels.codegen.threads import get_num_threads, set_num_threads

__all__ = [
    "FORMATS",
    "Completion",
    "Engine",
    "QTensor",
    "get_num_threads",
    "open_gguf",
    "qmatmul",
    "qmatmul_experts",
    "quantize",
    "quantize_model",
    "save_gguf",
    "set_num_threads",
]

_LOADED_ON_USE = ("bench", "nn", "runtime", "testing", "tune")
_DEFINED_IN = {
    "Completion": "engine",
    "Engine": "engine",
    "open_gguf": "gguf",
    "quantize_model": "_quantizer.model",
    "save_gguf": "gguf",
}


def __getattr__(name: str) -> Any:
    if name in _LOADED_ON_USE:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _DEFINED_IN:
        return getattr(importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
