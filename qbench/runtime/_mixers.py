"""The only operators of a step in which tokens meet: attention, convolution and the delta rule.

The functions are what the traced model calls. On real tensors each is only a stand-in, which depends on all
of its operands but keeps the tokens apart.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from qbench._graph.guards import RefusedError
from qbench._graph.nodes import Append, Attend, AttendBothWays, Cached, Mixer, Recur, View
from qbench.runtime._proxies import TracedTensor
from qbench_kernels.attention.both_ways import BothWays
from qbench_kernels.attention.convolution import Convolution
from qbench_kernels.attention.delta_rule import DeltaRule
from qbench_kernels.attention.pages import Attention
from qbench_kernels.codegen.tables import in_lines


def attention(
    q: Any, k: Any, v: Any, sinks: Any, *, layer: int, scale: float, window: int, softcap: float
) -> Any:
    """From (batch, heads, tokens, size) to (batch, tokens, heads, size)."""
    if isinstance(q, TracedTensor):
        options = {"layer": layer, "scale": scale, "window": window, "softcap": softcap}
        return q.tracer.create_proxy("call_function", attention, (q, k, v, sinks), options)
    if k.shape != v.shape or k.shape[-1] != q.shape[-1]:
        raise RefusedError("queries, keys and values have heads of different sizes")
    return (q + (k + v).repeat_interleave(q.shape[1] // k.shape[1], 1)).transpose(1, 2).contiguous()


def attention_both_ways(q: Any, k: Any, v: Any, *, scale: float, reach: int) -> Any:
    """As `attention`, for an encoder."""
    if isinstance(q, TracedTensor):
        options = {"scale": scale, "reach": reach}
        return q.tracer.create_proxy("call_function", attention_both_ways, (q, k, v), options)
    return attention(q, k, v, None, layer=0, scale=scale, window=0, softcap=0.0)


def convolution(x: Any, weight: Any, *, layer: int) -> Any:
    """`x` is (batch, tokens, channels), and `weight` is (channels, taps)."""
    if isinstance(x, TracedTensor):
        return x.tracer.create_proxy("call_function", convolution, (x, weight), {"layer": layer})
    return (x * weight.sum(1)).contiguous()


def delta_rule(q: Any, k: Any, v: Any, decay: Any, beta: Any, *, layer: int) -> Any:
    """The first three are (batch, tokens, heads, size), and the others (batch, tokens, heads)."""
    if isinstance(q, TracedTensor):
        return q.tracer.create_proxy("call_function", delta_rule, (q, k, v, decay, beta), {"layer": layer})
    match = torch.linalg.vecdot(q, k).repeat_interleave(v.shape[2] // k.shape[2], 2)
    return (v * (match + decay + beta)[..., None]).contiguous()


class Mixers:
    """Turns the calls of one trace into nodes. `runs` is the input that describes the ragged step."""

    def __init__(self, runs: View, cache_dtype: str) -> None:
        self.writers: list[Mixer] = []  # the nodes that write to the cache, in order
        self.both_ways: list[AttendBothWays] = []
        self._runs, self._cache_dtype = runs, cache_dtype
        self._page_bytes: dict[int, int] = {}  # by window, in the order of their tables
        self._state_bytes = 0
        self._appended: dict[tuple[View, View], Mixer] = {}

    @property
    def operators(self) -> dict[str, Callable[..., View]]:
        lowerings: dict[Any, Any] = {
            attention: self._attend,
            attention_both_ways: self._attend_both_ways,
            convolution: self._convolve,
            delta_rule: self._advance,
        }
        return {f"{__name__}.{function.__name__}": lower for function, lower in lowerings.items()}

    def _place(self, layer: int, shape: Attention | Convolution | DeltaRule) -> Cached:
        if any(
            node.cached.layer == layer and type(node.cached.shape) is type(shape) for node in self.writers
        ):
            raise RefusedError(f"layer {layer} writes to its cache twice")
        if isinstance(shape, Attention):
            offset = self._page_bytes.get(shape.window, 0)
            self._page_bytes[shape.window] = offset + shape.page_bytes
            return Cached(layer, shape, offset, list(self._page_bytes).index(shape.window))
        cached = Cached(layer, shape, self._state_bytes)
        self._state_bytes += in_lines(cached.nbytes)
        return cached

    def _operands(self, *views: View | None) -> tuple[View, ...]:
        return self._runs, *(view.contiguous for view in views if view is not None)

    def _attend(self, q: View, k: View, v: View, sinks: View | None, *, layer: int, **options: Any) -> View:
        """A layer that attends to the very keys and values of an earlier one reads that layer's cache."""
        heads, kv_heads, size = _numbers(q.shape[1], k.shape[1], q.shape[3])
        shape = Attention(heads, kv_heads, size, dtype=self._cache_dtype, **options)
        if (append := self._appended.get((k, v))) is None:
            append = self._appended[k, v] = Append(
                q.shape[:1], self._operands(k, v), self._place(layer, shape)
            )
            self.writers.append(append)
        elif append.cached.shape != shape:
            raise RefusedError("layers that share their keys and values attend in different ways")
        operands = self._operands(append.view(), q, sinks)
        return Attend((q.shape[0], 1, heads, size), operands, append.cached).view()

    def _attend_both_ways(self, q: View, k: View, v: View, *, scale: float, reach: int) -> View:
        heads, kv_heads, size = _numbers(q.shape[1], k.shape[1], q.shape[3])
        shape = BothWays(heads, kv_heads, size, scale, reach, rounds=self._cache_dtype != "float32")
        self.both_ways.append(AttendBothWays((q.shape[0], 1, heads, size), self._operands(q, k, v), shape))
        return self.both_ways[-1].view()

    def _convolve(self, x: View, weight: View, *, layer: int) -> View:
        channels, taps = _numbers(*weight.shape)
        if taps < 2:
            raise RefusedError("a convolution has only one tap")
        cached = self._place(layer, Convolution(channels, taps, weight.dense.node.dtype))
        self.writers.append(Recur(x.shape, (*self._operands(x), weight.dense), cached))
        return self.writers[-1].view()

    def _advance(self, q: View, k: View, v: View, decay: View, beta: View, *, layer: int) -> View:
        if q.shape != k.shape or not decay.shape == beta.shape == v.shape[:3]:
            raise RefusedError("the delta rule's operands have heads of different sizes")
        cached = self._place(layer, DeltaRule(*_numbers(v.shape[2], *k.shape[2:], v.shape[3])))
        self.writers.append(Recur(v.shape, self._operands(q, k, v, decay, beta), cached))
        return self.writers[-1].view()


def _numbers(*shape: Any) -> list[int]:
    return list(map(int, shape))
