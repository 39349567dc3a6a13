"""IQ4_NL and IQ4_XS: 4-bit codes into one table whose steps widen away from zero."""

from __future__ import annotations

from qbench_kernels.formats.encoders import searching
from qbench_kernels.formats.format import Format, half, interleaved
from qbench_kernels.planes import Levels, Scheme

_CODES = Levels(4, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

FORMATS = (
    Format(
        "iq4_nl",
        type_id=20,
        block_size=32,
        block_bytes=18,
        scheme=Scheme(32, _CODES),
        fields={"block_scales": half(0), "codes": interleaved(2, 32, bits=4, run=16)},
        encoder=searching("symmetric.encode"),
    ),
    Format(
        "iq4_xs",
        type_id=23,
        block_size=256,
        block_bytes=136,
        scheme=Scheme(256, _CODES, 32, group_scales=Levels(6, offset=32)),
        fields={
            "block_scales": half(0),
            "group_scales": interleaved(4, 8, bits=4, run=1) + interleaved(2, 8, bits=2, run=1, low_bits=4),
            "codes": interleaved(8, 256, bits=4, run=16),
        },
        encoder=searching("symmetric.encode"),
    ),
)
