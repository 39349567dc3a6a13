"""MXFP4 and NVFP4: 4-bit floats (E2M1), under a power of two for each 32 or an 8-bit float for each 16."""

from __future__ import annotations

from qbench_kernels.formats.encoders import searching
from qbench_kernels.formats.format import Format, interleaved, whole_bytes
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
        fields={"block_scales": whole_bytes(0, 1), "codes": interleaved(1, 32, bits=4, run=16)},
        encoder=searching("power_of_two.encode"),
    ),
    Format(
        "nvfp4",
        type_id=40,
        block_size=64,
        block_bytes=36,
        # No factor is shared by the 64, so Planes sees four blocks.
        scheme=Scheme(16, _E2M1, 16, scale_type=ScaleType.UE4M3, exponent=-1),
        fields={"block_scales": whole_bytes(0, 4), "codes": interleaved(4, 64, bits=4, run=8)},
        encoder=searching("small_float.encode"),
    ),
)
