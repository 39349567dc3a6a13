"""The types that weights, the KV cache and token ids are stored in. Arithmetic is always float32."""

from __future__ import annotations

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import F32, I16, I32, Value

SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4}
_BFLOAT16_NAN = 0x7FC0


def load(isa: Isa, address: Value, dtype: str, count: int) -> Value:
    if dtype == "float32":
        return address.load(F32 * count)
    if dtype == "int32":
        return address.load(I32 * count).to(F32)
    halves = address.load(I16 * count)
    return isa.half_to_float(halves) if dtype == "float16" else (halves.to(I32, signed=False) << 16).view(F32)


def store(isa: Isa, address: Value, dtype: str, value: Value) -> None:
    """Rounded to the nearest, ties to even."""
    if dtype == "bfloat16":
        bits = value.view(I32)
        value = value.equals(value).select(bits + 0x7FFF + (bits >> 16 & 1) >> 16, _BFLOAT16_NAN).to(I16)
    address.store(isa.float_to_half(value) if dtype == "float16" else value)
