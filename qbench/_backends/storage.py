"""What a QTensor asks of whatever holds its rows."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from qbench_kernels.formats.format import Format
from qbench_kernels.planes import Planes

Rows = slice | np.ndarray  # a range with both ends given, or indices; all within bounds


class Storage(Protocol):
    """A packed matrix, W. Experts are matrices of `rows` rows that lie one after another in it.

    Callers check shapes and types. A storage refuses an operand that it cannot reach: one on another
    device, or one whose memory is gone. Results have the kind, dtype and device of the first operand.
    """

    format: Format
    rows: int
    cols: int
    device: str

    def raw(self, rows: Rows) -> np.ndarray:
        """GGUF bytes, uint8 (rows, row bytes), which the caller must not write to."""

    def planes(self, rows: Rows) -> Planes: ...

    def dequantize(self, rows: Rows) -> Any:
        """The decoded weights, as float32 on this device."""

    def select(self, rows: Rows) -> Storage:
        """Some rows, in the same memory where that is possible."""

    def gather(self, indices: Any, dtype: Any) -> Any:
        """W[indices], for a tensor of indices that nobody has checked."""

    def multiply(self, x: Any, bias: Any, out: Any, precision: str) -> Any:
        """x @ W.T + bias, into `out` if there is one."""

    def multiply_transposed(self, grad: Any) -> Any:
        """grad @ W, for a tensor."""

    def multiply_experts(self, x: Any, ids: Any, rows: int, precision: str) -> Any:
        """y[t, j] = x[t] @ W[ids[t, j]].T."""

    def multiply_experts_transposed(self, grad: Any, ids: Any, rows: int) -> Any:
        """The sum over j of grad[t, j] @ W[ids[t, j]], for a tensor."""


def row_count(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def elsewhere(name: str, value: Any, device: str) -> ValueError:
    if isinstance(value, np.ndarray):
        return ValueError(
            f"{name} is a NumPy array, but w is on {device}; pass a torch tensor on that device"
        )
    return ValueError(f"{name} is on {value.device}, but w is on {device}")
