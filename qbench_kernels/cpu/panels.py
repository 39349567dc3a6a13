"""A weight matrix in the CPU layout."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qbench_kernels.codegen import memory, threads
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.planes import Planes, Scheme

layout_for = functools.cache(Layout)
Filler = Callable[[Layout, slice, np.ndarray], None]  # writes a chunk of rows to its zeroed panels


@dataclass(frozen=True, eq=False)
class Geometry:
    """All that a plan knows of a matrix. Equal ones are one object, which is the quickest key of a cache."""

    isa: Isa
    layout: Layout
    rows: int
    cols: int


_geometry = functools.lru_cache(maxsize=4096)(Geometry)


class Panels:
    """`data` is uint8 (panels, blocks, record bytes). Rows of zeros fill the last panel."""

    def __init__(self, isa: Isa, scheme: Scheme, rows: int, data: np.ndarray) -> None:
        self.isa, self.layout, self.data = isa, layout_for(scheme, isa.lanes), data
        self.rows, self.cols = rows, data.shape[1] * scheme.block_size
        self.address = memory.address(data)
        self.geometry = _geometry(isa, self.layout, rows, self.cols)

    @classmethod
    def build(cls, isa: Isa, scheme: Scheme, rows: int, cols: int, read: Callable[[slice], Planes]) -> Panels:
        """From `read`, which gives a chunk of rows at a time."""
        return cls.filled(isa, scheme, rows, cols, lambda layout, chunk, out: layout.pack(read(chunk), out))

    @classmethod
    def filled(cls, isa: Isa, scheme: Scheme, rows: int, cols: int, fill: Filler) -> Panels:
        layout, lanes = layout_for(scheme, isa.lanes), isa.lanes
        shape = (-(-rows // lanes), cols // scheme.block_size, layout.record_bytes)
        data = memory.zeros(shape[0] * shape[1] * shape[2]).reshape(shape)

        def work(chunk: slice) -> None:
            fill(layout, chunk, data[chunk.start // lanes : -(-chunk.stop // lanes)])

        threads.for_each_chunk(work, rows, cols, multiple=lanes)
        return cls(isa, scheme, rows, data)

    def planes(self, rows: slice | np.ndarray) -> Planes:
        """A range of rows, or the rows at some indices."""
        lanes = self.isa.lanes
        within: slice | np.ndarray
        if isinstance(rows, slice):
            first = rows.start // lanes
            data = self.data[first : -(-rows.stop // lanes)]
            within = slice(rows.start - first * lanes, rows.stop - first * lanes)
        else:
            panels, places = np.unique(rows // lanes, return_inverse=True)
            data, within = self.data[panels], places * lanes + rows % lanes
        return self.layout.unpack(data).select(within)

    def view(self, rows: slice) -> Panels | None:
        """A range of rows in the same memory, if it starts at a panel's first row."""
        first, offset = divmod(rows.start, self.isa.lanes)
        data = self.data[first : -(-rows.stop // self.isa.lanes)]
        return None if offset else Panels(self.isa, self.layout.scheme, rows.stop - rows.start, data)
