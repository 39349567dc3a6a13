"""Q1_0, Q2_0, TQ1_0 and TQ2_0: binary and ternary weights under one fp16 scale for each block."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qbench_kernels.bitfields import spread, squeeze
from qbench_kernels.formats.encoders import searching
from qbench_kernels.formats.format import Fields, Format, half, interleaved, whole_bytes
from qbench_kernels.formats.search.values import Span, factor_span
from qbench_kernels.planes import Levels, Planes, Scheme

_TERNARY = Levels(2, offset=1)  # the fourth code, 2, decodes too
_THREE_CODES = Span(np.float32(-1), np.float32(1))  # TQ2_0 has room for four, but GGML promises only these
_encode_ternary = searching("symmetric.encode_coarse", grid=_THREE_CODES)


@dataclass(frozen=True)
class _Consecutive:
    """Neighbouring codes share a byte. Moves would carry them one at a time."""

    bits: int

    def expand(self, fields: Fields) -> np.ndarray:
        return spread(fields["packed"], self.bits)

    def contract(self, planes: Planes) -> Fields:
        return {"packed": squeeze(planes["codes"].view(f"u{8 // self.bits}"), self.bits).astype(np.uint8)}


class _BaseThree:
    """A byte is a fraction of 256, whose first digits in base three are codes."""

    _RUNS = ((32, 5), (16, 5), (4, 4))  # bytes in a run, and digits in each; a digit of each comes in turn

    def expand(self, fields: Fields) -> np.ndarray:
        shifted, at = [], 0
        for size, digits in self._RUNS:
            run = fields["packed"][..., at : at + size]
            shifted += [run * np.uint8(3**digit) for digit in range(digits)]  # earlier digits overflow
            at += size
        fractions = np.concatenate(shifted, axis=-1)
        return (fractions > 256 // 3).view(np.uint8) + (fractions > 2 * 256 // 3).view(np.uint8)

    def contract(self, planes: Planes) -> Fields:
        numbers, at = [], 0
        for size, digits in self._RUNS:
            number = np.zeros((*planes["codes"].shape[:2], size), np.uint16)
            for digit in range(digits):
                number += planes["codes"][..., at : at + size] * np.uint8(3 ** (4 - digit))
                at += size
            numbers.append(number)
        # Rounding up keeps the fraction from falling into the digits below.
        return {"packed": ((np.concatenate(numbers, axis=-1) * 256 + 3**5 - 1) // 3**5).astype(np.uint8)}


FORMATS = (
    Format(
        "tq1_0",
        type_id=34,
        block_size=256,
        block_bytes=54,
        scheme=Scheme(256, _TERNARY),
        fields={"packed": whole_bytes(0, 52), "block_scales": half(52)},
        encoder=_encode_ternary,
        codec=_BaseThree(),
        redundant=True,
        limited_grid=lambda: _THREE_CODES,
    ),
    Format(
        "tq2_0",
        type_id=35,
        block_size=256,
        block_bytes=66,
        scheme=Scheme(256, _TERNARY),
        fields={"codes": interleaved(0, 256, bits=2, run=32), "block_scales": half(64)},
        encoder=_encode_ternary,
        limited_grid=lambda: _THREE_CODES,
    ),
    Format(
        "q1_0",
        type_id=41,
        block_size=128,
        block_bytes=18,
        scheme=Scheme(128, Levels(1, table=(-1, 1))),
        fields={"block_scales": half(0), "packed": whole_bytes(2, 16)},
        encoder=searching("symmetric.encode_signs"),
        codec=_Consecutive(1),
    ),
    Format(
        "q2_0",
        type_id=42,
        block_size=64,
        block_bytes=18,
        scheme=Scheme(64, _TERNARY),
        fields={"block_scales": half(0), "packed": whole_bytes(2, 16)},
        encoder=searching("symmetric.encode_coarse", grid=factor_span(_TERNARY)),
        codec=_Consecutive(2),
    ),
)
