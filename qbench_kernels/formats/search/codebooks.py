"""Codebooks, whose entries give four or eight codes at once, and the exact search for the nearest.

An entry has two halves, its head and its tail, and a half has at most 81 patterns of ranks. The
search works out each pattern's error once. After that, an entry costs one load and one minimum.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qbench_kernels.formats.search.lanes import (
    Lanes,
    Tile,
    advance,
    floor,
    fma,
    magnitude,
    minimum,
    new_tile,
    splat,
    tag_of,
    tagged,
    where,
)
from qbench_kernels.jit import device_function

VECTOR = 8  # the weights that are chosen together
_PATTERNS = 3**4
_TABLES = 4 * _PATTERNS  # a head's and a tail's errors, and both again with one sign wrong
_FAN = 8
_LEAST_ERROR = 1e-30  # a tagged zero would be subnormal, which is slow


class Codebook(NamedTuple):
    """A pattern is a number whose digits are ranks, the first weight's lowest."""

    levels: np.ndarray  # float32, the value of each rank
    fans: np.ndarray  # uint8 (count, 1 + _FAN): a head, then tails that make an entry with it
    width: int  # of an entry
    sign_code: int  # what a minus sign, or the shift, adds to a code
    signed: bool  # whether each weight has a sign; if not, a negative group scale mirrors the ranks
    even_signs: bool  # whether a vector's count of minus signs must be even
    shift: float  # what a whole vector may add to its levels, or zero


def new_codebook(
    ranks: np.ndarray, levels: tuple[int, ...], *, sign_code: int = 0, sign_bits: int = 0, shift: int = 0
) -> Codebook:
    """From the (entries, width) ranks. A vector stores `sign_bits` of its weights' signs."""
    width = ranks.shape[1]
    heads, tails = (ranks.reshape(-1, 2, width // 2) @ len(levels) ** np.arange(width // 2)).T
    fans = []
    for head in np.unique(heads):
        own = tails[heads == head]
        fans += [(head, *np.resize(own[start : start + _FAN], _FAN)) for start in range(0, len(own), _FAN)]
    arrays = np.array(levels, np.float32), np.array(fans, np.uint8)
    return Codebook(*arrays, width, sign_code, sign_bits > 0, sign_bits == VECTOR - 1, float(shift))


@device_function
def _tabulate(book: Codebook, x: Tile, w: Tile, odd: Lanes, errors: Tile, flipped: Tile) -> None:
    """Each pattern's error on half an entry, and in `flipped` its least with one sign wrong where `odd`."""
    errors[0], flipped[0], count = splat(_LEAST_ERROR), splat(np.inf), 1
    for i in range(book.width // 2):
        for rank in range(len(book.levels) - 1, -1, -1):  # downwards, since rank 0 overwrites its source
            miss, start = x[i] - book.levels[rank], rank * count
            error = w[i] * miss * miss
            if book.even_signs:
                wrong = fma(odd * w[i] * x[i], 4 * book.levels[rank], error)
                for known in range(count):
                    least = minimum(flipped[known] + error, errors[known] + wrong)
                    flipped[start + known] = tagged(least, start + known)
            for known in range(count):
                errors[start + known] = tagged(errors[known] + error, start + known)
        count *= len(book.levels)


@device_function
def _scan(fans: np.ndarray, heads: Tile, tails: Tile) -> tuple[Lanes, Lanes, Lanes]:
    """The least error of any entry, and that entry's head and tail."""
    least, best_head, best_tail = splat(np.inf), heads[fans[0, 0]], tails[fans[0, 1]]
    for fan in range(len(fans)):
        head, tail = heads[fans[fan, 0]], tails[fans[fan, 1]]
        for other in range(2, 1 + _FAN):
            tail = minimum(tail, tails[fans[fan, other]])
        error = head + tail
        better = error < least
        best_head, best_tail = where(better, head, best_head), where(better, tail, best_tail)
        least = minimum(error, least)
    return least, tag_of(best_head), tag_of(best_tail)


@device_function
def _nearest_ranks(book: Codebook, x: Tile, w: Tile, odd: Lanes) -> tuple[Lanes, Lanes]:
    """The least error of a vector without its signs, and its pattern."""
    tables = new_tile(_TABLES)
    # For each of two entries: with every sign right, with one wrong in the head, and in the tail.
    errors, patterns = new_tile(6), new_tile(6)
    errors[3], patterns[3] = splat(0.0), splat(0.0)
    entries, half = VECTOR // book.width, book.width // 2
    first, end = (1, 3) if book.even_signs else (0, 1)
    per_half, place = len(book.levels) ** half, 1
    for entry in range(entries):
        for side in range(2):
            start, table = (2 * entry + side) * half, advance(tables, side * _PATTERNS)
            _tabulate(book, advance(x, start), advance(w, start), odd, table, advance(table, 2 * _PATTERNS))
        for flip in range(first if entries == 1 else 0, end):
            heads = advance(tables, (2 if flip == 1 else 0) * _PATTERNS)
            tails = advance(tables, (3 if flip == 2 else 1) * _PATTERNS)
            errors[3 * entry + flip], head, tail = _scan(book.fans, heads, tails)
            patterns[3 * entry + flip] = fma(tail, per_half, head) * place
        place *= per_half * per_half
    least, best = splat(np.inf), patterns[first] + patterns[3]
    for entry in range(entries):
        for flip in range(first, end):
            own, other = 3 * entry + flip, 3 - 3 * entry
            error = errors[own] + errors[other]
            best, least = where(error < least, patterns[own] + patterns[other], best), minimum(error, least)
    return least, best


@device_function
def _give_signs(book: Codebook, x: Tile, w: Tile, odd: Lanes, values: Tile, codes: Tile) -> None:
    """Each value gets its weight's sign, but where `odd`, the one that it costs least gets the other."""
    least, cheapest = splat(np.inf), splat(0.0)
    for i in range(VECTOR):
        cost = w[i] * magnitude(x[i]) * values[i]
        cheapest, least = where(cost < least, i, cheapest), minimum(cost, least)
    for i in range(VECTOR):
        flip = where(magnitude(cheapest - i) < 0.5, odd, 0.0)
        minus = where(x[i] < 0, 1.0 - flip, flip)
        values[i], codes[i] = values[i] * fma(minus, -2.0, 1.0), fma(minus, book.sign_code, codes[i])


@device_function
def nearest_vector(book: Codebook, x: Tile, w: Tile, group_scale: Lanes, values: Tile, codes: Tile) -> None:
    """The values and stored codes, of all that a vector can hold, with the least sum of w * (x - value)².

    `x` is in the units of the levels. Only the sign of `group_scale` counts. Whatever `x` and `w`
    hold, the choice is one that can be stored. Errors are told apart to about one part in 10,000.
    """
    count, plain = len(book.levels), new_tile(VECTOR)
    mirrored = group_scale < (-np.inf if book.signed else 0.0)
    odd = splat(0.0)
    for i in range(VECTOR if book.even_signs else 0):
        odd = where(x[i] < 0, 1.0 - odd, odd)
    least, pattern, shifted = splat(np.inf), splat(0.0), splat(0.0)
    for option in range(2 if book.shift else 1):
        for i in range(VECTOR):
            value = magnitude(x[i]) if book.signed else x[i] - option * book.shift
            plain[i] = where(mirrored, book.levels[0] + book.levels[count - 1] - value, value)
        error, found = _nearest_ranks(book, plain, w, odd)
        better = error < least
        pattern = where(better, found, pattern) if option else found
        shifted, least = where(better, option, shifted), minimum(error, least)
    for i in range(VECTOR):
        rest = floor(pattern / count)
        rank, pattern = fma(rest, -count, pattern), rest
        rank, value = where(mirrored, count - 1 - rank, rank), splat(book.levels[0])
        for above in range(1, count):
            value = where(rank < above, value, book.levels[above])
        values[i], codes[i] = fma(shifted, book.shift, value), fma(shifted, book.sign_code, rank)
    if book.signed:
        _give_signs(book, x, w, odd, values, codes)
