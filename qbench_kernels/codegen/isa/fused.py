"""The float arithmetic of every instruction set that has FMA and converts fp16 itself."""

from __future__ import annotations

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import F16, F32, I16, Value


class FusedIsa(Isa):
    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return a.f.intrinsic(f"llvm.fma.{a.type.suffix}", a.type, a, b, c)

    def half_to_float(self, halves: Value) -> Value:
        return halves.view(F16).to(F32)

    def float_to_half(self, value: Value) -> Value:
        return value.to(F16).view(I16)
