"""A decoder's step, from token ids to logits, as one graph over a KV cache.

The model is traced on a batch of single tokens, so its graph takes any tokens of any sequences. That is right
only if tokens meet in the operators of `_mixers` alone, which the capture checks. Whatever follows the last
write to the cache runs only for the tokens whose logits are wanted.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch

from qbench.runtime import _capture, _decoder_operators
from qbench.runtime._decoder_operators import KeptRows, index_limits
from qbench.runtime._graph import Constant, Given, Node, Operator, View, ancestors
from qbench.runtime._guards import Guards, RefusedError, RetraceError
from qbench.runtime._mixers import Attend, Mixers, Recur
from qbench.runtime._operators import OPERATORS
from qbench.runtime._program import Program
from qbench.runtime._tracer import Tracer
from qbench_kernels.attention.cache import State
from qbench_kernels.codegen import memory
from qbench_kernels.graph import sizes

# A tensor of up to this many elements is copied into the graph. A larger one is read where it lies.
MOST_COPIED = 1 << 14
# Indices and 16-bit rows are held as float32 too. Only operators without arithmetic may give them.
_CARRIED_DTYPES = (torch.int64, torch.float16, torch.bfloat16)
_RESHAPING = {"view", "reshape", "flatten", "unsqueeze", "squeeze", "expand", "contiguous"}
_CARRYING = {"topk", "embedding", "getitem", *_RESHAPING}
_EXAMPLE_TOKENS = 2


class Tokens(NamedTuple):
    """A step's inputs, each (sequences, length): tensors for the model, and float32 arrays for `run`."""

    ids: Any
    positions: Any
    mask: Any  # zero for padding, which recurrent layers leave out. Attention's mask is in its `State`
    furthest: Any  # the greatest position in the user's call, of which a step may be only a part


class _DecoderTracer(Tracer):
    advice: ClassVar[str] = ""

    def __init__(self, cache_dtype: str) -> None:
        super().__init__(fallback=False)
        self.mixers = Mixers(lambda: self.inputs[-1].value, cache_dtype)
        self.operators = OPERATORS | _decoder_operators.OPERATORS | self.mixers.operators

    def is_native(self, dtype: torch.dtype, result_of: str = "") -> bool:
        is_carried = dtype in _CARRIED_DTYPES and (not result_of or result_of in _CARRYING)
        return is_carried or super().is_native(dtype)

    def snapshot(self, constant: torch.Tensor) -> torch.Tensor:
        return constant.detach() if constant.numel() > MOST_COPIED else super().snapshot(constant)

    def check_folded(self, operands: list[Any], result: Any) -> None:
        for operand in operands if isinstance(result, torch.Tensor) else ():
            if (
                isinstance(operand, torch.Tensor)
                and operand.numel() > MOST_COPIED
                and result.data_ptr() != operand.data_ptr()
            ):
                raise RefusedError("a layer computes its weights from others")


class Decoder:
    """`forward` gives logits. A failed capture is a ValueError."""

    def __init__(self, forward: Callable[[Tokens], Any], cache_dtype: str) -> None:
        tracer = _DecoderTracer(cache_dtype)
        with _capture.plain_torch(), torch.device("cpu"):
            numbers = torch.arange(_EXAMPLE_TOKENS)
            tokens = Tokens(numbers, numbers, numbers >= 0, torch.full_like(numbers, _EXAMPLE_TOKENS - 1))
            guards = Guards((*(each[:, None] for each in tokens), torch.zeros(1)), _EXAMPLE_TOKENS)
            try:
                graph, (found,) = _capture.trace(
                    lambda *inputs: forward(Tokens(*inputs[:-1])), list(range(len(tokens))), guards, tracer
                )
                wanted = forward(Tokens(*(each[None] for each in tokens)))
            except RetraceError as error:
                raise ValueError(str(error)) from None
        if guards.fixed_by or any(guards.broken_by(count) for count in (1, 1 << 20)):
            raise ValueError(f"the model depends on the number of tokens ({guards.fixed_by})")
        writers, logits = tracer.mixers.writers, graph.outputs[0].view
        if not writers or not _capture.is_close(found.flatten(), wanted.flatten(), 1e-3):
            raise ValueError("tokens meet elsewhere than in attention")
        if not set(nodes := ancestors([logits])).issuperset(writers):
            raise ValueError("a layer's result is not used")
        limits = index_limits(nodes)
        self.limits = Tokens(*(limits.get(index) for index in range(len(tokens))))  # None for any number
        _keep_last_tokens(logits, writers[-1])
        self._program = program = Program(graph, fuse=True, optimize_memory=True)
        self._check(program)
        self.cached, self.vocabulary = [node.cached for node in writers], found.shape[-1]
        self.bind, self._inputs = program.bind, [node.index for node in program.given]

    @staticmethod
    def _check(program: Program) -> None:
        for step in program.steps:
            is_shared = isinstance(step.node.numel, int)
            if not (step.units_per_token or (step.kernel is None) != is_shared):
                raise ValueError(f"tokens may meet in {', '.join(step.names)}")
        if program.scalars or any(copy.numel() > MOST_COPIED for copy in program.constants.values()):
            raise ValueError("a layer's weights cannot be read where they lie")

    def run(self, tokens: Tokens, states: ctypes.Array[State], kept: int, logits: int) -> None:
        """The tokens are contiguous and within `limits`, and each slot's state has room for them.

        `logits` is the address of float32 (sequences, kept, vocabulary).
        """
        program, length = self._program, tokens.ids.shape[1]
        binding = self.bind(tokens.ids.size, length, kept)
        addresses = (*map(memory.address, tokens), ctypes.addressof(states))
        inputs = [addresses[index] for index in self._inputs]
        throttle, start, cpu_start = binding.throttle, time.perf_counter(), time.process_time()
        with memory.reserved_arena(binding.arena_bytes) as arena:
            for table, _ in binding.segments:
                program.driver(program.pack(table.address_for(throttle.threads), arena, *inputs, logits))
        if length == 1:  # a prompt's steps are long enough to bear a shared core
            throttle.record(time.perf_counter() - start, time.process_time() - cpu_start)


def _keep_last_tokens(logits: View, last: Attend | Recur) -> None:
    """Mark the nodes after the last write to the cache, and give them the kept rows of the earlier ones."""
    kept = dict[Node, Operator]()
    if isinstance(last, Attend):
        last.is_last = True

    def rerouted(view: View) -> View:
        node = view.node
        if node.is_late or isinstance(node.numel, int):
            return view
        if node not in kept:
            kept[node] = KeptRows(node.shape, (node.view(),))
            kept[node].serial, kept[node].is_late = last.serial + 0.5, True
        return View(kept[node], view.shape, view.strides, view.offset)

    for node in ancestors([logits]):
        if not isinstance(node.numel, int) and not sizes.per_token(node.shape[0]):
            raise ValueError(f"the result of {node.origin[1]} is not laid out by tokens")
        if node.serial > last.serial and not isinstance(node, Constant | Given):
            node.operands = tuple(map(rerouted, node.operands))
            node.is_late = True
