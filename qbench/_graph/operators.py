"""What a profile calls each task of a program, and the least that a product must read and compute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qbench._graph import nodes
from qbench._graph.fusion import Operation
from qbench._graph.lowering import Extent
from qbench._graph.nodes import Node
from qbench_kernels.attention.convolution import Convolution
from qbench_kernels.codegen import floats
from qbench_kernels.formats import BY_NAME
from qbench_kernels.graph import sizes

ATTENTION = "attention"
_NORM, _ROTARY, _ROUTING = "norm", "rotary positions", "choosing experts"
# A loop gets the first of these names of which it serves a torch call.
_LOOPS = {
    _NORM: {"layer_norm", "rms_norm", "rsqrt", "mean"},
    "activation": {"silu", "gelu", "relu", "sigmoid", "softplus", "tanh"},
    _ROTARY: {"cos", "sin"},
    "softmax": {"softmax"},
    _ROUTING: {"qbench::experts", "float_experts"},
}


class Operator(NamedTuple):
    """With the work of one call, if it is a product. `arithmetic` is the peak that bounds its operations."""

    name: str
    nbytes: float = 0
    operations: float = 0
    arithmetic: str = "float32"


def names(operations: Sequence[Operation]) -> dict[Operation, str]:
    """Of the loops. Some, such as a norm's last one, are known only by their neighbours."""
    # The name of one of our own functions starts with its module's.
    own = {each: [name.rpartition(".")[2] for name in each.names] for each in operations if each.kernel}
    by_node, known = {each.node: calls for each, calls in own.items()}, dict[Node, str]()
    for each, calls in own.items():
        read = {call for node, _ in each.operands[1:] for call in by_node.get(node, ())}
        found = [name for name, wanted in _LOOPS.items() if wanted.intersection(calls)]
        if found := found + [_NORM] * ("rsqrt" in read) + [_ROTARY] * ("cos" in read):
            known[each.node] = found[0]
    for each in operations:
        if known.get(each.node) == _ROTARY:
            known |= {node: _ROTARY for node, _ in each.operands if isinstance(node, nodes.Concatenate)}
    return {
        each: known.get(each.node) or f"elementwise {', '.join(dict.fromkeys(calls))}"
        for each, calls in own.items()
    }


def describe(node: Node, extent: Extent) -> Operator:
    """Of a node that has kernels of its own."""
    results = sizes.at(node.numel, extent.kept if node.kept_tokens_only else extent.tokens)
    match node:
        case nodes.PackedProduct(weight=weight):
            arithmetic = "int8" if node.precision == "int8" else "float32"
            return _product(node, weight, results, node.by_experts)._replace(arithmetic=arithmetic)
        case nodes.RowMajorProduct() | nodes.RowMajorExperts():
            return _product(node, node.operands[1], results, isinstance(node, nodes.RowMajorExperts))
        case nodes.Attend() | nodes.AttendBothWays():
            return Operator(ATTENTION)
        case nodes.Append():
            return Operator("storing keys and values")
        case nodes.Recur():
            return Operator("convolution" if isinstance(node.cached.shape, Convolution) else "delta rule")
        case nodes.PackedRows():
            return Operator(f"embedding {node.weight.dtype}")
        case nodes.Rows() if isinstance(table := node.operands[0].node, nodes.Weight):
            is_routed = any(isinstance(each, nodes.TopK) for each in nodes.ancestors(node.operands[1:]))
            return Operator("experts' biases and scales" if is_routed else f"embedding {table.dtype}")
        case nodes.TopK() | nodes.Gather():
            return Operator(_ROUTING)
    return Operator("adapter" if isinstance(node, nodes.LowRank) else "picking rows")


def _product(node: Node, weights: nodes.Weight | nodes.View, results: int, by_experts: bool) -> Operator:
    dtype = weights.dtype if isinstance(weights, Node) else weights.node.dtype
    rows, cols = sizes.at(node.shape[-1], 0), sizes.at(weights.shape[-1], 0)
    size = floats.SIZES.get(dtype) or BY_NAME[dtype].block_bytes / BY_NAME[dtype].block_size
    if not by_experts:
        return Operator(f"matmul {dtype} {rows}x{cols}", rows * cols * size, 2 * results * cols)
    experts = sizes.at(weights.numel, 0) // (rows * cols)
    name = f"experts {dtype} {experts}x{rows}x{cols}"
    # Each is read once if any token chooses it. This expects them to choose evenly.
    pairs = results // rows
    k = sizes.per_token(node.numel) // rows
    read = experts * (1 - (1 - k / experts) ** (pairs // k))
    return Operator(name, read * rows * cols * size, 2 * results * cols)
