"""A captured graph as a program that takes and gives torch's tensors."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch

from qbench._backends.cpu.multiply import plain_tensor
from qbench._graph.fusion import fuse_nodes
from qbench._graph.nodes import Constant, Node, Scalar, ancestors
from qbench._graph.program import Binding, Program
from qbench._torch.private import pytree
from qbench.runtime._capture import Graph, Output
from qbench.runtime._nodes import Given, InTorch
from qbench.runtime._proxies import evaluated
from qbench_kernels.codegen import memory, tables
from qbench_kernels.graph import sizes
from qbench_kernels.graph.sizes import Sizes


def _at(shape: Sizes, batch: int) -> tuple[int, ...]:
    return tuple(sizes.at(size, batch) for size in shape)


class TorchProgram(Program):
    def __init__(self, graph: Graph, *, fuse: bool, optimize_memory: bool) -> None:
        self.graph = graph
        outputs = [output.view for output in graph.outputs if isinstance(output, Output)]
        nodes = ancestors(outputs)
        self.in_torch = [node for node in nodes if isinstance(node, InTorch)]
        self._results = {
            op: [n for n in nodes if isinstance(n, Given) and n.operands and n.operands[0].node is op]
            for op in self.in_torch
        }
        # What torch gets to see is in tensors of its own, and all else in the arena.
        seen = [*(view for node in self.in_torch for view in node.operands), *outputs]
        self.exported = {
            view.node: view.shape for view in seen if not isinstance(view.node, Given | Constant)
        }
        operations = fuse_nodes(nodes, self.exported, fuse=fuse)
        native = [each for each in operations if not isinstance(each.node, InTorch)]
        read = dict.fromkeys(node for each in native for node, _ in each.operands)
        self.given = [node for node in read if isinstance(node, Given)]
        self.scalars = [node for node in read if isinstance(node, Scalar)]
        self.pack = struct.Struct(
            f"Q8xQ{len(self.given) + len(self.exported)}Q{'f4x' * len(self.scalars)}"
        ).pack
        slots = enumerate([*self.given, *self.exported, *self.scalars], tables.FIRST_FREE_SLOT)
        super().__init__(
            operations,
            {node: slot for slot, node in slots},
            graph.weights,
            fuse=fuse,
            share_memory=optimize_memory,
        )

    def layouts(self, batch: int) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The shape and strides of each exported node."""
        shapes = [_at(shape, batch) for shape in self.exported.values()]
        return [(shape, _at(sizes.dense_strides(tuple(max(s, 1) for s in shape)), 0)) for shape in shapes]

    def run(self, inputs: Sequence[Any], binding: Binding) -> Any:
        """Any graph, on any inputs that have passed the signature's checks."""
        batch = binding.extent.tokens
        tensors: dict[Node, torch.Tensor] = {
            parameter: inputs[parameter.index]
            for parameter in self.graph.signature.parameters
            if isinstance(parameter, Given)
        }
        for node, shape in self.exported.items():
            tensors[node] = torch.empty(_at(shape, batch), dtype=torch.float32, device="cpu")
        scalars = [scalar.evaluate(inputs, batch) for scalar in self.scalars]
        floats = {node: tensors[node] for node in self.exported}
        with memory.ReservedArena(binding.arena_bytes) as arena:
            for table, operator in binding.segments:
                floats |= {
                    n: plain_tensor(tensors[n].detach(), "an input")
                    for n in self.given
                    if n in tensors and n not in floats
                }
                pointers = [floats[n].data_ptr() if n in floats else 0 for n in (*self.given, *self.exported)]
                self.driver(self.pack(table.address, arena, *pointers, *scalars))
                if isinstance(operator, InTorch):
                    self._run_in_torch(operator, tensors, inputs, batch)

        def value(output: Any) -> Any:
            if isinstance(output, torch.Tensor):
                return output.clone()
            if not isinstance(output, Output):
                return evaluated(output, inputs, batch)
            node = output.view.node
            if node in self.exported:
                return tensors[node].to(output.torch_dtype)
            return tensors[node].detach().clone()

        return pytree.tree_unflatten(map(value, self.graph.outputs), self.graph.structure)

    def _run_in_torch(
        self, operator: InTorch, tensors: dict[Node, torch.Tensor], inputs: Sequence[Any], batch: int
    ) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            operands = [
                tensors[view.node].contiguous().view(_at(view.shape, batch)).to(dtype)
                for view, dtype in zip(operator.operands, operator.torch_dtypes, strict=True)
            ]
            results = operator.run(operands, inputs, batch)
        for node in self._results[operator]:
            found, planned = results[node.index], _at(node.shape, batch)
            if (found.shape, found.dtype) != (planned, node.torch_dtype):
                raise ValueError(
                    f"{operator.origin[1]} gave {found.dtype} of shape {tuple(found.shape)}, where the "
                    f"example led to expect {node.torch_dtype} of shape {planned}; "
                    "compile again for these inputs"
                )
            tensors[node] = found
