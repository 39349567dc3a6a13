"""Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: blocks of 32 weights with an fp16 scale, and in the _1s a min."""

from __future__ import annotations

import numpy as np

from qbench_kernels.formats.format import Format, half, interleaved, signed_bytes
from qbench_kernels.planes import Levels, Planes, Scheme


def _encode(weights: np.ndarray, importance: np.ndarray | None, planes: Planes) -> None:
    levels, x = planes.scheme.codes, weights.reshape(planes["codes"].shape)
    top = (1 << levels.bits) - 1
    if planes.scheme.min_sign:
        low = x.min(-1, keepdims=True)
        planes["block_mins"].view(np.float16)[:] = low
        scale, x = (x.max(-1, keepdims=True) - low) / top, x - low
    else:
        peak = np.take_along_axis(x, abs(x).argmax(-1, keepdims=True), -1)
        scale = abs(peak) / 127 if levels.bits == 8 else peak / -levels.offset
    planes["block_scales"].view(np.float16)[:] = scale
    x = x * np.where(abs(scale) > 1e-30, 1 / scale, 0)
    if levels.bits == 8:
        x = np.trunc(x + np.copysign(np.float32(0.49999997), x))
    planes["codes"][:] = (x + (levels.offset + 0.5)).clip(0, top)


def _format(name: str, type_id: int, bits: int, *, has_min: bool) -> Format:
    """Scale, min if any, fifth bits if any, then nibbles."""
    fields = {"block_scales": half(0)} | ({"block_mins": half(2)} if has_min else {})
    header = 2 * len(fields)
    fifth_bits = interleaved(header, 32, bits=1, run=1, low_bits=4) if bits == 5 else []
    nibbles_at = header + 4 * (bits - 4)
    fields["codes"] = interleaved(nibbles_at, 32, bits=4, run=16) + fifth_bits
    scheme = Scheme(32, Levels(bits, offset=0 if has_min else 1 << (bits - 1)), min_sign=int(has_min))
    return Format(name, type_id, 32, nibbles_at + 16, scheme, fields, _encode)


FORMATS = (
    _format("q4_0", 2, 4, has_min=False),
    _format("q4_1", 3, 4, has_min=True),
    _format("q5_0", 6, 5, has_min=False),
    _format("q5_1", 7, 5, has_min=True),
    Format(
        "q8_0",
        type_id=8,
        block_size=32,
        block_bytes=34,
        scheme=Scheme(32, Levels(8, offset=128)),
        fields={"block_scales": half(0), "codes": signed_bytes(2, 32)},
        encoder=_encode,
    ),
)
