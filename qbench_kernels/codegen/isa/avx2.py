"""AVX2, which has no 32-bit dot product: byte products are summed in int16 and widened now and then."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from qbench_kernels.codegen.isa.x86 import X86
from qbench_kernels.codegen.vector import BOOL, I8, I16, I32, Value

FEATURES = ("avx2", "fma", "f16c")
_Term = TypeVar("_Term")


def _in_pairs(terms: Iterable[_Term]) -> Iterator[list[_Term]]:
    remaining = iter(terms)
    while pair := list(itertools.islice(remaining, 2)):
        yield pair


def _with_sign_of(weights: Value, x: Value) -> Value:
    return x.f.intrinsic("llvm.x86.avx2.psign.b", I8 * 32, x.view(I8), weights.view(I8))


def _magnitudes(weights: Value) -> Value:
    return weights.f.intrinsic("llvm.abs.v32i8", I8 * 32, weights.view(I8), weights.f.constant(BOOL, 0))


class Avx2(X86):
    def dots(self, terms: Iterable[tuple[Value | None, Value, Value]]) -> list[Value]:
        # Two multiplies, then their two adds: Zen 3 runs strict alternation a third slower. Pinning
        # also keeps LLVM from regrouping the chains of adds, which would spill every product.
        sums = []
        for pair in _in_pairs(terms):
            products = [self.in_order(self._products(weights, x)) for _, weights, x in pair]
            for (acc, _, _), product in zip(pair, products, strict=True):
                sums.append((product if acc is None else self.in_order(acc.view(I16) + product)).view(I32))
        return sums

    def signed_dots(self, terms: Iterable[tuple[Value, Value, Value, Value]]) -> list[Value]:
        sums = []
        for pair in _in_pairs(terms):
            signed = [self.in_order(_with_sign_of(weights, x)) for _, weights, x, _ in pair]
            products = [
                self.in_order(self._products(_magnitudes(weights), x))
                for (_, weights, _, _), x in zip(pair, signed, strict=True)
            ]
            scaled = [
                self.in_order(self.dot_pairs(p, term[3])) for p, term in zip(products, pair, strict=True)
            ]
            sums += [self.in_order(term[0] + part) for part, term in zip(scaled, pair, strict=True)]
        return sums

    def _products(self, weights: Value, x: Value) -> Value:
        return x.f.intrinsic("llvm.x86.avx2.pmadd.ub.sw", I16 * 16, weights.view(I8), x.view(I8))

    def scale_sum(self, acc: Value, multiplier: Value, *, fits_int16: bool) -> Value:
        return self.dot_pairs(acc, multiplier)

    def multiplier(self, value: Value, *, fits_int16: bool) -> Value:
        return value.view(I16).pick([i & ~1 for i in range(16)]).view(I32)


ISA = Avx2(
    "avx2",
    rank=1,
    lanes=8,
    registers=16,
    unsigned_weights=True,
    accumulator_bits=16,
    architecture="x86_64",
    features=FEATURES,
)
