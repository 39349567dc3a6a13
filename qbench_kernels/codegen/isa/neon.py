"""Arm NEON with the dot-product extension (Armv8.2 on): both operands are signed."""

from __future__ import annotations

from collections.abc import Sequence

from qbench_kernels.codegen.isa.fused import FusedIsa
from qbench_kernels.codegen.vector import I8, I32, Type, Value


class Neon(FusedIsa):
    shifts_bytes = True
    holds_activations = True

    def broadcast(self, address: Value, index: int, element: Type) -> Value:
        # sdot and fmla take one lane of a register directly, so one load serves four steps.
        return (address + 16 * (index // 4)).load(element * 4).pick([index % 4] * 4)

    def in_order(self, value: Value) -> Value:
        return value.pinned("w")

    def dot(self, acc: Value, weights: Value, activations: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return self.in_order(acc.f.intrinsic(name, self.ints, acc, weights.view(I8), activations.view(I8)))

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        entries = indices.f.constant(I8 * 16, list(table) * (16 // len(table)))
        return indices.f.intrinsic("llvm.aarch64.neon.tbl1.v16i8", I8 * 16, entries, indices.view(I8)).view(
            I32
        )


ISA = Neon("neon", rank=1, lanes=4, registers=32, architecture="aarch64", features=("dotprod",))
