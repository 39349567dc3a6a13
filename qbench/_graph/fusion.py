"""From a graph to operations. An elementwise node that serves one loop alone is computed inside that loop."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from qbench._graph.nodes import (
    Concatenate,
    Foreign,
    Literal,
    Map,
    Node,
    Operator,
    Product,
    Reduce,
    View,
)
from qbench_kernels.graph import sizes
from qbench_kernels.graph.dense import Matmul
from qbench_kernels.graph.fused import Instruction, Loop
from qbench_kernels.graph.sizes import Size, Sizes

# For each axis of a node, the axis of the loop that runs along it, or None if its size is one.
Axes = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Operation:
    node: Node  # the one that it writes
    operands: Sequence[tuple[Node, Size]]  # each with its offset; the first is the one written
    kernel: Loop | Matmul | None
    names: Sequence[str]  # of the torch calls that it serves
    # Of a loop's first axis, if each token touches only its own part of each operand.
    units_per_token: int = 0


@dataclass(eq=False)
class _Group:
    """A loop over `target`'s elements, and for a reduction over the further axes of `source`."""

    target: View
    source: View
    members: dict[Node, Axes] = field(default_factory=dict)  # youngest first

    @property
    def axes(self) -> Axes:
        return tuple(None if size == 1 else axis for axis, size in enumerate(self.source.shape))


def fuse_nodes(nodes: Sequence[Node], exported: Collection[Node], *, fuse: bool) -> list[Operation]:
    """Without `fuse`, only the parts of one torch call share a loop."""
    # Each use of a node: by whom, in which loop if any, and how the node would lie in that loop.
    uses: dict[Node, list[tuple[Node, _Group | None, Axes | None]]] = defaultdict(list)
    groups: dict[Node, list[_Group]] = {}
    for node in reversed(nodes):
        if isinstance(node, Map):
            places = {(group, axes) for _, group, axes in uses[node]}
            group, axes = places.pop() if len(places) == 1 else (None, None)
            allowed = node not in exported and (
                fuse or all(user.origin == node.origin for user, *_ in uses[node])
            )
            if group is None or axes is None or not allowed:
                group = _Group(node.view(), node.view())
                groups[node], axes = [group], group.axes
            group.members[node] = axes
            for operand in node.operands:
                uses[operand.node].append((node, group, _placement(operand, axes)))
        elif isinstance(node, Reduce | Concatenate):
            groups[node] = [_Group(*pair) for pair in zip(_targets(node), node.operands, strict=True)]
            for part in groups[node]:
                uses[part.source.node].append((node, part, _placement(part.source, part.axes)))
        else:
            for operand in node.operands:
                uses[operand.node].append((node, None, None))

    operations = []
    for node in nodes:
        operations += [_loop_operation(group) for group in groups.get(node, ())]
        if isinstance(node, Product | Operator | Foreign):
            operands = [(view.node, view.offset) for view in (node.view(), *node.operands)]
            operations.append(
                Operation(
                    node, operands, node.kernel if isinstance(node, Product) else None, [node.origin[1]]
                )
            )
    return operations


def _targets(node: Reduce | Concatenate) -> Iterator[View]:
    if isinstance(node, Reduce):
        yield node.view()
        return
    strides = sizes.dense_strides(node.shape)
    start: Size = 0
    for part in node.operands:
        yield View(node, part.shape, strides, start * strides[node.axis])
        start += part.shape[node.axis]


def _placement(view: View, axes: Axes) -> Axes | None:
    """How a view's node lies in a loop, if the loop meets each of the node's elements exactly once."""
    whole = view.node.view()
    seen = [pair for pair in zip(view.shape, view.strides, strict=True) if pair[0] != 1]
    own = list(zip(whole.shape, whole.strides, strict=True))
    along = dict(zip(zip(view.shape, view.strides, strict=True), axes, strict=True))
    if view.offset != 0 or len(set(seen)) != len(seen) or view.numel != whole.numel or view.numel == 0:
        return None
    if set(seen) != {pair for pair in own if pair[0] != 1}:
        return None
    return tuple(None if pair[0] == 1 else along[pair] for pair in own)


def _loop_operation(group: _Group) -> Operation:
    target, shape = group.target, group.source.shape
    operands: dict[tuple[Node, Size, Sizes], int] = {}
    program: dict[Instruction, int] = {}  # by content, so that equal instructions are one
    results: dict[Node, int] = {}

    def emit(name: str, *arguments: int) -> int:
        return program.setdefault((name, arguments), len(program))

    def read(view: View, axes: Axes) -> int:
        if view.node in results:
            return results[view.node]
        if isinstance(view.node, Literal):
            with np.errstate(over="ignore"):
                return emit("bits", int(np.float32(view.node.number).view(np.int32)))
        along = dict(zip(axes, view.strides, strict=True))
        key = (view.node, view.offset, tuple(along.get(axis, 0) for axis in range(len(shape))))
        return emit("load", operands.setdefault(key, len(operands) + 1))

    for member, axes in reversed(group.members.items()):
        assert isinstance(member, Map)
        results[member] = emit(member.function, *[read(operand, axes) for operand in member.operands])
    last = read(group.source, group.axes)

    rank = target.rank
    strides = [(*target.strides, *[0] * (len(shape) - rank)), *(key[2] for key in operands)]
    kept, kept_strides = sizes.collapse(shape[:rank], [each[:rank] for each in strides])
    reduced, reduced_strides = sizes.collapse(shape[rank:], [each[rank:] for each in strides])
    loop = Loop(
        kept + reduced,
        len(kept),
        tuple(a + b for a, b in zip(kept_strides, reduced_strides, strict=True)),
        (*program, ("copy", (last,))),
        target.node.function if isinstance(target.node, Reduce) else "",
        tuple(key[0].dtype for key in operands),
    )
    origins = sorted({node.origin for node in (*group.members, target.node)}, key=lambda o: (o[0] < 0, o))
    addresses = [(target.node, target.offset), *(key[:2] for key in operands)]
    return Operation(
        target.node,
        addresses,
        _interned(loop),
        [name for _, name in origins],
        _units_per_token(loop, addresses),
    )


@functools.lru_cache(maxsize=1024)
def _interned(loop: Loop) -> Loop:
    """Layers repeat their loops, and one object for each is quicker to look up."""
    return loop


def _units_per_token(loop: Loop, addresses: Sequence[tuple[Node, Size]]) -> int:
    units = sizes.per_token(loop.shape[0]) if loop.kept else 0
    if not units or not all(isinstance(size, int) for size in loop.shape[1:]):
        return 0
    for (node, offset), strides in zip(addresses, loop.strides, strict=True):
        if not all(isinstance(number, int) for number in (offset, *strides)):
            return 0
        is_shared = strides[0] == 0 and isinstance(node.numel, int)  # the same for every token
        # The last token stays within the node, so each stays within its own part.
        if not is_shared and sizes.per_token(node.numel) != units * strides[0]:
            return 0
    return units
