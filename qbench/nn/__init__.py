"""torch modules whose weights stay packed. The names in `__all__` are public, and the rest is private."""

from qbench.nn._convert import quantize_module
from qbench.nn._export import export_gguf
from qbench.nn._load import load_gguf
from qbench.nn._shard import shard
from qbench.nn._tokenizer import load_tokenizer
from qbench.nn.layers import QEmbedding, QLinear

__all__ = ["QEmbedding", "QLinear", "export_gguf", "load_gguf", "load_tokenizer", "quantize_module", "shard"]
