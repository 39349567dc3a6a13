"""An operator that we lack, as a node that calls torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from qbench._graph.guards import BATCH_SOURCE, current_guards, fix_batch, pin
from qbench._graph.nodes import View, stored
from qbench.runtime._nodes import Given, InTorch
from qbench.runtime._proxies import TracedNumber, TracedTensor, evaluated, refuse_data_dependence
from qbench_kernels.graph import sizes
from qbench_kernels.graph.sizes import Size, Sizes

# Their results' shapes depend on their operands' values.
_DATA_DEPENDENT = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(tree, found.append)
    return found


def results_of(result: Any) -> list[Any]:
    """Without a None, such as attention gives for the weights that were not asked for."""
    return [leaf for leaf in leaves(result) if leaf is not None]


@dataclass
class Call:
    """A torch call on proxies and constants."""

    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    first: Any
    originals: list[Any]  # the operands as they came: a packed layer's handle keeps its weights alive
    in_place: bool = False  # whether it writes to `first`

    @property
    def leaves(self) -> list[Any]:
        return leaves((self.args, self.kwargs))

    def run(self, convert: Callable[[Any], Any]) -> Any:
        args, kwargs = map_aggregate((self.args, self.kwargs), convert)
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class _Operand:
    index: int


def record(call: Call, examples: list[torch.Tensor]) -> list[View]:
    tensors = list({id(leaf): leaf for leaf in call.leaves if isinstance(leaf, TracedTensor)}.values())
    masked = call.name.strip("_") == "getitem" and any(
        t.dtype is torch.bool for t in tensors if t is not call.first
    )
    if masked or call.name in _DATA_DEPENDENT or (call.name == "where" and len(call.leaves) == 1):
        refuse_data_dependence(f"calls {call.name} for a result whose shape depends on values")
    for leaf in call.leaves:  # an integer argument may decide a shape
        if isinstance(leaf, TracedNumber) and isinstance(leaf.example, int):
            pin(leaf.scalar.sources - {BATCH_SOURCE})
    run = _runner(call, tensors)
    operands = tuple(_whole(tensor.value) for tensor in tensors)
    node = InTorch((), operands, tuple(tensor.dtype for tensor in tensors), run)
    shapes = _result_shapes(call, run, tensors, examples)
    return [Given(shapes[i], (node.view(),), i, example.dtype).view() for i, example in enumerate(examples)]


def _whole(view: View) -> View:
    return view if isinstance(view.node, Given) and view.is_whole else stored(view)


def _runner(call: Call, tensors: list[TracedTensor]) -> Callable[..., list[torch.Tensor]]:
    """The call as a function of its tensors, which holds on to no example."""
    places = {id(tensor): _Operand(index) for index, tensor in enumerate(tensors)}

    def placeholder(leaf: Any) -> Any:
        return leaf.scalar if isinstance(leaf, TracedNumber) else places.get(id(leaf), leaf)

    args, kwargs = map_aggregate((call.args, call.kwargs), placeholder)
    constants = [
        leaf
        for leaf in call.originals
        if isinstance(leaf, torch.Tensor) and not isinstance(leaf, TracedTensor)
    ]
    template = Call(call.name, call.function, args, kwargs, None, constants)
    written = places[id(call.first)].index if call.in_place else None

    def run(operands: Sequence[torch.Tensor], inputs: Sequence[Any], batch: int) -> list[torch.Tensor]:
        operands = [tensor.clone() if index == written else tensor for index, tensor in enumerate(operands)]
        result = template.run(
            lambda leaf: (
                operands[leaf.index] if isinstance(leaf, _Operand) else evaluated(leaf, inputs, batch)
            )
        )
        return results_of(result) if written is None else [operands[written]]

    return run


def _result_shapes(
    call: Call,
    run: Callable[..., list[torch.Tensor]],
    tensors: list[TracedTensor],
    examples: list[torch.Tensor],
) -> list[Sizes]:
    """Each size as a polynomial, from runs with other batch sizes. Every real call checks them again."""
    guards = current_guards.get()
    numbers = [leaf.scalar for leaf in call.leaves if isinstance(leaf, TracedNumber)]
    is_static = all(isinstance(size, int) for tensor in tensors for size in tensor.value.shape)
    if is_static and not any(BATCH_SOURCE in number.sources for number in numbers):
        return [tuple(example.shape) for example in examples]
    reason = f"the result of {call.name} does not follow the batch size"
    batches, results = [guards.batch + extra for extra in (0, 1, 6)], [examples]
    for batch in batches[1:]:
        try:
            results.append(run([_resized(tensor, batch) for tensor in tensors], guards.inputs, batch))
        except Exception:
            fix_batch(reason)
    if len({tuple(tensor.ndim for tensor in result) for result in results}) > 1:
        fix_batch(reason)

    def fitted(found: Sequence[int]) -> Size:
        slope = found[1] - found[0]
        square = sizes.BATCH * sizes.BATCH * (found[1] // batches[1] ** 2)
        for size in (slope * (sizes.BATCH - batches[0]) + found[0], square):
            if [sizes.at(size, batch) for batch in batches] == list(found):
                return size
        fix_batch(reason)

    versions = zip(*results, strict=True)
    return [tuple(map(fitted, zip(*(tensor.shape for tensor in same), strict=True))) for same in versions]


def _resized(tensor: TracedTensor, batch: int) -> torch.Tensor:
    """The example, repeated to fill another batch: its values are valid where zeros may not be."""
    example = tensor.example
    shape = [sizes.at(size, batch) for size in tensor.value.shape]
    if not example.numel():
        return example.new_zeros(shape)
    for axis, size in enumerate(shape):
        example = example.index_select(axis, torch.arange(size) % example.shape[axis])
    return example
