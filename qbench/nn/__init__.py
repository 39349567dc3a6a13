"""torch modules whose weights stay packed. The names in `__all__` are public, and the rest is private."""

from typing import Any

import qbench.nn._pickles  # noqa: F401  # first, since another thread may be opening an old pickle
from qbench._errors import import_for_models
from qbench.nn import _peft as _peft  # which watches for PEFT's wrappers
from qbench.nn._convert import quantize_module
from qbench.nn._gguf.export import export_gguf
from qbench.nn._gguf.export_adapter import export_adapter
from qbench.nn._gguf.load import load_gguf
from qbench.nn._gguf.load_into import load_into
from qbench.nn._gguf.tokenizer import load_tokenizer
from qbench.nn._harness import lm_eval_model
from qbench.nn._sharding.shard import shard
from qbench.nn.layers import QEmbedding, QLinear

try:  # transformers is optional, and has to know us before it loads a model
    from qbench.nn._transformers.quantizer import QbenchConfig
except ImportError:

    def QbenchConfig(*args: Any, **kwargs: Any) -> Any:  # type: ignore[no-redef]
        """Raises the reason why it could not be imported."""
        import_for_models("transformers")
        return import_for_models("qbench.nn._transformers.quantizer").QbenchConfig(*args, **kwargs)


__all__ = [
    "QEmbedding",
    "QLinear",
    "QbenchConfig",
    "export_adapter",
    "export_gguf",
    "lm_eval_model",
    "load_gguf",
    "load_into",
    "load_tokenizer",
    "quantize_module",
    "shard",
]
