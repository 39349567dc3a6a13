"""The parity kit's parts. What is named here needs no Hypothesis."""

from qbench._parity.calling import input_converter
from qbench._parity.closeness import assert_matmul_close
from qbench._parity.samples import exact_activations

__all__ = ["assert_matmul_close", "exact_activations", "input_converter"]
