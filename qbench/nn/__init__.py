"""torch modules whose weights stay packed. The names in `__all__` are public, and the rest is private."""

import contextlib
from typing import Any

from qbench._errors import import_for_models
from qbench.nn import _peft as _peft  # which watches for PEFT's wrappers
from qbench.nn._convert import quantize_module
from qbench.nn._export import export_gguf
from qbench.nn._load import load_gguf
from qbench.nn._load_into import load_into
from qbench.nn._shard import shard
from qbench.nn._tokenizer import load_tokenizer
from qbench.nn.layers import QEmbedding, QLinear

with contextlib.suppress(ImportError):  # transformers is optional, and has to know us before it loads a model
    from qbench.nn._hf_quantizer import QbenchConfig

__all__ = [
    "QEmbedding",
    "QLinear",
    "QbenchConfig",
    "export_gguf",
    "load_gguf",
    "load_into",
    "load_tokenizer",
    "quantize_module",
    "shard",
]


def __getattr__(name: str) -> Any:
    if name == "QbenchConfig":  # its import failed, so say why
        import_for_models("transformers")
        return import_for_models(f"{__name__}._hf_quantizer").QbenchConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
