"""A capture that eager torch has confirmed. A graph cannot keep state, or branch on the type of a number.

The example alone may hide either: zeros added to a sum change nothing. So the module is also run and traced
on a probe, which has random values in place of the example's.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qbench._arrays import check_memory
from qbench._graph.nodes import Scalar
from qbench._torch.private import pytree
from qbench.runtime import _capture
from qbench.runtime._capture import Graph, copied, is_close
from qbench.runtime._proxies import KEEPS_STATE, kept_number
from qbench.runtime._signature import check_dense
from qbench.runtime._state import Snapshot

Module = Callable[..., Any]


def verified_capture(module: Module, examples: Sequence[Any], *, fallback: bool) -> Graph:
    with _capture.plain_torch():
        examples = tuple(_checked_example(index, example) for index, example in enumerate(examples))
        fresh, random_state = Snapshot(module), torch.get_rng_state()
        try:
            expected = _run_eagerly(module, examples)
            is_random, settled = not random_state.equal(torch.get_rng_state()), Snapshot(module)
            graph = _capture.capture(module, examples, expected, fallback=fallback, reset=settled.restore)
            if settled.has_written_tensor():
                raise ValueError(KEEPS_STATE)
            # What the trace left in the module is still there, and refuses to be used again.
            settled.replace_changed_numbers(kept_number)
            probe = _probe(examples, graph)
            found = _capture.trace_again(module, graph, probe, examples, fallback=fallback)

            def from_fresh(inputs: tuple[Any, ...]) -> Any:
                fresh.restore()
                if is_random:  # a first call that draws weights has to draw the same ones
                    torch.set_rng_state(random_state)
                return _outcome(module, inputs)

            if not graph.is_random:
                wanted = from_fresh(probe)
                if found is not None and wanted is not None and not is_close(found, wanted):
                    raise ValueError(_capture.DISAGREES)
                _guard_types(graph, probe, lambda inputs: is_close(from_fresh(inputs), wanted))
        except BaseException:
            fresh.restore()
            raise
        settled.restore()
    return graph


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


def _run_eagerly(module: Module, examples: tuple[Any, ...]) -> Any:
    model = module if isinstance(module, torch.nn.Module) else torch.nn.Module()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not torch.nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided:
            check_memory(tensor, name)
    buffers = dict(model.named_buffers())
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    try:
        expected = module(*map(copied, examples))
    except Exception as error:
        raise ValueError(f"the module fails on its example inputs: {error}") from error
    after = dict(model.named_buffers())
    if changed := [name for name, old in before.items() if not is_close(after.get(name), old, 0)]:
        for name in changed:
            buffers[name].copy_(before[name])
        raise ValueError(f"cannot compile a module that changes its buffer {changed[0]}; is it in eval mode?")
    return expected


def _probe(examples: tuple[Any, ...], graph: Graph) -> tuple[Any, ...]:
    """Integer tensors stay, since they may be indices. Numbers are whole, to fit an int and a float."""
    random = torch.Generator().manual_seed(0)

    def changed(example: Any, parameter: Any) -> Any:
        if isinstance(parameter, Scalar):
            return type(example)(3 if example == 2 else 2)
        if isinstance(example, torch.Tensor) and example.is_floating_point():
            return (example + torch.randn(example.shape, generator=random, device="cpu")).to(example.dtype)
        return example

    return tuple(map(changed, examples, graph.signature.parameters))


def _outcome(module: Module, inputs: tuple[Any, ...]) -> list[Any] | None:
    """None if the inputs are outside the domain of some operator."""
    try:
        return pytree.tree_leaves(module(*map(copied, inputs)))
    except Exception:
        return None


def _guard_types(graph: Graph, probe: tuple[Any, ...], agrees: Callable[[tuple[Any, ...]], bool]) -> None:
    """Where the module treats an int and a float of one value differently, accept only the example's type."""
    for index, parameter in enumerate(graph.signature.parameters):
        value = probe[index]
        if isinstance(parameter, Scalar):
            other = float(value) if type(value) is int else int(value)
            if not agrees((*probe[:index], other, *probe[index + 1 :])):
                graph.signature.guards.types[index] = type(value)
