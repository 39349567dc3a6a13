"""The float types that weights and the KV cache are stored in. Arithmetic is always float32."""

from __future__ import annotations

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import F32, I16, I32, Value

SIZES = {"float32": 4, "float16": 2, "bfloat16": 2}


def load(isa: Isa, address: Value, dtype: str, count: int) -> Value:
    if dtype == "float32":
        return address.load(F32 * count)
    halves = address.load(I16 * count)
    return isa.half_to_float(halves) if dtype == "float16" else (halves.to(I32, signed=False) << 16).view(F32)


def store(isa: Isa, address: Value, dtype: str, value: Value) -> None:
    address.store({"float32": lambda: value, "float16": lambda: isa.float_to_half(value)}[dtype]())
