"""Checking a matmul kernel against float64. A kernel is `kernel(w) -> multiply(x) -> y`.

This needs the `testing` extra. docs/kernels.md has an example, and the bound.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

try:
    from hypothesis.strategies import SearchStrategy
except ImportError as error:
    raise ImportError(
        "qbench.testing needs Hypothesis: install qbench with its 'testing' extra, or pip install hypothesis"
    ) from error

from qbench._checks import check_precision
from qbench._parity import assert_matmul_close, search, strategies
from qbench.tensor import QTensor

__all__ = ["activations", "assert_matmul_close", "check_kernel", "qtensors"]

_EXAMPLES, _FEWEST_FOR_A_FORMAT = 500, 60


def qtensors(formats: str | Iterable[str] | None = None) -> SearchStrategy[QTensor]:
    """Matrices in these formats, or in any: random payloads, extreme codes, and scales of every kind."""
    return strategies.weights(strategies.chosen_formats(formats)).map(lambda sample: sample.value)


def activations(w: QTensor, *, precision: str = "float") -> SearchStrategy[np.ndarray]:
    """Finite float32 arrays of shape (batch, cols) for `w`, of any strides, and perhaps with no rows.

    With precision "int8", the largest stay within what float16 scales and sums can hold.
    """
    if not isinstance(w, QTensor):
        raise TypeError(f"w must be a QTensor, not {type(w).__name__}; draw one from qtensors() first")
    if w.ndim != 2:
        raise ValueError(f"w must be a matrix, but its shape is {w.shape}")
    check_precision(precision)
    return strategies.activations(w, precision).map(lambda sample: sample.value)


def check_kernel(
    kernel: search.Kernel,
    formats: str | Iterable[str] | None = None,
    precision: str = "float",
    *,
    examples: int | None = None,
    device: Any = "cpu",
) -> None:
    """Raise an AssertionError with the smallest case found that `kernel` gets wrong, as its `w` and `x`.

    `kernel(w)` takes a QTensor on `device`, and returns `multiply(x)` for NumPy arrays or torch tensors.
    Each format gets so many `examples`: by default 500 shared among them, and at least 60 each. From 60
    on, a few fixed shapes follow, each as the second call of one `multiply`.
    """
    __tracebackhide__ = True
    if not callable(kernel):
        raise TypeError(
            f"a kernel is a function kernel(w) that returns multiply(x), not {type(kernel).__name__}"
        )
    check_precision(precision)
    chosen = strategies.chosen_formats(formats)
    if examples is None:
        examples = max(_FEWEST_FOR_A_FORMAT, _EXAMPLES // len(chosen))
    if not isinstance(examples, int) or examples < 1:
        raise ValueError(f"examples must be a positive integer, not {examples!r}")
    for fmt in chosen:
        failure = (searching := search.Search(kernel, precision, device)).counterexample(fmt, examples)
        if not failure and examples >= _FEWEST_FOR_A_FORMAT:  # fewer ask for a quick look
            failure = searching.at_the_corners(fmt)
        if failure:
            raise failure
