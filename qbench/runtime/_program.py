"""A graph's steps, and their binding to one batch size: offsets in the arena, and tables for native code."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from qbench._backends.cpu.multiply import plain_tensor
from qbench._backends.cpu.plans import plan_for
from qbench._torch.private import pytree
from qbench.runtime import _fusion, _memory
from qbench.runtime._capture import Graph, Output
from qbench.runtime._graph import Constant, Given, InTorch, Node, PackedProduct, Scalar, ancestors
from qbench.runtime._memory import Block
from qbench.runtime._proxies import evaluated
from qbench_kernels.codegen import isa, memory, threads
from qbench_kernels.cpu.plan import Plan
from qbench_kernels.graph import sizes, steps
from qbench_kernels.graph.sizes import Size, Sizes

_BINDINGS_KEPT = 64


@dataclass(frozen=True)
class Binding:
    batch: int
    arena_bytes: int
    blocks: dict[Hashable, Block]  # by node, or by what a quantized matmul's scratch holds
    # Native code runs one table, torch runs one operator, and so on, ending with a table.
    tables: list[np.ndarray]
    plans: dict[int, tuple[Plan, Block]]  # by step; the tables point into them
    layouts: list[tuple[tuple[int, ...], tuple[int, ...]]]  # the shape and strides of each exported node


def _at(shape: Sizes, batch: int) -> tuple[int, ...]:
    return tuple(sizes.at(size, batch) for size in shape)


class Program:
    def __init__(self, graph: Graph, *, fuse: bool, optimize_memory: bool) -> None:
        self.graph, self.isa, self._fuse, self._share = graph, isa.current(), fuse, optimize_memory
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
        self.steps = _fusion.schedule(nodes, self.exported, fuse=fuse)
        native = [step for step in self.steps if not isinstance(step.node, InTorch)]
        read = dict.fromkeys(node for step in native for node, _ in step.operands)
        self.given = [node for node in read if isinstance(node, Given)]
        self.scalars = [node for node in read if isinstance(node, Scalar)]
        self.pack = struct.Struct(
            f"Q8xQ{len(self.given) + len(self.exported)}Q{'f4x' * len(self.scalars)}"
        ).pack
        self.slots = {
            n: i for i, n in enumerate([*self.given, *self.exported, *self.scalars], steps.FIRST_FREE_SLOT)
        }
        self._bindings: dict[tuple[int, int], Binding] = {}
        self.driver = steps.driver(self.isa)

    def bind(self, batch: int) -> Binding:
        key = (batch, threads.get_num_threads())
        if (binding := self._bindings.get(key)) is None:
            if len(self._bindings) >= _BINDINGS_KEPT:
                self._bindings.clear()
            binding = self._bindings[key] = self._bind(*key)
        return binding

    def _bind(self, batch: int, thread_count: int) -> Binding:
        blocks: dict[Hashable, Block] = {}
        plans: dict[int, tuple[Plan, Block]] = {}
        for number, step in enumerate(self.steps):
            for node, _ in step.operands:
                if node not in self.slots and not isinstance(node, Constant | Given | InTorch):
                    nbytes = 4 * sizes.at(sizes.product(node.shape), batch)
                    blocks.setdefault(node, Block(nbytes, number, number)).last = number
            if isinstance(step.node, PackedProduct) and sizes.at(sizes.product(step.node.shape), batch):
                plans[number] = self._plan_product(step.node, number, blocks, batch, thread_count)
        arena_bytes = _memory.plan(list(blocks.values()), share=self._share)

        def address(node: Node, offset: Size) -> steps.Address:
            start = 4 * sizes.at(offset, batch)
            if isinstance(node, Constant):
                return steps.ABSOLUTE, node.floats.data_ptr() + start
            if isinstance(node, Scalar):
                return steps.IN_SLOTS, 8 * self.slots[node]
            return (steps.ARENA, blocks[node].offset + start) if node in blocks else (self.slots[node], start)

        segments: list[list[steps.Call]] = [[]]
        for number, step in enumerate(self.steps):
            if isinstance(step.node, InTorch):
                segments.append([])
                continue
            operands = [address(*operand) for operand in step.operands]
            if step.kernel:
                segments[-1].append(step.kernel.call(self.isa, operands, batch, thread_count))
            elif isinstance(step.node, PackedProduct) and number in plans:
                (plan, scratch), panels = plans[number], step.node.panels
                y, x, bias, *_ = *operands, (steps.ABSOLUTE, 0)
                segments[-1].append(
                    steps.packed_matmul(
                        self.isa,
                        plan,
                        panels.address,
                        4 * panels.cols,
                        y,
                        x,
                        bias,
                        (steps.ARENA, scratch.offset),
                    )
                )
        tables = [steps.table(self.isa, calls, batch, thread_count) for calls in segments]
        shapes = [_at(shape, batch) for shape in self.exported.values()]
        layouts = [(shape, _at(sizes.dense_strides(tuple(max(s, 1) for s in shape)), 0)) for shape in shapes]
        return Binding(batch, arena_bytes, blocks, tables, plans, layouts)

    def _plan_product(
        self, node: PackedProduct, number: int, blocks: dict[Hashable, Block], batch: int, thread_count: int
    ) -> tuple[Plan, Block]:
        """Products that quantize one input in the same way share a scratch, and only the first does so."""
        panels, x = node.panels, node.operands[0]
        tokens = sizes.at(sizes.product(node.shape[:-1]), batch)
        plan = plan_for(panels.geometry, tokens, node.precision)
        key = (x.node, x.offset, plan.activations if self._fuse and plan.activations else number)
        if key in blocks:
            plan = plan_for(panels.geometry, tokens, node.precision, True)
        block = blocks.setdefault(key, Block(0, number, number))
        block.nbytes, block.last = max(block.nbytes, plan.scratch_bytes), number
        return plan, block

    def run(self, inputs: Sequence[Any], binding: Binding) -> Any:
        """Any graph, on any inputs that have passed the signature's checks."""
        batch = binding.batch
        tensors: dict[Node, torch.Tensor] = {
            parameter: inputs[parameter.index]
            for parameter in self.graph.signature.parameters
            if isinstance(parameter, Given)
        }
        for node, (shape, _) in zip(self.exported, binding.layouts, strict=True):
            tensors[node] = torch.empty(shape, dtype=torch.float32, device="cpu")
        scalars = [scalar.evaluate(inputs, batch) for scalar in self.scalars]
        floats = {node: tensors[node] for node in self.exported}
        arena = _memory.take_arena(binding.arena_bytes)
        try:
            for table, operator in zip(binding.tables, [*self.in_torch, None], strict=True):
                floats |= {
                    n: plain_tensor(tensors[n].detach(), "an input")
                    for n in self.given
                    if n in tensors and n not in floats
                }
                pointers = [floats[n].data_ptr() if n in floats else 0 for n in (*self.given, *self.exported)]
                self.driver(self.pack(memory.address(table), arena[1], *pointers, *scalars))
                if operator:
                    self._run_in_torch(operator, tensors, inputs, batch)
        finally:
            _memory.arenas.arena = arena

        def value(output: Any) -> Any:
            if not isinstance(output, Output):
                return evaluated(output, inputs, batch)
            node = output.view.node
            if node in self.exported:
                return tensors[node].to(output.dtype)
            return (node.tensor if isinstance(node, Constant) else tensors[node]).detach().clone()

        return pytree.tree_unflatten(map(value, self.graph.outputs), self.graph.structure)

    def _run_in_torch(
        self, operator: InTorch, tensors: dict[Node, torch.Tensor], inputs: Sequence[Any], batch: int
    ) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            operands = [
                tensors[view.node].contiguous().view(_at(view.shape, batch)).to(dtype)
                for view, dtype in zip(operator.operands, operator.dtypes, strict=True)
            ]
            results = operator.run(operands, inputs, batch)
        for node in self._results[operator]:
            found, planned = results[node.index], _at(node.shape, batch)
            if (found.shape, found.dtype) != (planned, node.dtype):
                raise ValueError(
                    f"{operator.origin[1]} gave {found.dtype} of shape {tuple(found.shape)}, where the "
                    f"example led to expect {node.dtype} of shape {planned}; compile again for these inputs"
                )
            tensors[node] = found
