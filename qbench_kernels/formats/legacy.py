"""Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: blocks of 32 weights with an fp16 scale, and in the _1s a min."""

from __future__ import annotations

import numpy as np

from qbench_kernels.formats.encoders import searching
from qbench_kernels.formats.format import Format, half, interleaved, signed_bytes
from qbench_kernels.formats.search.values import Span
from qbench_kernels.planes import Levels, Planes, Scheme

_round = searching("rounding.round_to_extremes")


def _encode(weights: np.ndarray, importance: np.ndarray | None, planes: Planes) -> None:
    if importance is None:
        _round(weights, planes)
    else:
        search = searching("affine.encode" if planes.scheme.min_sign else "symmetric.encode")
        search(weights, importance, planes)


def _encode_q8_0(weights: np.ndarray, importance: np.ndarray | None, planes: Planes) -> None:
    """Importance is ignored, as in GGML."""
    _round(weights, planes, balanced=True)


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
        encoder=_encode_q8_0,
        # GGML's kernels negate codes, which overflows at -128.
        limited_grid=lambda: Span(np.float32(-127), np.float32(127), lowest_code=np.float32(1)),
    ),
)
