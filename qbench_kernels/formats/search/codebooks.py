"""Codebooks, whose entries give four or eight codes at once, and the exact search for the nearest.

An entry has two halves, its head and its tail, and a half has at most 81 patterns of ranks. The
search works out each pattern's error once. What is left is, for each head, the minimum over the tails
that go with it, and heads share most of that work.
"""

from __future__ import annotations

import numpy as np

from qbench_kernels.formats.search.entries import FAN, HALVES, QUARTERS, SLOTS, VECTOR, Codebook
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

_BOTH_QUARTERS = 2 * QUARTERS
_TABLES = 4 * SLOTS  # a head's and a tail's errors, and both again with one sign wrong
_LEAST_ERROR = 1e-30  # a tagged zero would be subnormal, which is slow


@device_function
def _tabulate(book: Codebook, x: Tile, w: Tile, odd: Lanes, errors: Tile, flipped: Tile) -> None:
    """Each pattern's error on half an entry, and in `flipped` its least with one sign wrong where `odd`."""
    right, wrong, size = new_tile(_BOTH_QUARTERS), new_tile(_BOTH_QUARTERS), book.width // 4
    for quarter in range(2):
        first, last = quarter * size, quarter * size + size - 1
        for pattern in range(QUARTERS):
            one, other = book.quarters[pattern, 0], book.quarters[pattern, 1]
            miss, other_miss = x[first] - one, (x[last] - other) * (size - 1)
            error = fma(w[first] * miss, miss, fma(w[last] * other_miss, other_miss, _LEAST_ERROR))
            flip = minimum(w[first] * x[first] * one, w[last] * x[last] * other)
            right[quarter * QUARTERS + pattern] = error
            wrong[quarter * QUARTERS + pattern] = fma(flip, 4.0 * odd, error)
    # Where a quarter has only eight patterns, each ninth result is overwritten by the next.
    count = len(book.levels) if size == 1 else QUARTERS
    for high in range(QUARTERS):
        start, high_right, high_wrong = high * count, right[QUARTERS + high], wrong[QUARTERS + high]
        for low in range(QUARTERS):
            errors[start + low] = tagged(right[low] + high_right, start + low)
        if book.even_signs:
            for low in range(QUARTERS):
                least = minimum(wrong[low] + high_right, right[low] + high_wrong)
                flipped[start + low] = tagged(least, start + low)


@device_function
def _scan(book: Codebook, heads: Tile, tails: Tile) -> tuple[Lanes, Lanes, Lanes]:
    """The least error of any entry, and that entry's head and tail."""
    pairs, fans = book.pairs, book.fans
    for pair in range(len(pairs)):
        tails[HALVES + pair] = minimum(tails[pairs[pair, 0]], tails[pairs[pair, 1]])
    least, best_head, best_tail = splat(np.inf), heads[fans[0, 0]], tails[fans[0, 1]]
    for fan in range(len(fans)):
        head, tail = heads[fans[fan, 0]], tails[fans[fan, 1]]
        for other in range(2, 1 + FAN):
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
    per_half, place = len(book.levels) ** 2 if half == 2 else HALVES, 1
    for entry in range(entries):
        for side in range(2):
            start, table = (2 * entry + side) * half, advance(tables, side * SLOTS)
            _tabulate(book, advance(x, start), advance(w, start), odd, table, advance(table, 2 * SLOTS))
        for flip in range(first if entries == 1 else 0, end):
            heads = advance(tables, (2 if flip == 1 else 0) * SLOTS)
            tails = advance(tables, (3 if flip == 2 else 1) * SLOTS)
            errors[3 * entry + flip], head, tail = _scan(book, heads, tails)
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
    lowest, highest = book.levels[0], book.levels[count - 1]
    mirrored = group_scale < (-np.inf if book.signed else 0.0)
    odd = splat(0.0)
    for i in range(VECTOR if book.even_signs else 0):
        odd = where(x[i] < 0, 1.0 - odd, odd)
    least, pattern, shifted = splat(np.inf), splat(0.0), splat(0.0)
    for option in range(2 if book.shift else 1):
        for i in range(VECTOR):
            value = magnitude(x[i]) if book.signed else x[i] - option * book.shift
            plain[i] = where(mirrored, lowest + highest - value, value)
        error, found = _nearest_ranks(book, plain, w, odd)
        better = error < least
        pattern = where(better, found, pattern) if option else found
        shifted, least = where(better, option, shifted), minimum(error, least)
    above, place = pattern, 1
    for i in range(VECTOR):
        place *= count
        digits, above = above, floor(pattern / place)
        rank = fma(above, -count, digits)
        rank = where(mirrored, count - 1 - rank, rank)
        value = where(rank < count - 1, fma(rank, book.levels[1] - lowest, lowest), highest)
        values[i], codes[i] = fma(shifted, book.shift, value), fma(shifted, book.sign_code, rank)
    if book.signed:
        _give_signs(book, x, w, odd, values, codes)
