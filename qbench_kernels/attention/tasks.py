"""One layer's attention in one step, as tasks: which kernel runs, and how its work is split."""

from __future__ import annotations

from dataclasses import dataclass

from qbench_kernels.attention import cache, decode, prefill
from qbench_kernels.attention.cache import Attention
from qbench_kernels.codegen import native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Task, absolute

_MOST_SPLITS = 32


@dataclass(frozen=True)
class AttentionTasks:
    """First `append`, then `attend`, and then `combine` if there are partial results."""

    isa: Isa
    shape: Attention
    before: int  # the `position_bytes` of the earlier layers
    tokens: int
    length: int  # tokens of each sequence
    threads: int
    skipped: int = 0  # positions between the state's `past` and the first of these tokens

    @property
    def partials_bytes(self) -> int:
        """Zero for the prefill kernel, which takes over once it can fill a block."""
        if self.length * self.shape.group >= prefill.block_queries(self.isa):
            return 0
        return self.tokens * self.shape.heads * self._splits * decode.partial_bytes(self.shape)

    @property
    def _splits(self) -> int:
        """Enough for every thread to get as many items, or else at least four."""
        units = self.tokens * self.shape.kv_heads
        enough = (
            count
            for count in range(1, _MOST_SPLITS)
            if units * count % self.threads == 0 or units * count >= 4 * self.threads
        )
        return next(enough, _MOST_SPLITS)

    def append(self, state: Address, keys: Address, values: Address) -> Task:
        return Task([self._call(cache.append, state, [keys, values])], self.tokens)

    def attend(self, state: Address, queries: Address, sinks: Address, partials: Address, y: Address) -> Task:
        shape = self.shape
        if self.partials_bytes:
            call = self._call(
                decode.attend,
                state,
                [partials, queries, *absolute(self._splits)],
                decode.scratch_bytes(shape),
            )
            return Task([call], self.tokens * shape.kv_heads * self._splits)
        blocks = -(-self.length * shape.group // prefill.block_queries(self.isa))
        call = self._call(prefill.attend, state, [y, queries, sinks], prefill.scratch_bytes(self.isa, shape))
        return Task([call], self.tokens // self.length * shape.kv_heads * blocks)

    def combine(self, sinks: Address, partials: Address, y: Address) -> Task:
        function = native.address(decode.combine, self.isa, self.shape)
        return Task([Call(function, [y, partials, *absolute(self._splits), sinks])], self.tokens)

    def _call(
        self, emit: native.Emitter, state: Address, operands: list[Address], scratch_bytes: int = 0
    ) -> Call:
        function = native.address(emit, self.isa, self.shape)
        return Call(
            function, [state, *absolute(self.length, self.skipped, self.before), *operands], 1, scratch_bytes
        )
