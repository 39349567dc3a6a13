"""What a format is: its geometry, how its bytes map to Planes, and its encoder."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from qbench_kernels.bitfields import Move, Packing
from qbench_kernels.formats.encoders import Encoder
from qbench_kernels.formats.search.entries import Codebook
from qbench_kernels.formats.search.values import Grid, code_grid
from qbench_kernels.planes import Planes, Scheme

# Fields by name, each uint8 (rows, blocks, bytes).
Fields = dict[str, np.ndarray]


class Codec(Protocol):
    """For a format whose codes are no mere shuffle of its bits: the way between them and other fields."""

    def expand(self, fields: Fields) -> np.ndarray:
        """The codes, contiguous and in order, of any shape and integer type."""

    def contract(self, planes: Planes) -> Fields:
        """The fields that are no planes, from Planes that `expand` can give."""


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    type_id: int  # in a GGUF file
    block_size: int  # a multiple of the scheme's
    block_bytes: int
    scheme: Scheme
    # Where each field's bits lie in a block. A field is a plane, or else something for the codec.
    fields: dict[str, list[Move]]
    encoder: Encoder
    codec: Codec | None = None
    # Whether different bytes can have the same Planes, of which `from_planes` gives the canonical ones.
    redundant: bool = False
    # Makes the `grid`, if not every code of the scheme can be stored for every weight.
    limited_grid: Callable[[], Grid | Codebook] | None = None

    @functools.cached_property
    def grid(self) -> Grid | Codebook:
        """What an encoder may choose codes from."""
        return self.limited_grid() if self.limited_grid else code_grid(self.scheme.codes)

    def row_bytes(self, cols: int) -> int:
        return cols // self.block_size * self.block_bytes

    def to_planes(self, raw: np.ndarray) -> Planes:
        """From uint8 (rows, row bytes), whose rows are contiguous."""
        rows, blocks = len(raw), raw.shape[1] // self.block_bytes
        fields = {}
        for name, packing in self._packings.items():
            fields[name] = np.zeros((rows, blocks, packing.plane_bytes), np.uint8)
            packing.unpack(raw.reshape(1, rows, blocks, self.block_bytes), fields[name][None])
        if self.codec:
            fields["codes"] = self.codec.expand(fields)
        records = blocks * self.block_size // self.scheme.block_size
        shapes = self.scheme.plane_shapes.items()
        return Planes(
            self.scheme,
            {name: fields[name].view(dtype).reshape(rows, records, size) for name, (size, dtype) in shapes},
        )

    def from_planes(self, planes: Planes) -> np.ndarray:
        rows, cols = planes.shape
        raw = np.zeros((1, rows, cols // self.block_size, self.block_bytes), np.uint8)
        fields = planes.arrays | (self.codec.contract(planes) if self.codec else {})
        for name, packing in self._packings.items():
            packing.pack(fields[name].view(np.uint8).reshape(*raw.shape[:3], packing.plane_bytes), raw)
        return raw.reshape(rows, self.row_bytes(cols))

    @functools.cached_property
    def _packings(self) -> dict[str, Packing]:
        return {name: Packing(moves) for name, moves in self.fields.items()}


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


def whole_bytes(at: int, count: int) -> list[Move]:
    return [Move(0, at, count)]


def at_bits(starts: Iterable[int], *, bits: int) -> list[Move]:
    """A field of up to 8 bits at each of these bits of the block, counted from the first byte's lowest."""
    moves = []
    for index, start in enumerate(starts):
        byte, shift = divmod(start, 8)
        fitting = min(bits, 8 - shift)
        moves.append(Move(index, byte, 1, fitting, packed_shift=shift))
        if fitting < bits:
            moves.append(Move(index, byte + 1, 1, bits - fitting, plane_shift=fitting))
    return moves


def signed_bytes(at: int, count: int) -> list[Move]:
    """Two's complement bytes, which Planes holds with an offset of 128."""
    return [Move(0, at, count, flip=0x80)]
