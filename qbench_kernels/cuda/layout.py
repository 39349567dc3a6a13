"""Where each bit of a matrix lies in device memory.

A *unit* is 32 consecutive weights of a row, and is what one GPU thread decodes. A *panel* is four
rows. It holds the 32-bit words of their codes, in *chunks* of up to four units, and then each factor:

  words[chunk][word][unit][row], block_scales[block][byte][row], ..., group_mins[unit][byte][row]

So whatever the format, a thread reads its four rows in one aligned load, its neighbours read the next
addresses, and a step of the tensor-core kernel reads one chunk. Factors are read by the byte, since
Triton shapes its tensor-core operands after the narrowest load: this way they are the same for all formats.

A kernel wants each code in a *lane* of 1, 2, 4 or 8 bits. Other widths are stored as *parts* of those
sizes (five bits as four and one), which a few operations on whole words put together again.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from qbench_kernels.planes import Levels, Scheme

UNIT = 32
PANEL_ROWS = 4
CHUNK_UNITS = 4
TABLE_OFFSET = 128  # a table holds its values plus this, so that they are unsigned

_VECTOR_BYTES = 16
_LINE_BYTES = 128
_MOST_PADDING = 1 / 64


@dataclass(frozen=True)
class Meaning:
    """A stored integer stands for `step * (n - centre) + remainder`, with n itself or its table entry."""

    bits: int  # of n
    step: int = 1
    centre: int = 0
    remainder: int = 0
    table: tuple[int, ...] = ()  # four entries to a word


@dataclass(frozen=True)
class Factor:
    """One plane of scales or mins: a record of `count` fields for every `units` units of a row."""

    at: int = 0  # in bytes, from the start of the panel
    record_bytes: int = 0  # none if the format lacks this factor
    units: int = 1
    count: int = 1
    bits: int = 0
    meaning: Meaning = Meaning(0)  # of a group's factor


@dataclass(frozen=True)
class Layout:
    """All that a kernel is compiled for. Kernels are cached under its repr, so it has only plain fields."""

    cols: int
    units: int
    chunk_units: int  # fewer than CHUNK_UNITS if that would need padding
    panel_bytes: int
    words: int  # of codes, in a unit
    lane_bits: int
    # Each part's width and lowest bit. A part of b bits fills b words, so that is its first word too.
    parts: tuple[tuple[int, int], ...]
    codes: Meaning
    groups: int  # in a unit
    block_scales: Factor
    block_mins: Factor
    group_scales: Factor
    group_mins: Factor
    scale_type: str
    exponent: int
    min_sign: int


@functools.cache
def layout_of(scheme: Scheme, cols: int) -> Layout:
    units, bits, codes = -(-cols // UNIT), scheme.codes.bits, _meaning(scheme.codes)
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    parts = tuple(zip(widths, itertools.accumulate(widths, initial=0), strict=False))

    size, factors = bits * units * PANEL_ROWS * 4, {}
    for name in ("block_scales", "block_mins", "group_scales", "group_mins"):
        factor = factors[name] = _factor(scheme, name, size)
        size += _round_up(-(-units // factor.units) * PANEL_ROWS * factor.record_bytes, _VECTOR_BYTES)
    if size * _MOST_PADDING >= _LINE_BYTES:
        size = _round_up(size, _LINE_BYTES)
    return Layout(
        cols=cols,
        units=units,
        chunk_units=math.gcd(units, CHUNK_UNITS),
        panel_bytes=size,
        words=bits,
        lane_bits=4 if codes.table else _power_of_two(bits),
        parts=parts,
        codes=codes,
        groups=UNIT // scheme.group_size,
        scale_type=scheme.scale_type.name,
        exponent=scheme.exponent,
        min_sign=scheme.min_sign,
        **factors,
    )


def code_bits(layout: Layout, part: tuple[int, int]) -> list[int]:
    """For each weight of a unit, the bit of the unit's words at which this part of its code starts.

    Neighbouring weights end up 16 bits apart in one word, so that one mask makes a pair of 16-bit floats.
    """
    (bits, first_word), lane_bits = part, layout.lane_bits
    lanes = 32 // lane_bits
    run = 4 if layout.codes.table else lanes  # a table turns four lanes into a word of bytes
    found = []
    for weight in range(UNIT):
        word, index = divmod(weight, lanes)
        lane = index // run * run + index % 2 * (run // 2) + index % run // 2
        stored_word, layer = divmod(word, lane_bits // bits)
        found.append(32 * (first_word + stored_word) + lane * lane_bits + layer * bits)
    return found


def _factor(scheme: Scheme, name: str, at: int) -> Factor:
    if name not in scheme.plane_shapes:
        return Factor()
    if name.startswith("block"):
        span, bits, meaning = scheme.block_size, 8 * scheme.scale_type.dtype.itemsize, Meaning(0)
    else:
        levels = getattr(scheme, name)
        span, bits, meaning = scheme.group_size, levels.bits, _meaning(levels)
    count = max(1, UNIT // span)
    return Factor(at, -(-count * bits // 8), max(1, span // UNIT), count, bits, meaning)


def _meaning(levels: Levels) -> Meaning:
    """Evenly spaced values need no table, even if they came as one."""
    values = levels.values
    step = values[1] - values[0]
    if step and all(value == values[0] + step * n for n, value in enumerate(values)):
        centre = -(values[0] // step)
        if 0 <= centre <= len(values):
            return Meaning(levels.bits, step, centre, values[0] + step * centre)
    entries = bytes(value + TABLE_OFFSET for value in values).ljust(8, b"\0")
    table = tuple(int.from_bytes(entries[at : at + 4], "little") for at in range(0, len(entries), 4))
    return Meaning(8, centre=TABLE_OFFSET, table=table)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
