"""Rules tokens out of a row of logits, by one bit for each."""

from __future__ import annotations

import math

import numpy as np

from qbench_kernels.codegen import memory, native
from qbench_kernels.codegen.isa import portable
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import F32, I32, I64, Function, Value

_WORD = 32


def mask_logits(logits: np.ndarray, allowed: bytes) -> None:
    """In place, to -inf wherever the bit is zero. The bits are in whole 32-bit words, the lowest first."""
    if not (
        logits.dtype == np.float32
        and logits.ndim == 1
        and logits.flags.c_contiguous
        and logits.flags.writeable
    ):
        raise ValueError("the logits must be a contiguous and writable float32 row")
    if len(logits) > len(allowed) // 4 * _WORD:
        raise ValueError(f"there are {len(logits):,} logits, and bits for only {len(allowed) // 4 * _WORD:,}")
    native.function(_mask, portable.ISA)(memory.address(logits), allowed, len(logits))


def _mask(f: Function, isa: Isa, *, logits: Value, allowed: Value, count: Value) -> None:
    places = f.constant(I32 * _WORD, [1 << place for place in range(_WORD)])
    with f.range(count // _WORD) as at:
        word, row = (allowed + at * 4).load(I32), logits + at * (4 * _WORD)
        with f.when(word.differs(-1)):  # inside a string, nearly every token is allowed
            row.store((word.splat(_WORD) & places).differs(0).select(row.load(F32 * _WORD), -math.inf))
    with f.range(count, start=count - count % _WORD) as at:
        bit = (allowed + at // _WORD * 4).load(I32).to(I64) >> at % _WORD & 1
        with f.when(bit.equals(0)):
            (logits + at * 4).store(f.constant(F32, -math.inf))
