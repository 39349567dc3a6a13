"""Rows in the CPU's memory: as GGUF bytes until their first matmul, and then as panels."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from qbench import _arrays
from qbench._backends.cpu.multiply import (
    check_reachable,
    multiply_arrays,
    multiply_experts,
    multiply_tensors,
    plain_tensor,
)
from qbench._backends.storage import Rows, row_count
from qbench._errors import BadIndexError
from qbench_kernels import locks
from qbench_kernels.codegen import threads
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.cpu.repacking import Repacker
from qbench_kernels.cpu.trust import trusted_isa
from qbench_kernels.decode import decode
from qbench_kernels.formats.format import Format
from qbench_kernels.planes import Planes

# The backward pass decodes this many weights at a time, so that the float matrix never exists.
_BACKWARD_CHUNK_WEIGHTS = 1 << 22
_MOST_EXPERTS = 1 << 24  # the kernels take their ids as float32


class Blocks(Protocol):
    """GGUF bytes: an array, or whatever gives some of its rows as one."""

    def __getitem__(self, rows: Rows, /) -> np.ndarray: ...


class CpuStorage:
    """A matrix in one form at a time. Readers take `_held` once, since another thread may swap it."""

    device = "cpu"

    def __init__(self, fmt: Format, rows: int, cols: int, held: Blocks | Panels) -> None:
        self.format, self.rows, self.cols, self._held = fmt, rows, cols, held

    def panels(self) -> Panels:
        """Repacked once, however many threads ask at the same time."""
        if not isinstance(self._held, Panels):
            with locks.lock_of(self):
                if not isinstance(self._held, Panels):
                    scheme = self.format.scheme
                    self._held = Panels.filled(trusted_isa(), scheme, self.rows, self.cols, self._repack)
        return self._held

    def _repack(self, layout: Layout, rows: slice, panels: np.ndarray) -> None:
        held = self._held
        assert not isinstance(held, Panels)
        if self.format.codec:
            layout.pack(self.format.to_planes(held[rows]), panels)
        else:
            _repacker(self.format, layout).fill(held[rows], panels)

    def planes(self, rows: Rows) -> Planes:
        held = self._held
        return held.planes(rows) if isinstance(held, Panels) else self.format.to_planes(held[rows])

    def raw(self, rows: Rows) -> np.ndarray:
        held = self._held
        if not isinstance(held, Panels) and not self.format.redundant:
            return held[rows]
        out = np.empty((row_count(rows), self.format.row_bytes(self.cols)), np.uint8)
        return self._by_chunks(
            rows, out, lambda planes, part: np.copyto(part, self.format.from_planes(planes))
        )

    def dequantize(self, rows: Rows) -> np.ndarray:
        return self._by_chunks(rows, np.empty((row_count(rows), self.cols), np.float32), decode)

    def select(self, rows: Rows) -> CpuStorage:
        held = self._held
        if not isinstance(held, Panels):
            return CpuStorage(self.format, row_count(rows), self.cols, held[rows])
        view = held.view(rows) if isinstance(rows, slice) else None
        return CpuStorage(self.format, row_count(rows), self.cols, view or self.raw(rows))

    def gather(self, indices: Any, dtype: Any) -> Any:
        check_reachable(indices, "indices")
        flat = indices.numpy().reshape(-1)
        if (outside := flat[(flat < 0) | (flat >= self.rows)]).size:
            raise BadIndexError(f"index {outside[0]} is out of range for an embedding of {self.rows} rows")
        return (
            sys.modules["torch"]
            .from_numpy(self.dequantize(flat).reshape(*indices.shape, self.cols))
            .to(dtype)
        )

    def multiply(self, x: Any, bias: Any, out: Any, precision: str) -> Any:
        multiply = multiply_arrays if isinstance(x, np.ndarray) else multiply_tensors
        return multiply(self.panels(), x, bias, out, precision)

    def multiply_transposed(self, grad: Any) -> Any:
        flat = plain_tensor(grad, "the gradient").reshape(grad.shape[:-1].numel(), self.rows)
        total = self._multiply_transposed(flat, 0)
        return total.reshape(*grad.shape[:-1], self.cols).to(grad.dtype)

    def multiply_experts(self, x: Any, ids: np.ndarray, rows: int, precision: str) -> Any:
        if _arrays.is_torch(x):
            y = self.multiply_experts(plain_tensor(x, "x").detach().numpy(), ids, rows, precision)
            return sys.modules["torch"].from_numpy(y).to(x.dtype)
        if self.rows > rows * _MOST_EXPERTS:
            raise ValueError(f"{self.rows // rows:,} experts are past the limit of {_MOST_EXPERTS:,}")
        return multiply_experts(self.panels(), x, ids, rows, precision)

    def multiply_experts_transposed(self, grad: Any, ids: np.ndarray, rows: int) -> Any:
        floats = plain_tensor(grad, "the gradient")
        total = floats.new_zeros((len(grad), self.cols))
        for expert, tokens, places in _by_expert(ids):
            part = self._multiply_transposed(floats[tokens, places], expert * rows)
            total.index_add_(0, sys.modules["torch"].from_numpy(tokens), part)
        return total.to(grad.dtype)

    def _multiply_transposed(self, grad: Any, first_row: int) -> Any:
        """A float32 matrix times as many rows as it has columns."""
        total, count = grad.new_zeros((len(grad), self.cols)), grad.shape[1]
        step = max(1, _BACKWARD_CHUNK_WEIGHTS // self.cols)
        for start in range(0, count, step):
            weights = self.dequantize(slice(first_row + start, first_row + min(start + step, count)))
            total.addmm_(grad[:, start : start + step], sys.modules["torch"].from_numpy(weights))
        return total

    def _by_chunks(self, rows: Rows, out: np.ndarray, convert: Any) -> np.ndarray:
        def work(chunk: slice) -> None:
            part = (
                slice(rows.start + chunk.start, rows.start + chunk.stop)
                if isinstance(rows, slice)
                else rows[chunk]
            )
            convert(self.planes(part), out[chunk])

        threads.for_each_chunk(work, len(out), self.cols)
        return out


@functools.cache
def _repacker(fmt: Format, layout: Layout) -> Repacker:
    return Repacker(layout, fmt.fields, fmt.block_size, fmt.block_bytes)


def _by_expert(ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each chosen expert, with the tokens that chose it and the places in their rows of `ids`."""
    for expert in np.unique(ids).tolist():
        tokens, places = np.nonzero(ids == expert)
        yield expert, tokens, places
