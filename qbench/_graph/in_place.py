"""Which elementwise loops can write over one of their operands, whose lines are in the cache already."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from qbench._graph.fusion import Operation
from qbench._graph.nodes import Map, Node
from qbench_kernels.graph.fused import Loop


def overwritten(operations: Sequence[Operation]) -> dict[Node, list[Node]]:
    """For a loop's result, the operands that lie as it does, and that nothing needs afterwards."""
    readers: dict[Node, list[Operation]] = defaultdict(list)
    for operation in operations:
        for node, _ in operation.operands[1:]:
            readers[node].append(operation)
    found: dict[Node, list[Node]] = defaultdict(list)
    for operation in operations:
        result, loop = operation.node, operation.kernel
        if not (isinstance(result, Map) and isinstance(loop, Loop)):
            continue
        for (node, offset), strides in zip(operation.operands[1:], loop.strides[1:], strict=True):
            is_alike = (node.numel, node.kept_tokens_only) == (result.numel, result.kept_tokens_only)
            if is_alike and (offset, strides) == (0, loop.strides[0]) and _ends(operation, readers[node]):
                found[result].append(node)
    return found


def _ends(last: Operation, readers: list[Operation]) -> bool:
    """Whether it reads the value once, and waits for all other readers, as a norm does for its sums."""
    awaited = {node for node, _ in last.operands[1:]}
    others = [each for each in readers if each is not last]
    return len(others) == len(readers) - 1 and all(
        isinstance(each.kernel, Loop) and each.node in awaited for each in others
    )
