"""torch modules whose weights stay packed. The names in `__all__` are public, and the rest is private."""

from qbench.nn._convert import quantize_module
from qbench.nn.layers import QEmbedding, QLinear

__all__ = ["QEmbedding", "QLinear", "quantize_module"]
