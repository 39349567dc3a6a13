"""IQ1_S to IQ3_S: blocks of 256 weights picked from codebooks, under odd group scales.

Planes has a code for each weight, so these widen: to the fewest bits that tell a group's values apart.
"""

from __future__ import annotations

import functools

import numpy as np

from qbench_kernels.bitfields import Move
from qbench_kernels.formats.codebook import Grid, Mirrored, Signed
from qbench_kernels.formats.encoders import searching
from qbench_kernels.formats.format import Format, at_bits, half, interleaved, whole_bytes
from qbench_kernels.planes import Levels, Planes, Scheme


def _odd(count: int) -> tuple[int, ...]:
    return tuple(range(1, 2 * count, 2))


def _with_sign(values: tuple[int, ...]) -> Levels:
    return Levels(len(values).bit_length(), table=(*values, *(-value for value in values)))


def _packed(at: int, count: int, *, bits: int) -> list[Move]:
    """Fields that follow one another from byte `at` on."""
    return interleaved(at, count, bits=bits, run=1)


def _in_words(at: int, words: int, *, every: int, fields: int, bits: int) -> list[Move]:
    """Words that start each `every` bytes from byte `at` on, and that each open with some fields."""
    starts = (8 * (at + word * every) + field * bits for word in range(words) for field in range(fields))
    return at_bits(starts, bits=bits)


def _top_nibbles(at: int, *, every: int) -> list[Move]:
    return at_bits(range(8 * at + 4, 8 * (at + 8 * every), 8 * every), bits=4)


def _format(
    name: str,
    *,
    type_id: int,
    block_bytes: int,
    scheme: Scheme,
    fields: dict[str, list[Move]],
    codec: Signed | Mirrored,
) -> Format:
    book = functools.cache(lambda: codec.codebook(scheme.codes))

    def encode(weights: np.ndarray, importance: np.ndarray | None, planes: Planes) -> None:
        searching("vector.encode")(weights, importance, planes, book=book())

    return Format(name, type_id, 256, block_bytes, scheme, fields, encode, codec, limited_grid=book)


_ODD_SCALES = Levels(4, table=_odd(16))
_IQ1_GRID = Grid("IQ1_S", 2)
# A table's zeros stand for codes that never occur.
_IQ2_CODES = _with_sign((8, 25, 43, 0))
# In eighths, IQ1's values are -8, 0 and 8, all shifted up or down by one.
_IQ1_UP, _IQ1_DOWN = (-7, 1, 9, 0), (-9, -1, 7, 0)

FORMATS = (
    _format(
        "iq1_s",
        type_id=19,
        block_bytes=50,
        # A whole group is shifted alike, and a shift down is a shift up in a mirror. So the sign goes
        # into the group's scale, which saves a bit for each weight.
        scheme=Scheme(256, Levels(2, table=_IQ1_UP), 32, group_scales=_with_sign(_odd(8)), exponent=-3),
        fields={
            "block_scales": half(0),
            "index": whole_bytes(2, 32),
            "index_high": _in_words(34, 8, every=2, fields=4, bits=3),
            "group_scales": _top_nibbles(35, every=2),
        },
        codec=Mirrored(_IQ1_GRID),
    ),
    _format(
        "iq1_m",
        type_id=29,
        block_bytes=56,
        scheme=Scheme(
            256, Levels(3, table=_IQ1_UP + _IQ1_DOWN), 16, group_scales=Levels(3, table=_odd(8)), exponent=-3
        ),
        fields={
            "index": whole_bytes(0, 32),
            "index_high": at_bits(range(8 * 32, 8 * 48, 4), bits=3),
            "signs": at_bits(range(8 * 32 + 3, 8 * 48, 4), bits=1),
            "group_scales": _in_words(48, 4, every=2, fields=4, bits=3),
            # Each of those four words ends in a nibble of the fp16 scale.
            "block_scales": [Move(i // 2, 49 + 2 * i, 1, 4, 4 * (i % 2), packed_shift=4) for i in range(4)],
        },
        codec=Signed(_IQ1_GRID, sign_bits=1),
    ),
    _format(
        "iq2_xxs",
        type_id=16,
        block_bytes=66,
        scheme=Scheme(256, _IQ2_CODES, 32, group_scales=_ODD_SCALES, exponent=-3),
        fields={
            "block_scales": half(0),
            "index": [Move(4 * group, 2 + 8 * group, 4) for group in range(8)],
            "signs": _in_words(6, 8, every=8, fields=4, bits=7),
            "group_scales": _top_nibbles(9, every=8),
        },
        codec=Signed(Grid("IQ2_XXS", 2), sign_bits=7),
    ),
    _format(
        "iq2_xs",
        type_id=17,
        block_bytes=74,
        scheme=Scheme(256, _IQ2_CODES, 16, group_scales=_ODD_SCALES, exponent=-3),
        fields={
            "block_scales": half(0),
            "index": at_bits(range(8 * 2, 8 * 66, 16), bits=8),
            "index_high": at_bits(range(8 * 3, 8 * 66, 16), bits=1),
            "signs": at_bits(range(8 * 3 + 1, 8 * 66, 16), bits=7),
            "group_scales": _packed(66, 16, bits=4),
        },
        codec=Signed(Grid("IQ2_XS", 2), sign_bits=7),
    ),
    _format(
        "iq2_s",
        type_id=22,
        block_bytes=82,
        scheme=Scheme(256, _IQ2_CODES, 16, group_scales=_ODD_SCALES, exponent=-3),
        fields={
            "block_scales": half(0),
            "index": whole_bytes(2, 32),
            "signs": whole_bytes(34, 32),
            "index_high": _packed(66, 32, bits=2),
            "group_scales": _packed(74, 16, bits=4),
        },
        codec=Signed(Grid("IQ2_S", 2), sign_bits=8),
    ),
    _format(
        "iq3_xxs",
        type_id=18,
        block_bytes=98,
        # Half of GGML's values, so that twice as many products fit in an int16.
        scheme=Scheme(
            256, _with_sign((2, 6, 10, 14, 18, 22, 26, 31)), 32, group_scales=_ODD_SCALES, exponent=-1
        ),
        fields={
            "block_scales": half(0),
            "index": whole_bytes(2, 64),
            "signs": _in_words(66, 8, every=4, fields=4, bits=7),
            "group_scales": _top_nibbles(69, every=4),
        },
        codec=Signed(Grid("IQ3_XXS", 3), sign_bits=7),
    ),
    _format(
        "iq3_s",
        type_id=21,
        block_bytes=110,
        scheme=Scheme(256, _with_sign(_odd(8)), 32, group_scales=_ODD_SCALES),
        fields={
            "block_scales": half(0),
            "index": whole_bytes(2, 64),
            "index_high": _packed(66, 64, bits=1),
            "signs": whole_bytes(74, 32),
            "group_scales": _packed(106, 8, bits=4),
        },
        codec=Signed(Grid("IQ3_S", 3), sign_bits=8),
    ),
)
