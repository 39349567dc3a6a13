"""The codecs of the IQ grid formats, where an index picks four or eight codes at once.

An index lies in the field "index", and its bits beyond eight in "index_high".
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from qbench_kernels.bitfields import spread, squeeze
from qbench_kernels.formats.format import Fields
from qbench_kernels.formats.search.entries import Codebook, new_codebook
from qbench_kernels.planes import Levels, Planes

_EVERY_BYTE = np.uint64(0x0101010101010101)


@dataclass(frozen=True)
class Grid:
    """One of GGML's codebooks. A word holds an entry: a byte for each value, with that value's rank."""

    name: str  # in the gguf package
    bits: int  # of a rank

    def words(self, fields: Fields) -> np.ndarray:
        """The entries that the fields name, eight ranks to a word."""
        indices = fields["index"]
        if "index_high" in fields:
            indices = fields["index_high"].astype(np.uint16) << 8 | indices
        return self._entries.take(indices).view(np.uint64)

    def indices(self, words: np.ndarray) -> Fields:
        """The way back. Bits above the ranks are ignored."""
        found = self._index_of.take(squeeze(words.view(self._entries.dtype), self.bits).astype(np.intp))
        return {"index": found.astype(np.uint8), "index_high": (found >> 8).astype(np.uint8)}

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """uint8 (entries, four or eight)."""
        from gguf import quants  # only on use, since it is slow to import

        source = getattr(quants, self.name)
        source.init_grid()
        return np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape)).astype(np.uint8)

    @functools.cached_property
    def _entries(self) -> np.ndarray:
        return self.ranks.view(f"u{self.ranks.shape[1]}").reshape(-1)

    @functools.cached_property
    def _index_of(self) -> np.ndarray:
        table = np.zeros(1 << self.bits * self._entries.itemsize, np.uint16)
        table[squeeze(self._entries, self.bits)] = np.arange(len(self._entries))
        return table


@dataclass(frozen=True)
class Signed:
    """A code is a rank with a sign bit above it. The field "signs" has `sign_bits` for each eight codes.

    Seven bits leave out the last sign, which makes the count of minus signs even. One serves all eight.
    """

    grid: Grid
    sign_bits: int

    def expand(self, fields: Fields) -> np.ndarray:
        return self.grid.words(fields) | self._sign_words.take(fields["signs"])

    def contract(self, planes: Planes) -> Fields:
        words = planes["codes"].view(np.uint64)
        signs = squeeze(words >> np.uint64(self.grid.bits), 1).astype(np.uint8)
        return self.grid.indices(words) | {"signs": signs}  # its moves take the bits that are stored

    def codebook(self, codes: Levels) -> Codebook:
        ranks, sign_code = self.grid.ranks, 1 << self.grid.bits
        levels = codes.values[: ranks.max() + 1]
        if self.sign_bits == 1:
            return new_codebook(ranks, levels, sign_code=sign_code, shift=codes.values[sign_code] - levels[0])
        return new_codebook(ranks, levels, sign_code=sign_code, sign_bits=self.sign_bits)

    @functools.cached_property
    def _sign_words(self) -> np.ndarray:
        all_eight = {
            1: [0, 0xFF],
            7: [signs | signs.bit_count() % 2 << 7 for signs in range(128)],
            8: list(range(256)),
        }
        return spread(np.array(all_eight[self.sign_bits]), 1) << np.uint64(self.grid.bits)


@dataclass(frozen=True)
class Mirrored:
    """Three ranks, which run backwards in a group of 32 whose 4-bit scale has its top bit set."""

    grid: Grid

    def expand(self, fields: Fields) -> np.ndarray:
        return self._mirror(self.grid.words(fields), fields["group_scales"])

    def contract(self, planes: Planes) -> Fields:
        return self.grid.indices(self._mirror(planes["codes"].view(np.uint64), planes["group_scales"]))

    def codebook(self, codes: Levels) -> Codebook:
        return new_codebook(self.grid.ranks, codes.values[:3])

    @staticmethod
    def _mirror(words: np.ndarray, group_scales: np.ndarray) -> np.ndarray:
        return np.where((group_scales >= 8).repeat(4, axis=-1), np.uint64(2) * _EVERY_BYTE - words, words)
