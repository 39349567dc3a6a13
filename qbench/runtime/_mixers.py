"""The only operators of a decoder's step in which tokens meet: attention, convolution and the delta rule.

The functions are what the traced model calls. On real tensors each is only a stand-in, which depends on all
of its operands but keeps the tokens apart.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from qbench.runtime._decoder_operators import constant_matrix
from qbench.runtime._graph import Operator, View
from qbench.runtime._guards import RefusedError
from qbench.runtime._phases import Piece
from qbench.runtime._proxies import TracedTensor
from qbench_kernels.attention.cache import Attention, State
from qbench_kernels.attention.convolution import Convolution
from qbench_kernels.attention.delta_rule import DeltaRule
from qbench_kernels.attention.tasks import AttentionTasks
from qbench_kernels.codegen.tables import absolute
from qbench_kernels.graph import sizes

_TYPICAL_DEPTH = 256  # positions, for guessing attention's work before the cache's length is known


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


class Cached(NamedTuple):
    """What one operator keeps from step to step."""

    layer: int
    shape: Attention | Convolution | DeltaRule
    slot: int  # the number of its `State`, which attention layers of one window share


@dataclass(eq=False, repr=False)
class Attend(Operator):
    """Its operands are the step's states, the queries, two more, and perhaps the sinks.

    The two are the keys and values to append, or else both the result of the layer that has appended them.
    """

    cached: Cached
    before: int  # the `position_bytes` of the earlier layers in its slot
    appends: bool = True
    is_last: bool = False  # then only the tokens that are kept need its result

    def pieces(self, binding: Any, rows: int, *addresses: Any) -> Iterator[Piece]:
        y, states, queries, keys, values, sinks = [*addresses, *absolute(0)][:6]
        state, batch, shape = _state(states, self.cached), binding.batch, self.cached.shape
        assert isinstance(shape, Attention)
        length = batch.kept if self.is_late else batch.length
        tasks = AttentionTasks(
            binding.isa, shape, self.before, rows, length, binding.threads, batch.length - length
        )
        # The cache is no block, so the append counts as a write to what the next task writes.
        partials = (binding.block((self, "partials"), nbytes), 0) if (nbytes := tasks.partials_bytes) else y
        size = sizes.at(self.numel, rows)
        if self.appends:
            yield Piece(tasks.append(state, keys, values), partials[0], size, True)
        if not self.is_last or batch.kept:
            task = tasks.attend(state, queries, sinks, partials, y)
            yield Piece(task, partials[0], 8 * _TYPICAL_DEPTH * size, after=() if self.appends else keys[:1])
            if nbytes:
                yield Piece(tasks.combine(sinks, partials, y), y[0], 4 * size, True)


@dataclass(eq=False, repr=False)
class Recur(Operator):
    """Its operands are the step's states, and then its kernel's, but for the weights."""

    cached: Cached
    weights: tuple[torch.Tensor, ...] = ()  # which are read where they lie

    def pieces(self, binding: Any, rows: int, *addresses: Any) -> Iterator[Piece]:
        (y, states, *others), shape, length = addresses, self.cached.shape, binding.batch.length
        assert not isinstance(shape, Attention)
        operands = [
            y,
            _state(states, self.cached),
            *others,
            *absolute(*(each.data_ptr() for each in self.weights)),
        ]
        task = shape.task(binding.isa, rows // length, length, binding.threads, operands)
        calls = [call._replace(owner=self.weights) for call in task.calls]
        yield Piece(task._replace(calls=calls), y[0], rows * shape.work_per_token)


def _state(states: Any, cached: Cached) -> Any:
    return states[0], states[1] + cached.slot * ctypes.sizeof(State)


class Mixers:
    """Lowers the calls of one trace. `states` gives the input that holds a `State` for each slot."""

    def __init__(self, states: Callable[[], View], cache_dtype: str) -> None:
        self.writers: list[Attend | Recur] = []  # the nodes that write to the cache, in order
        self._states, self._cache_dtype = states, cache_dtype
        self._slots: dict[Hashable, int] = {}
        self._appended: dict[tuple[View, View], Attend] = {}

    @property
    def operators(self) -> dict[str, Callable[..., View]]:
        lowerings: dict[Any, Any] = {
            attention: self._attend,
            convolution: self._convolve,
            delta_rule: self._advance,
        }
        return {f"{__name__}.{function.__name__}": lower for function, lower in lowerings.items()}

    def _cached(self, layer: int, shape: Attention | Convolution | DeltaRule) -> Cached:
        if any(
            node.cached.layer == layer and type(node.cached.shape) is type(shape) for node in self.writers
        ):
            raise RefusedError(f"layer {layer} writes to its cache twice")
        slot = shape.window if isinstance(shape, Attention) else (layer, shape)
        return Cached(layer, shape, self._slots.setdefault(slot, len(self._slots)))

    def _operands(self, *views: View | None) -> tuple[View, ...]:
        return tuple(view.contiguous for view in (self._states(), *views) if view is not None)

    def _attend(self, q: View, k: View, v: View, sinks: View | None, *, layer: int, **options: Any) -> View:
        heads, kv_heads, size = _numbers(q.shape[1], k.shape[1], q.shape[3])
        shape = Attention(heads, kv_heads, size, dtype=self._cache_dtype, **options)
        result = (q.shape[0], 1, heads, size)
        if owner := self._appended.get((k, v)):
            if owner.cached.shape != shape:
                raise RefusedError("layers that share their keys and values attend in different ways")
            operands = self._operands(q, owner.view(), owner.view(), sinks)
            return Attend(result, operands, owner.cached, owner.before, appends=False).view()
        cached = self._cached(layer, shape)
        earlier: list[Any] = [node.cached.shape for node in self.writers if node.cached.slot == cached.slot]
        node = Attend(
            result, self._operands(q, k, v, sinks), cached, sum(each.position_bytes for each in earlier)
        )
        self._appended[k, v] = node
        self.writers.append(node)
        return node.view()

    def _convolve(self, x: View, weight: View, *, layer: int) -> View:
        matrix = constant_matrix(weight)
        if matrix is None or matrix.dtype is not torch.float32 or matrix.shape[1] < 2:
            raise RefusedError("a convolution's weights are no float32 matrix of several taps")
        shape = Convolution(*matrix.shape)
        self.writers.append(Recur(x.shape, self._operands(x), self._cached(layer, shape), (matrix,)))
        return self.writers[-1].view()

    def _advance(self, q: View, k: View, v: View, decay: View, beta: View, *, layer: int) -> View:
        if q.shape != k.shape or not decay.shape == beta.shape == v.shape[:3]:
            raise RefusedError("the delta rule's operands have heads of different sizes")
        shape = DeltaRule(*_numbers(v.shape[2], *k.shape[2:], v.shape[3]))
        self.writers.append(Recur(v.shape, self._operands(q, k, v, decay, beta), self._cached(layer, shape)))
        return self.writers[-1].view()


def _numbers(*shape: Any) -> list[int]:
    return list(map(int, shape))
