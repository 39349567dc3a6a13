"""A model's step, from token ids to logits or hidden states, and the passes that make it from a traced graph.

The model is traced on a batch of single tokens, so its graph takes any tokens of any sequences. That is right
only if tokens meet in mixers alone, which `build` checks.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qbench._graph import nodes
from qbench._graph.fusion import Operation, fuse_nodes
from qbench._graph.nodes import Cached, Input, Mixer, Node, View, Weight
from qbench_kernels.codegen import tables
from qbench_kernels.graph import sizes
from qbench_kernels.graph.sizes import BATCH

# What follows from a tensor of up to this many elements is computed once, and so is a copy of it.
MOST_COPIED = 1 << 14
MOST_POSITIONS = 1 << 24  # that float32 tells apart


class StepInputs(NamedTuple):
    """In the order of their slots, which the address of the logits follows."""

    ids: Input
    positions: Input
    furthest: Input  # the greatest position of each token's text, of which a step may be only a part
    runs: Input  # the description of the ragged step
    kept_runs: Input  # and of its tokens whose logits are wanted
    kept_rows: Input  # the places of those among all
    types: Input  # which part of a pair each token is in; only an encoder reads them

    @classmethod
    def new(cls) -> StepInputs:
        numbers = [Input((BATCH, 1), (), index, dtype="int32") for index in range(3)]
        runs, kept_runs = (Input((), (), index, dtype="int64") for index in (3, 4))
        kept_rows = Input((BATCH,), (), 5, dtype="int32")
        kept_rows.kept_tokens_only = True
        types = Input((BATCH, 1), (), 6, dtype="int32")
        return cls(*numbers, runs, kept_runs, kept_rows, types)  # type: ignore[call-arg]


@dataclass(frozen=True)
class StepGraph:
    """It holds no value of any weight, so it serves every model with this config and these types."""

    prologue: list[Operation]  # what follows from the weights alone
    operations: list[Operation]
    slots: dict[Node, int]
    weights: dict[str, str]  # the dtype of each
    cached: list[Cached]  # none in an encoder, whose steps hold whole texts
    vocabulary: int  # the numbers in a token's output: its logits, or its hidden state
    embeddings: int  # the number that ids have to stay below
    position_rows: int  # and positions, if they index a table; or else zero
    type_rows: int  # and token types
    padding_id: int | None = None  # of a model that counts positions on from it, as RoBERTa does
    context: int = MOST_POSITIONS
    short_context: int | None = None  # the positions that LongRoPE's short factors serve


def build(inputs: StepInputs, logits: View, writers: Sequence[Node]) -> StepGraph:
    """`writers` are the nodes that write to the cache, or an encoder's attention, in order.

    A graph that is no step is a ValueError.
    """
    if not set(traced := nodes.ancestors([logits])).issuperset(writers):
        raise ValueError("a layer's result is not used")
    limits = _index_limits(traced)
    _keep_wanted_tokens(traced, writers[-1], inputs)
    prologue, operations, fixed = list[Operation](), list[Operation](), set[Node]()
    for node in (every := nodes.ancestors([logits])):
        if isinstance(node, nodes.Scalar):
            raise ValueError("the model computes with the number of tokens")
        is_shared = isinstance(node.numel, int) and not isinstance(node, Input)
        if is_shared and fixed.issuperset(view.node for view in node.operands):
            fixed.add(node)
    for operation in fuse_nodes(every, {logits.node}, fuse=True):
        if operation.node in fixed:
            if any(isinstance(node, Weight) and _is_large(node) for node, _ in operation.operands):
                raise ValueError("a layer computes its weights from others")
        elif not (operation.units_per_token or (operation.kernel is None and operation.node.shape)):
            raise ValueError(f"tokens may meet in {', '.join(operation.names)}")
        (prologue if operation.node in fixed else operations).append(operation)
    return StepGraph(
        prologue,
        operations,
        {node: slot for slot, node in enumerate([*inputs, logits.node], tables.FIRST_FREE_SLOT)},
        {
            each.name: each.dtype
            for node in every
            if isinstance(each := getattr(node, "weight", node), Weight)
        },
        [node.cached for node in writers if isinstance(node, Mixer)],
        sizes.per_token(logits.numel),
        limits.get(inputs.ids, MOST_POSITIONS),
        limits.get(inputs.positions, 0),
        limits.get(inputs.types, 0),
    )


def _is_large(node: Node) -> bool:
    return sizes.at(node.numel, 0) > MOST_COPIED


def _keep_wanted_tokens(traced: Sequence[Node], last: Node, inputs: StepInputs) -> None:
    """What follows the last writer runs only for the tokens whose output is wanted."""
    kept: dict[Node, Node] = {inputs.runs: inputs.kept_runs}

    def rerouted(view: View) -> View:
        node = view.node
        if node not in kept:
            if node.kept_tokens_only or isinstance(node.numel, int) or isinstance(node, nodes.Append):
                return view
            cols = sizes.per_token(node.numel)
            table = View(node, (BATCH, cols), (cols, 1))
            kept[node] = nodes.Rows(node.shape, (table, inputs.kept_rows.view()))
            kept[node].serial, kept[node].kept_tokens_only = last.serial + 0.5, True
        return View(kept[node], view.shape, view.strides, view.offset)

    for node in traced:
        if isinstance(node.numel, int):
            continue
        if not (sizes.per_token(node.shape[0]) and sizes.per_token(node.numel)):
            raise ValueError(f"the result of {node.origin[1]} is not laid out by tokens")
        if node.serial > last.serial:
            node.operands, node.kept_tokens_only = tuple(map(rerouted, node.operands)), True


def _index_limits(traced: Iterable[Node]) -> dict[Node, int]:
    """For each input that serves as indices, the number that they have to stay below. Others are safe."""
    limits: dict[Node, int] = {}
    for node in traced:
        if not (count := _choices(node)):
            continue
        source = node.operands[-1].node
        while isinstance(source, nodes.Map) and source.function == "copy":
            source = source.operands[0].node
        if isinstance(source, Input):
            limits[source] = min(count, limits.get(source, count))
        elif not (isinstance(source, nodes.TopK) and sizes.at(source.operands[0].shape[-1], 0) <= count):
            raise ValueError(f"the indices of {node.origin[1]} may be out of range")
    return limits


def _choices(node: Node) -> int:
    """If its last operand holds indices, the number of things that they choose from. Otherwise zero."""
    match node:
        case nodes.PackedProduct(by_experts=True):
            return sizes.at(node.weight.shape[0], 0) // sizes.at(node.shape[-1], 0)
        case nodes.PackedRows():
            return sizes.at(node.weight.shape[0], 0)
        case nodes.Rows():
            return sizes.at(node.operands[0].shape[0], 0)
        case nodes.RowMajorExperts():
            return sizes.at(node.operands[1].shape[0], 0)
        case nodes.Gather():
            return sizes.at(node.operands[0].shape[-1], 0)
    return 0
