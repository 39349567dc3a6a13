"""How weights lie in memory for the CPU kernels: as many bits as in GGUF, in another order.

Rows are grouped into panels, one row to each 32-bit lane of a vector. A panel is one linear stream
of block records: the group scales and mins, the codes strip by strip, then the scale and the min.
Four consecutive small integers of a row (a quad) always share a lane, one to a byte.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from qbench_kernels.bitfields import Move, Packing
from qbench_kernels.planes import FORMATS_OF, Planes, Scheme


@dataclass(frozen=True)
class Piece:
    """`bits` bits of each byte of a quad, from its bit `low` up, stored at `shift` in vector `word`."""

    word: int
    shift: int
    bits: int
    low: int = 0


@functools.cache
def place(widths: tuple[int, ...]) -> tuple[tuple[Piece, ...], ...]:
    """Each quad's pieces, when quads of these widths share the fewest vectors.

    Whole quads go first, since a mask and at most one shift unpack them. The rest fill the gaps.
    """
    used = [0] * -(-sum(widths) // 8)
    pieces: list[list[Piece]] = [[] for _ in widths]
    for quad, width in enumerate(widths):
        word = next((word for word, taken in enumerate(used) if taken + width <= 8), None)
        if word is not None:
            pieces[quad].append(Piece(word, used[word], width))
            used[word] += width
    for quad, width in enumerate(widths):
        low = sum(piece.bits for piece in pieces[quad])
        for word in range(len(used)):
            if bits := min(width - low, 8 - used[word]):
                pieces[quad].append(Piece(word, used[word], bits, low))
                used[word] += bits
                low += bits
    return tuple(map(tuple, pieces))


@dataclass(frozen=True)
class Layout:
    scheme: Scheme
    lanes: int

    @property
    def label(self) -> str:
        return "_".join(FORMATS_OF.get(self.scheme, ()))

    @property
    def strip_size(self) -> int:
        """Columns in a strip, which is what a kernel unrolls."""
        return min(32, self.scheme.block_size)

    @property
    def strips(self) -> int:
        return self.scheme.block_size // self.strip_size

    @property
    def code_pieces(self) -> tuple[tuple[Piece, ...], ...]:
        return place((self.scheme.codes.bits,) * (self.strip_size // 4))

    @functools.cached_property
    def group_pieces(self) -> dict[str, tuple[tuple[Piece, ...], ...]]:
        """The quads of the group scales and of the group mins, which share the record's first vectors."""
        planes = {"group_scales": self.scheme.group_scales, "group_mins": self.scheme.group_mins}
        widths = {name: levels.bits for name, levels in planes.items() if levels}
        if widths and self.scheme.groups % 4:
            raise ValueError("group scales and mins come four at a time")
        quads = self.scheme.groups // 4
        placed = place(tuple(width for width in widths.values() for _ in range(quads)))
        return {name: placed[index * quads : (index + 1) * quads] for index, name in enumerate(widths)}

    @functools.cached_property
    def codes_at(self) -> int:
        words = {piece.word for quads in self.group_pieces.values() for quad in quads for piece in quad}
        return len(words) * 4 * self.lanes

    @functools.cached_property
    def strip_bytes(self) -> int:
        return len({piece.word for quad in self.code_pieces for piece in quad}) * 4 * self.lanes

    @property
    def scale_at(self) -> int:
        return self.codes_at + self.strips * self.strip_bytes

    @property
    def min_at(self) -> int:
        return self.scale_at + self.lanes * self.scheme.scale_type.dtype.itemsize

    @functools.cached_property
    def record_bytes(self) -> int:
        return self.min_at + (self.min_at - self.scale_at) * abs(self.scheme.min_sign)

    def pack(self, planes: Planes, panels: np.ndarray) -> None:
        """Fill zeroed (panels, blocks, record bytes). Rows of zeros fill the last panel."""
        if missing := -planes.shape[0] % self.lanes:
            padding = ((0, missing), (0, 0), (0, 0))
            planes = Planes(
                self.scheme, {name: np.pad(each, padding) for name, each in planes.arrays.items()}
            )
        for name, packing in self._packings.items():
            packing.pack(*self._sides(name, planes, panels))

    def unpack(self, panels: np.ndarray) -> Planes:
        planes = Planes.zeros(self.scheme, len(panels) * self.lanes, panels.shape[1] * self.scheme.block_size)
        for name, packing in self._packings.items():
            packing.unpack(*reversed(self._sides(name, planes, panels)))
        return planes

    def _sides(self, name: str, planes: Planes, panels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A plane and the panels, both indexed by panel, lane and block."""
        shape = (len(panels), self.lanes, panels.shape[1])
        lane_bytes = planes[name].itemsize if name.startswith("block_") else 4
        strides = (panels.strides[0], lane_bytes, panels.strides[1], 1)
        return planes[name].view(np.uint8).reshape(*shape, -1), np.ndarray(
            (*shape, 1), np.uint8, panels, 0, strides
        )

    @functools.cached_property
    def _packings(self) -> dict[str, Packing]:
        return {name: Packing(plane_moves) for name, plane_moves in self.moves.items()}

    @functools.cached_property
    def moves(self) -> dict[str, list[Move]]:
        """Where each plane's bits lie in a record, for the first lane. A move is as wide as its lane."""

        def quad_moves(quads: tuple[tuple[Piece, ...], ...], plane_at: int, record_at: int) -> list[Move]:
            return [
                Move(plane_at + 4 * index, record_at + 4 * self.lanes * p.word, 4, p.bits, p.low, p.shift)
                for index, quad in enumerate(quads)
                for p in quad
            ]

        moves = {name: quad_moves(quads, 0, 0) for name, quads in self.group_pieces.items()}
        moves["codes"] = [
            move
            for strip in range(self.strips)
            for move in quad_moves(
                self.code_pieces, strip * self.strip_size, self.codes_at + strip * self.strip_bytes
            )
        ]
        scale_bytes = self.scheme.scale_type.dtype.itemsize
        moves["block_scales"] = [Move(0, self.scale_at, scale_bytes)]
        if self.scheme.min_sign:
            moves["block_mins"] = [Move(0, self.min_at, scale_bytes)]
        return moves
