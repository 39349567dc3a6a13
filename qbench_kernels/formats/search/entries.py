"""A codebook's entries, arranged for the search in `codebooks.py`.

Formats import this, so it must not import Numba.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

VECTOR = 8  # the weights that are chosen together
QUARTERS = 9  # the patterns of a quarter: two ranks of three, or one of eight
HALVES = QUARTERS**2
SLOTS = 336  # a half's patterns, then the shared minima
FAN = 4
_LEAST_SHARING = 3  # a minimum that fewer heads need is cheaper to repeat than to store


class Codebook(NamedTuple):
    """A pattern is a number whose digits are ranks, the first weight's lowest."""

    levels: np.ndarray  # float32, the value of each rank; evenly spaced, but for the last
    quarters: np.ndarray  # float32 (QUARTERS, 2): the first and the last level of each pattern
    pairs: np.ndarray  # uint16 (count, 2): the two slots whose minimum fills each slot after the tails'
    fans: np.ndarray  # uint16 (count, 1 + FAN): a head, then slots whose tails make an entry with it
    typical: float  # the root mean square of the entries' levels
    width: int  # of an entry
    sign_code: int  # what a minus sign, or the shift, adds to a code
    signed: bool  # whether each weight has a sign; if not, a negative group scale mirrors the ranks
    even_signs: bool  # whether a vector's count of minus signs must be even
    shift: float  # what a whole vector may add to its levels, or zero


def new_codebook(
    ranks: np.ndarray, levels: tuple[int, ...], *, sign_code: int = 0, sign_bits: int = 0, shift: int = 0
) -> Codebook:
    """From the (entries, width) ranks. A vector stores `sign_bits` of its weights' signs."""
    width, count, values = ranks.shape[1], len(levels), np.array(levels, np.float32)
    quarters = values[np.arange(QUARTERS)[:, None] // [1, count ** (width // 4 - 1)] % count]
    heads, tails = (ranks.reshape(-1, 2, width // 2) @ count ** np.arange(width // 2)).T
    needs = np.zeros((SLOTS, HALVES), np.int32)
    needs[tails, heads] = 1
    pairs = _share_minima(needs)
    fans = []
    for head, slots in enumerate(map(np.flatnonzero, needs.T)):
        fans += [(head, *np.resize(slots[start : start + FAN], FAN)) for start in range(0, len(slots), FAN)]
    arrays = values, quarters, np.array(pairs, np.uint16), np.array(fans, np.uint16)
    typical = float(np.sqrt(np.square(values[ranks]).mean()))
    return Codebook(*arrays, typical, width, sign_code, sign_bits > 0, sign_bits == VECTOR - 1, float(shift))


def _share_minima(needs: np.ndarray) -> list[tuple[int, int]]:
    """Give the two slots that most heads need a slot for their minimum, and so on. Updates (slots, heads)."""
    pairs, together = [], np.tril(needs @ needs.T, -1)
    for new in range(HALVES, SLOTS):
        first, second = divmod(int(together.argmax()), SLOTS)
        if together[first, second] < _LEAST_SHARING:
            break
        pairs.append((first, second))
        needs[new] = needs[first] & needs[second]
        needs[[first, second]] -= needs[new]
        for slot in (first, second, new):
            counts = needs @ needs[slot]
            together[slot, :slot], together[slot + 1 :, slot] = counts[:slot], counts[slot + 1 :]
    return pairs
