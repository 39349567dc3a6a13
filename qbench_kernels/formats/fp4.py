"""MXFP4: 4-bit floats (E2M1), 32 to a block, under a scale that is a power of two."""

from __future__ import annotations

from qbench_kernels.bitfields import Move
from qbench_kernels.formats.format import Format, interleaved
from qbench_kernels.formats.search import power_of_two
from qbench_kernels.planes import Levels, ScaleType, Scheme

# E2M1's values are doubled to make them integers; the scheme's exponent halves them again.
_E2M1 = Levels(4, table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))

FORMATS = (
    Format(
        "mxfp4",
        type_id=39,
        block_size=32,
        block_bytes=17,
        scheme=Scheme(32, _E2M1, scale_type=ScaleType.E8M0, exponent=-1),
        fields={"block_scales": [Move(0, 0, 1)], "codes": interleaved(1, 32, bits=4, run=16)},
        encoder=power_of_two.encode,
    ),
)
