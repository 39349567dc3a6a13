"""What the x86 instruction sets share, at 256 and 512 bits."""

from __future__ import annotations

from collections.abc import Sequence

from qbench_kernels.codegen.isa.fused import FusedIsa
from qbench_kernels.codegen.vector import I8, I16, I32, Value


class X86(FusedIsa):
    multiplies_pairs = True

    def in_order(self, value: Value) -> Value:
        return value.pinned("v" if self.registers > 16 else "x")

    def dot_pairs(self, a: Value, b: Value) -> Value:
        name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[self.lanes]
        return a.f.intrinsic(name, self.ints, a.view(I16), b.view(I16))

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        name = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}[self.lanes]
        index = indices.view(I8)
        entries = index.f.constant(index.type, list(table) * (self.vector_bytes // len(table)))
        return index.f.intrinsic(name, index.type, entries, index).view(I32)


class Vnni(X86):
    scales_in_floats = True

    def dot(self, acc: Value, weights: Value, activations: Value) -> Value:
        # LLVM 22 takes byte vectors here, but upgrades this older form as it parses.
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return self.in_order(acc.f.intrinsic(name, self.ints, acc, weights, activations))

    def add_pairs(self, acc: Value, a: Value, b: Value) -> Value:
        return acc.f.intrinsic(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", self.ints, acc, a, b)

    def scale_sum(self, acc: Value, multiplier: Value, *, fits_int16: bool) -> Value:
        # A 32-bit multiply is two operations on Intel's cores, and cannot fuse with the add after it.
        return self.dot_pairs(acc, multiplier) if fits_int16 else acc * multiplier

    def multiplier(self, value: Value, *, fits_int16: bool) -> Value:
        return value & 0xFFFF if fits_int16 else value
