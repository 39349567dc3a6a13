"""From a module and its example inputs to a graph, for as many batch sizes as the module allows."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from qbench.runtime import _guards
from qbench.runtime._fallback import leaves
from qbench.runtime._graph import Given, Node, Scalar, View, apply, as_view, stored
from qbench.runtime._guards import Guards, RefusedError, RetraceError
from qbench.runtime._proxies import Traced, TracedNumber, TracedTensor
from qbench.runtime._signature import Fixed, Parameter, Signature, check_dense
from qbench.runtime._tracer import NATIVE_DTYPES, Tracer
from qbench_kernels.graph.sizes import BATCH


@dataclass(frozen=True)
class Output:
    view: View
    dtype: torch.dtype


@dataclass(frozen=True)
class Graph:
    signature: Signature
    outputs: list[Any]  # each an Output, a Scalar or a constant
    structure: pytree.TreeSpec


def capture(module: Callable[..., Any], examples: Sequence[Any], *, fallback: bool) -> Graph:
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        examples = tuple(_checked_example(index, example) for index, example in enumerate(examples))
        expected = _run_eagerly(module, examples)
        fixed_by, pinned = "", set[int]()
        for batched in _batched_inputs(examples):
            while True:
                batch = len(examples[batched[0]]) if batched else 1
                guards = Guards(examples, batch, pinned=set(pinned))
                graph = _attempt(module, expected, batched, guards, fallback)
                if guards.fixed_by or guards.pinned == pinned:
                    break
                pinned = guards.pinned
            if graph is not None and not guards.fixed_by:
                guards.inputs, guards.fixed_by = (), "" if batched else fixed_by
                return graph
            fixed_by = fixed_by or guards.fixed_by
    raise AssertionError("a trace with no batch has none to fix")


def _checked_example(index: int, example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        check_dense(index, example)
        return example.detach()
    if example is None or isinstance(example, bool | str):
        return example
    if isinstance(example, numbers.Real):
        return int(example) if isinstance(example, numbers.Integral) else float(example)
    raise TypeError(
        f"input {index} must be a torch tensor, a number, a string or None, not {type(example).__name__}"
    )


def _copy(example: Any) -> Any:
    is_tensor = isinstance(example, torch.Tensor)
    return example.clone(memory_format=torch.contiguous_format) if is_tensor else example


def _run_eagerly(module: Callable[..., Any], examples: tuple[Any, ...]) -> Any:
    buffers = dict(module.named_buffers()) if isinstance(module, torch.nn.Module) else {}
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    try:
        expected = module(*map(_copy, examples))
    except Exception as error:
        raise ValueError(f"the module fails on its example inputs: {error}") from error
    after = dict(module.named_buffers()) if isinstance(module, torch.nn.Module) else {}
    changed = [name for name, old in before.items() if not _is_close(after.get(name), old, 0)]
    for name in changed:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffers[name].copy_(before[name]))  # type: ignore[attr-defined]
    if changed:
        raise RefusedError(
            f"cannot compile a module that changes its buffer {changed[0]}; is it in eval mode?"
        )
    return expected


def _is_close(a: Any, b: Any, tolerance: float) -> bool:
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return type(a) is type(b) and (a is b or a == b or (a != a and b != b))
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)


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
    token, pinned = _guards.current.set(guards), set(guards.pinned)
    try:
        with _no_proxies_left(module):
            return _trace(module, expected, batched, guards, Tracer(fallback=fallback))
    except Exception as error:
        if isinstance(error, RetraceError) or guards.fixed_by or guards.pinned != pinned:
            return None
        if isinstance(error, RefusedError):
            raise ValueError(str(error)) from error
        if not batched:
            raise ValueError(f"cannot trace the module: {error}") from error
        guards.fixed_by = f"with a batch size that varies, the trace fails ({error})"
        return None
    finally:
        _guards.current.reset(token)


@contextlib.contextmanager
def _no_proxies_left(module: Any) -> Iterator[None]:
    """An attribute in which the module keeps a value of its last call gets the earlier one back."""
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    saved = [(vars(part), dict(vars(part))) for part in parts]
    try:
        yield
    finally:
        for attributes, before in saved:
            for name, value in list(attributes.items()):
                if value is not before.get(name) and any(isinstance(leaf, Traced) for leaf in leaves(value)):
                    attributes[name] = before.get(name)


def _trace(
    module: Callable[..., Any], expected: Any, batched: list[int], guards: Guards, tracer: Tracer
) -> Graph:
    parameters: list[Parameter] = []
    arguments: list[Any] = []
    for index, example in enumerate(map(_copy, guards.inputs)):
        if isinstance(example, torch.Tensor):
            shape = (BATCH, *example.shape[1:]) if index in batched else tuple(example.shape)
            parameters.append(given := Given(shape, (), example.dtype, index))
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

    wanted = pytree.tree_leaves(expected)
    found = [result.example if isinstance(result, Traced) else result for result in results]
    agree = len(found) == len(wanted) and all(map(_is_close, found, wanted, [1e-3] * len(found)))
    if not agree and not tracer.is_random:
        raise RefusedError(
            "the trace does not give what the module gives; does the module keep state, test for "
            "isinstance(x, torch.Tensor), or return an object of its own class?"
        )
    taken: set[Node] = set()
    return Graph(Signature(parameters, guards), [_output(result, taken) for result in results], structure)


def _input(index: int) -> Callable[[Sequence[Any], int], Any]:
    return lambda inputs, batch: inputs[index]


def _output(result: Any, taken: set[Node]) -> Any:
    """Each native output gets a buffer of its own."""
    if isinstance(result, TracedNumber):
        return result.scalar
    if not isinstance(result, TracedTensor | torch.Tensor):
        return result
    view = result.value if isinstance(result, TracedTensor) else as_view(result)
    if result.dtype in NATIVE_DTYPES:
        view = apply("copy", view) if view.node in taken else stored(view)
        taken.add(view.node)
    return Output(view, result.dtype)
