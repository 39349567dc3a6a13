"""A decoder's step, from token ids to logits, as one graph over a KV cache.

The model is traced on a batch of single tokens, so its graph takes any tokens of any sequences. That is right
only if attention alone lets tokens meet, which the capture checks. Whatever follows the last attention runs
only for the tokens whose logits are wanted.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from qbench.runtime import _capture, _decoder_operators
from qbench.runtime._decoder_operators import Attend, KeptRows
from qbench.runtime._graph import Constant, Given, Node, Operator, View, ancestors
from qbench.runtime._guards import Guards, RefusedError, RetraceError
from qbench.runtime._operators import OPERATORS
from qbench.runtime._program import Program
from qbench.runtime._proxies import TracedTensor
from qbench.runtime._tracer import Tracer
from qbench_kernels.attention.cache import Attention, State
from qbench_kernels.codegen import memory
from qbench_kernels.graph import sizes

# A tensor of up to this many elements is copied into the graph. A larger one is read where it lies.
MOST_COPIED = 1 << 14
# Indices and 16-bit rows are held as float32 too. Only operators without arithmetic may give them.
_CARRIED_DTYPES = (torch.int64, torch.float16, torch.bfloat16)
_RESHAPING = {"view", "reshape", "flatten", "unsqueeze", "squeeze", "contiguous"}
_CARRYING = {"topk", "embedding", "getitem", *_RESHAPING}
_STATE = 2  # its number among the inputs
_EXAMPLE_TOKENS = 2


def attention(
    q: Any, k: Any, v: Any, sinks: Any, *, layer: int, scale: float, window: int, softcap: float
) -> Any:
    """What the traced model calls: from (batch, heads, tokens, size) to (batch, tokens, heads, size).

    On real tensors it is only a stand-in, which depends on all three but keeps the tokens apart.
    """
    if isinstance(q, TracedTensor):
        options = {"layer": layer, "scale": scale, "window": window, "softcap": softcap}
        return q.tracer.create_proxy("call_function", attention, (q, k, v, sinks), options)
    if k.shape != v.shape or k.shape[-1] != q.shape[-1]:
        raise RefusedError("queries, keys and values have heads of different sizes")
    return (q + (k + v).repeat_interleave(q.shape[1] // k.shape[1], 1)).transpose(1, 2).contiguous()


class _DecoderTracer(Tracer):
    advice: ClassVar[str] = ""

    def __init__(self, cache_dtype: str) -> None:
        super().__init__(fallback=False)
        self.operators = OPERATORS | _decoder_operators.OPERATORS | {f"{__name__}.attention": self._attend}
        self.layers: list[Attend] = []
        self._cache_dtype = cache_dtype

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

    def _attend(self, q: View, k: View, v: View, sinks: View | None, *, layer: int, **options: Any) -> View:
        if layer != len(self.layers):
            raise RefusedError("the layers do not attend once each, in order")
        heads, kv_heads, size = (int(each) for each in (q.shape[1], k.shape[1], q.shape[3]))  # type: ignore[arg-type]
        shape = Attention(heads, kv_heads, size, dtype=self._cache_dtype, **options)
        before = sum(earlier.attention.position_bytes for earlier in self.layers)
        operands = [
            each.contiguous for each in (self.inputs[_STATE].value, q, k, v, sinks) if each is not None
        ]
        self.layers.append(Attend((q.shape[0], 1, heads, size), tuple(operands), shape, before))
        return self.layers[-1].view()


class Decoder:
    """`forward(ids, positions)` calls `attention` and gives logits. A failed capture is a ValueError."""

    def __init__(self, forward: Callable[[Any, Any], Any], cache_dtype: str) -> None:
        tracer = _DecoderTracer(cache_dtype)
        with _capture.plain_torch(), torch.device("cpu"):
            tokens = torch.arange(_EXAMPLE_TOKENS)
            examples = (tokens[:, None], tokens[:, None], torch.zeros(1))
            guards = Guards(examples, _EXAMPLE_TOKENS)
            try:
                graph, (found,) = _capture.trace(
                    lambda ids, positions, _: forward(ids, positions), [0, 1], guards, tracer
                )
                wanted = forward(tokens[None], tokens[None])
            except RetraceError as error:
                raise ValueError(str(error)) from None
        if guards.fixed_by or any(guards.broken_by(count) for count in (1, 1 << 20)):
            raise ValueError(f"the model depends on the number of tokens ({guards.fixed_by})")
        if not tracer.layers or not _capture.is_close(found.flatten(), wanted.flatten(), 1e-3):
            raise ValueError("tokens meet elsewhere than in attention")
        _keep_last_tokens(graph.outputs[0].view, tracer.layers[-1])
        self._program = program = Program(graph, fuse=True, optimize_memory=True)
        self._check(program)
        self.layers, self.vocabulary = [layer.attention for layer in tracer.layers], found.shape[-1]
        self.bind, self._inputs = program.bind, [node.index for node in program.given]

    @staticmethod
    def _check(program: Program) -> None:
        for step in program.steps:
            is_shared = isinstance(step.node.numel, int)
            if not (step.units_per_token or (step.kernel is None) != is_shared):
                raise ValueError(f"tokens may meet in {', '.join(step.names)}")
        if program.scalars or any(copy.numel() > MOST_COPIED for copy in program.constants.values()):
            raise ValueError("a layer's weights cannot be read where they lie")

    def run(self, ids: np.ndarray, positions: np.ndarray, state: State, kept: int, logits: int) -> None:
        """`ids` and `positions` are contiguous float32 (sequences, length), with ids in the vocabulary.

        The cache has room for the tokens. `logits` is the address of float32 (sequences, kept, vocabulary).
        """
        program, binding = self._program, self.bind(ids.size, ids.shape[1], kept)
        addresses = (memory.address(ids), memory.address(positions), ctypes.addressof(state))
        inputs = [addresses[index] for index in self._inputs]
        throttle, start, cpu_start = binding.throttle, time.perf_counter(), time.process_time()
        with memory.reserved_arena(binding.arena_bytes) as arena:
            for table, _ in binding.segments:
                program.driver(program.pack(table.address_for(throttle.threads), arena, *inputs, logits))
        if ids.shape[1] == 1:  # a prompt's steps are long enough to bear a shared core
            throttle.record(time.perf_counter() - start, time.process_time() - cpu_start)


def _keep_last_tokens(logits: View, last: Attend) -> None:
    """Mark the nodes after the last attention, and give them the kept rows of the earlier ones."""
    last.is_last, kept = True, dict[Node, Operator]()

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
