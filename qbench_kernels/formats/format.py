"""What a format is: its geometry, how its bytes map to Planes, and its encoder."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qbench_kernels.bitfields import Move, Packing
from qbench_kernels.planes import Planes, Scheme

# Fills zeroed Planes from finite, contiguous float32 (rows, cols) weights and, if given, the finite,
# non-negative float32 importance of each column. A scale that overflows is stored as infinity.
# The `search` package has one for each kind of Scheme.
Encoder = Callable[[np.ndarray, np.ndarray | None, Planes], None]


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    type_id: int  # in a GGUF file
    block_size: int
    block_bytes: int
    scheme: Scheme
    # Where each plane's bits lie in a block. A format that is no mere shuffle of bits overrides
    # `to_planes` and `from_planes` instead.
    fields: dict[str, list[Move]]
    encoder: Encoder | None = None

    def row_bytes(self, cols: int) -> int:
        return cols // self.block_size * self.block_bytes

    def to_planes(self, raw: np.ndarray) -> Planes:
        """From uint8 (rows, row bytes), whose rows are contiguous."""
        rows, blocks = len(raw), raw.shape[1] // self.block_bytes
        planes = Planes.zeros(self.scheme, rows, blocks * self.block_size)
        for name, packing in self._packings.items():
            packing.unpack(_records(raw, blocks), _records(planes[name], blocks))
        return planes

    def from_planes(self, planes: Planes) -> np.ndarray:
        rows, cols = planes.shape
        raw, blocks = np.zeros((rows, self.row_bytes(cols)), np.uint8), cols // self.block_size
        for name, packing in self._packings.items():
            packing.pack(_records(planes[name], blocks), _records(raw, blocks))
        return raw

    @functools.cached_property
    def _packings(self) -> dict[str, Packing]:
        return {name: Packing(moves) for name, moves in self.fields.items()}


def _records(array: np.ndarray, blocks: int) -> np.ndarray:
    return array.view(np.uint8).reshape(1, len(array), blocks, -1)


def half(at: int) -> list[Move]:
    """An fp16 scale at byte `at`."""
    return [Move(0, at, 2)]


def interleaved(at: int, count: int, *, bits: int, run: int, low_bits: int = 0) -> list[Move]:
    """GGML's usual packing of `count` fields from byte `at` on.

    `run` fields fill the lowest bits of `run` bytes, the next `run` fields lie above them, and so on
    until those bytes are full. Each field sits above the `low_bits` that other fields give its entry.
    """
    moves = []
    for index in range(count // run):
        chunk, layer = divmod(index, 8 // bits)
        moves.append(Move(index * run, at + chunk * run, run, bits, low_bits, layer * bits))
    return moves


def signed_bytes(at: int, count: int) -> list[Move]:
    """Two's complement bytes, which Planes holds with an offset of 128."""
    return [Move(0, at, count, flip=0x80)]
