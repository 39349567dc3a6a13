"""Q2_K to Q6_K: blocks of 256 weights, whose groups have small integer scales and perhaps mins."""

from __future__ import annotations

from qbench_kernels.bitfields import Move
from qbench_kernels.formats.encoders import searching
from qbench_kernels.formats.format import Format, half, interleaved, signed_bytes
from qbench_kernels.planes import Levels, Scheme


def _six_bit_fields(at: int, nibble_shift: int) -> list[Move]:
    """Eight scales or mins of Q4_K and Q5_K: four in whole, four split over spare bits and nibbles."""
    return [
        Move(0, at, 4, bits=6),
        Move(4, 12, 4, bits=4, packed_shift=nibble_shift),
        Move(4, at, 4, bits=2, plane_shift=4, packed_shift=6),
    ]


_Q4_K_HEADER = {
    "block_scales": half(0),
    "block_mins": half(2),
    "group_scales": _six_bit_fields(4, nibble_shift=0),
    "group_mins": _six_bit_fields(8, nibble_shift=4),
}

FORMATS = (
    Format(
        "q2_k",
        type_id=10,
        block_size=256,
        block_bytes=84,
        scheme=Scheme(256, Levels(2), 16, group_scales=Levels(4), group_mins=Levels(4), min_sign=-1),
        fields={
            "group_scales": [Move(0, 0, 16, bits=4)],
            "group_mins": [Move(0, 0, 16, bits=4, packed_shift=4)],
            "codes": interleaved(16, 256, bits=2, run=32),
            "block_scales": half(80),
            "block_mins": half(82),
        },
        encoder=searching("affine.encode"),
    ),
    Format(
        "q3_k",
        type_id=11,
        block_size=256,
        block_bytes=110,
        scheme=Scheme(256, Levels(3, offset=4), 16, group_scales=Levels(6, offset=32)),
        fields={
            "codes": interleaved(32, 256, bits=2, run=32) + interleaved(0, 256, bits=1, run=32, low_bits=2),
            "group_scales": interleaved(96, 16, bits=4, run=8)
            + interleaved(104, 16, bits=2, run=4, low_bits=4),
            "block_scales": half(108),
        },
        encoder=searching("symmetric.encode"),
    ),
    Format(
        "q4_k",
        type_id=12,
        block_size=256,
        block_bytes=144,
        scheme=Scheme(256, Levels(4), 32, group_scales=Levels(6), group_mins=Levels(6), min_sign=-1),
        fields={**_Q4_K_HEADER, "codes": interleaved(16, 256, bits=4, run=32)},
        encoder=searching("affine.encode"),
    ),
    Format(
        "q5_k",
        type_id=13,
        block_size=256,
        block_bytes=176,
        scheme=Scheme(256, Levels(5), 32, group_scales=Levels(6), group_mins=Levels(6), min_sign=-1),
        fields={
            **_Q4_K_HEADER,
            "codes": interleaved(48, 256, bits=4, run=32) + interleaved(16, 256, bits=1, run=32, low_bits=4),
        },
        encoder=searching("affine.encode"),
    ),
    Format(
        "q6_k",
        type_id=14,
        block_size=256,
        block_bytes=210,
        scheme=Scheme(256, Levels(6, offset=32), 16, group_scales=Levels(8, offset=128)),
        fields={
            "codes": interleaved(0, 256, bits=4, run=64) + interleaved(128, 256, bits=2, run=32, low_bits=4),
            "group_scales": signed_bytes(192, 16),
            "block_scales": half(208),
        },
        encoder=searching("symmetric.encode"),
    ),
)
