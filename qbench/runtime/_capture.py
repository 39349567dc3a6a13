"""From a module and its example inputs to a graph, for as many batch sizes as the module allows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qbench._arrays import as_numpy
from qbench._graph.guards import (
    Guards,
    RefusedError,
    RetraceError,
    current_guards,
)
from qbench._graph.nodes import Node, Scalar, View, apply, as_view, stored
from qbench._graph.program import Weights
from qbench._measure import comparison
from qbench._torch.private import pytree
from qbench.runtime._nodes import Given
from qbench.runtime._proxies import KEEPS_STATE, Traced, TracedNumber, TracedTensor
from qbench.runtime._signature import Fixed, Parameter, Signature
from qbench.runtime._tracer import NATIVE_DTYPES, Tracer
from qbench_kernels.graph.sizes import BATCH

DISAGREES = (
    "the trace does not give what the module gives; does the module keep state between calls, test the "
    "type of a number or the exact type of a tensor, or return an object of its own class?"
)


@dataclass(frozen=True)
class Output:
    view: View
    torch_dtype: torch.dtype


@dataclass(frozen=True)
class Graph:
    signature: Signature
    outputs: list[Any]  # each an Output, a Scalar or a constant
    structure: Any  # a pytree's
    is_random: bool  # whether an operator that torch runs draws random numbers
    weights: Weights  # the packed ones


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def capture(
    module: Callable[..., Any],
    examples: tuple[Any, ...],
    expected: Any,
    *,
    fallback: bool,
    reset: Callable[[], None],
) -> Graph:
    """`expected` is what the module gives for the examples. `reset` undoes what a trace has left in it."""
    fixed_by, pinned = "", set[int]()
    for batched in _batched_inputs(examples):
        while True:
            reset()
            guards = Guards(examples, len(examples[batched[0]]) if batched else 1, pinned=set(pinned))
            graph = _attempt(module, expected, batched, guards, fallback)
            if guards.fixed_by or guards.pinned == pinned:
                break
            pinned = guards.pinned
        if graph is not None and not guards.fixed_by:
            guards.inputs, guards.fixed_by = (), "" if batched else fixed_by
            return graph
        fixed_by = fixed_by or guards.fixed_by
    raise AssertionError("a trace with no batch has none to fix")


def trace_again(
    module: Callable[..., Any],
    graph: Graph,
    probe: tuple[Any, ...],
    examples: tuple[Any, ...],
    *,
    fallback: bool,
) -> list[Any] | None:
    """The results on the probe. None if an operator refuses its values; then the examples are traced."""
    first = graph.signature.guards
    batched = [
        each.index for each in graph.signature.parameters if isinstance(each, Given) and BATCH in each.shape
    ]
    for inputs in (probe, examples):
        guards = Guards(inputs, first.batch, pinned=set(first.pinned))
        try:
            found = trace(module, batched, guards, Tracer(fallback=fallback))[1]
            return found if inputs is probe else None
        except Exception as error:
            if inputs is examples or isinstance(error, RefusedError):
                raise ValueError(str(error) if isinstance(error, RefusedError) else KEEPS_STATE) from error
    return None


def copied(example: Any) -> Any:
    is_tensor = isinstance(example, torch.Tensor)
    return example.clone(memory_format=torch.contiguous_format) if is_tensor else example


def is_close(found: Any, wanted: Any, tolerance: float = 1e-4) -> bool:
    """Both come from torch's own kernels, so only a fused path of a module's can make them differ at all."""
    try:
        a, b = (comparison.snapshot(each, copy=False) for each in (found, wanted))
        comparison.check(a, b, tolerance, metric=comparison.PEAK_ERROR)
    except comparison.Mismatch:
        return False
    return True


def _batched_inputs(examples: tuple[Any, ...]) -> Iterator[list[int]]:
    """The inputs whose first axis may be the batch: all that share a length, then fewer, then none."""
    lengths = {i: len(x) for i, x in enumerate(examples) if isinstance(x, torch.Tensor) and x.ndim}
    # A length of one beside a longer one is there to be broadcast.
    batch = next((length for length in lengths.values() if length != 1), 1)
    alike = [index for index, length in lengths.items() if length == batch]
    ranks = {index: examples[index].ndim for index in alike}
    choices = [alike, [index for index in alike if ranks[index] == max(ranks.values())]]
    choices += [alike[:count] for count in range(len(alike) - 1, -1, -1)]
    if batch != 1 and lengths[first := next(iter(lengths))] == 1:
        # Unless the longer ones are weights, and the first input is a batch of one.
        choices.insert(-1, [first])
    for place, choice in enumerate(choices):
        if choice not in choices[:place]:
            yield choice


def _attempt(
    module: Callable[..., Any], expected: Any, batched: list[int], guards: Guards, fallback: bool
) -> Graph | None:
    """None if the trace has to start again, under the guards that it leaves behind."""
    pinned = set(guards.pinned)
    try:
        graph, found = trace(module, batched, guards, Tracer(fallback=fallback))
        if not graph.is_random and not is_close(found, pytree.tree_leaves(expected)):
            raise RefusedError(DISAGREES)
        return graph
    except Exception as error:
        if isinstance(error, RetraceError) or guards.fixed_by or guards.pinned != pinned:
            return None
        if isinstance(error, RefusedError):
            raise ValueError(str(error)) from error
        if not batched:
            raise ValueError(f"cannot trace the module: {error}") from error
        guards.fixed_by = f"with a batch size that varies, the trace fails ({error})"
        return None


def trace(
    module: Callable[..., Any], batched: list[int], guards: Guards, tracer: Tracer
) -> tuple[Graph, list[Any]]:
    """The graph, and the leaves of the result on `guards.inputs`."""
    token = current_guards.set(guards)
    try:
        return _trace(module, batched, guards, tracer)
    finally:
        current_guards.reset(token)


def _trace(
    module: Callable[..., Any], batched: list[int], guards: Guards, tracer: Tracer
) -> tuple[Graph, list[Any]]:
    parameters: list[Parameter] = []
    arguments: list[Any] = []
    for index, example in enumerate(map(copied, guards.inputs)):
        if isinstance(example, torch.Tensor):
            shape = (BATCH, *example.shape[1:]) if index in batched else tuple(example.shape)
            parameters.append(given := Given(shape, (), index, example.dtype))
            tracer.inputs.append(TracedTensor(tracer, given.view(), example))
            arguments.append(tracer.inputs[-1])
        elif type(example) in (int, float) and index not in guards.pinned:
            parameters.append(scalar := Scalar((), (), _input(index), example, frozenset([index]), index))
            arguments.append(TracedNumber(tracer, scalar.view(), example))
        else:
            parameters.append(Fixed(example))
            arguments.append(example)
    results, structure = pytree.tree_flatten(tracer.run(module, arguments))
    results = [tracer.current(result) for result in results]
    found = [result.example if isinstance(result, Traced) else result for result in results]
    taken: set[Node] = set()
    outputs = [_output(result, taken) for result in results]
    return Graph(Signature(parameters, guards), outputs, structure, tracer.is_random, tracer.weights), found


def _input(index: int) -> Callable[[Sequence[Any], int], Any]:
    return lambda inputs, batch: inputs[index]


def _output(result: Any, taken: set[Node]) -> Any:
    """Each native output gets a buffer of its own."""
    if isinstance(result, TracedNumber):
        return result.scalar
    if not isinstance(result, torch.Tensor):
        return result
    if not isinstance(result, TracedTensor) and result.dtype not in NATIVE_DTYPES:
        return result
    view = result.value if isinstance(result, TracedTensor) else as_view(as_numpy(result))
    if result.dtype in NATIVE_DTYPES:
        view = apply("copy", view) if view.node in taken else stored(view)
        taken.add(view.node)
    return Output(view, result.dtype)
