"""What an instruction set declares and does. The methods here are plain IR, which runs anywhere.

Every vector has one output row in each 32-bit lane. A "quad" is a vector with four bytes to a lane.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from qbench_kernels import host
from qbench_kernels.codegen.isa.step import Step
from qbench_kernels.codegen.vector import F32, I8, I16, I32, Function, Type, Value


@dataclass(frozen=True)
class Isa:
    name: str
    rank: int  # among those that a CPU runs, the highest is used
    lanes: int
    registers: int
    # `dot` takes activations as signed bytes, and weights as unsigned or as signed ones.
    unsigned_weights: bool = False
    # `dot` sums in one int32 to a lane, or in two int16, of which each takes two of the four products.
    accumulator_bits: int = 32
    architecture: str = ""
    features: tuple[str, ...] = ()

    # Whether a conversion and a float multiply-add are cheaper than a 32-bit multiply and an add.
    scales_in_floats: ClassVar[bool] = False
    # Whether `add_pairs` is faster than two float multiply-adds.
    multiplies_pairs: ClassVar[bool] = False
    # Whether bytes shift on their own, so that their top bits need no mask.
    shifts_bytes: ClassVar[bool] = False
    # Whether `broadcast` keeps a register for each token across steps.
    holds_activations: ClassVar[bool] = False

    def __hash__(self) -> int:
        return hash(self.name)  # it is in the key of every kernel, and its fields take long to hash

    def runs_here(self) -> bool:
        return self.architecture in ("", host.architecture()) and host.cpu_features() >= set(self.features)

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def ints(self) -> Type:
        return I32 * self.lanes

    @property
    def floats(self) -> Type:
        return F32 * self.lanes

    def step_for(self, tokens: int) -> Step:
        """What a tile of this many tokens multiplies with."""
        return Step()

    def broadcast_one(self, address: Value, element: Type) -> Value:
        """The 32-bit value at `address`, in every lane."""
        return address.load(element).splat(self.lanes)

    def broadcast(self, address: Value, index: int, element: Type) -> Value:
        """`broadcast_one` for each in turn of an array of values, whose length is a multiple of four."""
        return self.broadcast_one(address + 4 * index, element)

    def in_order(self, value: Value) -> Value:
        """A hint to compute values in the order written, which the tiles' register budgets assume."""
        return value

    def pause(self, f: Function) -> None:
        """A short rest in a loop that waits, which leaves the core to its other thread."""
        architecture = self.architecture or host.architecture()
        if architecture == "x86_64":
            f.hint("llvm.x86.sse2.pause")
        elif architecture == "aarch64":
            f.hint("llvm.aarch64.isb", 15)

    def dots(self, terms: Iterable[tuple[Value | None, Value, Value]]) -> list[Value]:
        """`dot` for each of a step's (accumulator, weights, activations), in the order that runs best.

        Taking a term emits its loads, so take each only when it is needed.
        """
        return [self.dot(weights.like(0) if acc is None else acc, weights, x) for acc, weights, x in terms]

    def signed_dots(self, terms: Iterable[tuple[Value, Value, Value, Value]]) -> list[Value]:
        """int32 sum + multiplier * products, for each (sum, signed weights, activations, multiplier).

        Only an instruction set with 16-bit accumulators needs it, for codes that would saturate them.
        """
        raise NotImplementedError

    def dot(self, acc: Value, weights: Value, activations: Value) -> Value:
        """acc + each lane's four byte products."""
        w, x = weights.view(I16), activations.view(I16)
        even_x, odd_x = (x << 8).shift_right_signed(8), x.shift_right_signed(8)
        if self.unsigned_weights:
            even_w, odd_w = w & 0xFF, w >> 8
        else:
            even_w, odd_w = (w << 8).shift_right_signed(8), w.shift_right_signed(8)
        return acc + self.dot_pairs(even_w, even_x) + self.dot_pairs(odd_w, odd_x)

    def dot_pairs(self, a: Value, b: Value) -> Value:
        """The sum of each lane's two int16 products."""
        products = a.view(I16).to(I32) * b.view(I16).to(I32)
        return products.pick(range(0, 2 * self.lanes, 2)) + products.pick(range(1, 2 * self.lanes, 2))

    def add_pairs(self, acc: Value, a: Value, b: Value) -> Value:
        return acc + self.dot_pairs(a, b)

    def scale_sum(self, acc: Value, multiplier: Value, *, fits_int16: bool) -> Value:
        """An accumulator as int32, times a multiplier in the form that `multiplier` gives."""
        return acc * multiplier

    def multiplier(self, value: Value, *, fits_int16: bool) -> Value:
        """A small int32, in the form that `scale_sum` takes."""
        return value

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        """Each byte replaced by its entry in a table of 2, 4, 8 or 16."""
        index = indices.view(I8)
        choices, bit = [index.like(entry) for entry in table], 1
        while len(choices) > 1:
            is_set = (index & bit).differs(0)
            choices = [
                is_set.select(odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)
            ]
            bit *= 2
        return choices[0].view(I32)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        # Not fused: where the CPU cannot fuse, LLVM would call a library that we do not link.
        return a * b + c

    def half_to_float(self, halves: Value) -> Value:
        bits = halves.to(I32, signed=False)
        magnitude = bits & 0x7FFF
        rebias = (magnitude > 0x7BFF).select(bits.like(224 << 23), 112 << 23)
        normal = ((magnitude << 13) + rebias).view(F32)
        value = (magnitude < 0x400).select(magnitude.to(F32) * 2.0**-24, normal)
        return (value.view(I32) | (bits & 0x8000) << 16).view(F32)

    def float_to_half(self, value: Value) -> Value:
        """To the nearest, ties to even."""
        magnitude = value.view(I32) & 0x7FFFFFFF
        normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1) >> 13).min(0x7C00)
        subnormal = (magnitude.view(F32) + 0.5).view(I32) - (126 << 23)  # the sum's last bit is worth 2**-24
        finite = (magnitude < 113 << 23).select(subnormal, normal)
        return ((magnitude < 0x7F800001).select(finite, 0x7E00) | value.view(I32) >> 16 & 0x8000).to(I16)
