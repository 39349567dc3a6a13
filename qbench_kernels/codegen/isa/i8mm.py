"""Arm's int8 matrix multiply, as in Graviton 3 and Apple's M2: `smmla` does the work of two `sdot`.

It takes two tokens by eight columns and two rows by eight columns, and adds to their four sums. Panels lie as
NEON's do, and up to three tokens keep the dot product, since they do not repay rearranging the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from qbench_kernels.codegen.isa.neon import Neon
from qbench_kernels.codegen.isa.step import Cell, Step, StepWeights
from qbench_kernels.codegen.vector import I8, I32, I64, Value


def _as_blocks(first: Value, second: Value) -> list[Value]:
    """From two tokens' sums to a 2x2 block for the even rows, and one for the odd."""
    return [first.pick([0, 2, 4, 6], second), first.pick([1, 3, 5, 7], second)]


def _by_token(even: Value, odd: Value) -> list[Value]:
    return [even.pick([0, 4, 1, 5], odd), even.pick([2, 6, 3, 7], odd)]


@dataclass(frozen=True)
class MatrixStep(Step):
    """A pair's 16 codes of each step go to the room of each token in turn. An odd token keeps its own."""

    tokens = 2
    columns = 8

    def pack_weights(self, quads: list[Value]) -> list[Value]:
        first, second = quads
        return [first.pick([0, 4, 2, 6], second), first.pick([1, 5, 3, 7], second)]

    def pack_activations(self, codes: Value, at: Value, token: Value, tokens: Value, stride: int) -> None:
        is_paired, place = (token | 1) < tokens, token & 1
        for step in range(codes.type.count // 8):
            offset, room = divmod(step, 2)
            paired = at + (place.like(room) - place) * stride + place * 8 + 16 * offset
            is_paired.select(paired, at + 8 * step).store(codes.pick(range(8 * step, 8 * step + 8)))

    def accumulate(
        self,
        isa: Any,
        sums: Mapping[Cell, Value | None],
        steps: Iterable[StepWeights],
        room_of: Callable[[int], Value],
    ) -> Mapping[Cell, Any]:
        zero = room_of(0).f.constant(isa.ints, 0)
        firsts = {cell: zero if total is None else total for cell, total in sums.items()}
        blocks = {
            (t, p): _as_blocks(total, firsts.get((t + 1, p), total))
            for (t, p), total in firsts.items()
            if t % 2 == 0
        }
        for step, weights in steps:
            x: dict[int, Value] = {}
            for (t, p), pair in blocks.items():
                if t not in x:
                    x[t] = _activations(room_of, t, step, is_paired=(t + 1, p) in sums)
                blocks[t, p] = [
                    isa.matrix_dot(block, x[t], rows) for block, rows in zip(pair, weights[p], strict=True)
                ]
        by_token = {cell: _by_token(*pair) for cell, pair in blocks.items()}
        return {(t, p): by_token[t - t % 2, p][t % 2] for t, p in sums}


def _activations(room_of: Callable[[int], Value], token: int, step: int, *, is_paired: bool) -> Value:
    if is_paired:
        offset, room = divmod(step, 2)
        return (room_of(token + room) + 16 * offset).load(I32 * 4)
    return (room_of(token) + 8 * step).load(I64).splat(2)


class I8mm(Neon):
    def step_for(self, tokens: int) -> Step:
        return MatrixStep() if tokens > 3 else Step()

    def matrix_dot(self, block: Value, x: Value, rows: Value) -> Value:
        name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
        return self.in_order(x.f.intrinsic(name, self.ints, block, x.view(I8), rows.view(I8)))


ISA = I8mm("i8mm", rank=2, lanes=4, registers=32, architecture="aarch64", features=("dotprod", "i8mm"))
