"""Where a QTensor's rows are kept: as GGUF bytes until its first matmul, and then as CPU panels."""

from __future__ import annotations

from typing import Any

import numpy as np

from qbench_kernels import locks
from qbench_kernels.codegen import isa, threads
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.decode import decode
from qbench_kernels.formats.format import Format
from qbench_kernels.planes import Planes

Rows = slice | np.ndarray  # a range with both ends given, or indices; all within bounds


class CpuStorage:
    """A matrix in one form at a time. Readers take `_held` once, since another thread may swap it."""

    device, on_device = "cpu", False

    def __init__(self, fmt: Format, rows: int, cols: int, held: np.ndarray | Panels) -> None:
        self.format, self.rows, self.cols, self._held = fmt, rows, cols, held

    def panels(self) -> Panels:
        """Repacked once, however many threads ask at the same time."""
        if not isinstance(self._held, Panels):
            with locks.lock_of(self):
                if not isinstance(self._held, Panels):
                    self._held = Panels.build(
                        isa.current(), self.format.scheme, self.rows, self.cols, self.planes
                    )
        return self._held

    def planes(self, rows: Rows) -> Planes:
        held = self._held
        return held.planes(rows) if isinstance(held, Panels) else self.format.to_planes(held[rows])

    def raw(self, rows: Rows) -> np.ndarray:
        """GGUF bytes, uint8 (rows, row bytes), which the caller must not write to."""
        held = self._held
        if not isinstance(held, Panels) and not self.format.redundant:
            return held[rows]
        out = np.empty((_count(rows), self.format.row_bytes(self.cols)), np.uint8)
        return self._by_chunks(
            rows, out, lambda planes, part: np.copyto(part, self.format.from_planes(planes))
        )

    def dequantize(self, rows: Rows) -> np.ndarray:
        return self._by_chunks(rows, np.empty((_count(rows), self.cols), np.float32), decode)

    def select(self, rows: Rows) -> CpuStorage:
        """Some rows, in the same memory where that is possible."""
        held = self._held
        if not isinstance(held, Panels):
            return CpuStorage(self.format, _count(rows), self.cols, held[rows])
        view = held.view(rows) if isinstance(rows, slice) else None
        return CpuStorage(self.format, _count(rows), self.cols, view or self.raw(rows))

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


def _count(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)
