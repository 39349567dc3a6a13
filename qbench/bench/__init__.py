"""The workbench: define a benchmark of any operator, and run it. The names in `__all__` are public."""

from qbench.bench.declared import operator
from qbench.bench.definition import Case, Skip, benchmark
from qbench.bench.grid import configs, product, sample
from qbench.bench.inputs import random
from qbench.bench.runner import run

__all__ = ["Case", "Skip", "benchmark", "configs", "operator", "product", "random", "run", "sample"]
