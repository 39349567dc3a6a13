"""The function that a call enters. A small graph runs in less time than Python takes to loop over its inputs.

So a call meets up to three functions, each of which takes what it recognizes and hands on the rest: the
native gate, Python that is written out for the graph, and the general way, which raises the errors.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from qbench.runtime import _memory
from qbench.runtime._capture import Graph, Output
from qbench.runtime._graph import Given, Scalar
from qbench.runtime._program import Program
from qbench.runtime._signature import Fixed
from qbench_kernels.codegen import memory, threads
from qbench_kernels.graph import gate
from qbench_kernels.graph.sizes import BATCH

_SHAPES_KEPT = 64

_TEMPLATE = """\
def enter(*inputs):
    try:
        [{names}] = inputs
        usual = {checks}
        if usual:
            table, arena_bytes, batch, [{layouts}], binding = known[{key}]
    except (KeyError, ValueError, RuntimeError):
        usual = False
    arena = arenas.arena
    if not usual or arena[0] < arena_bytes:
        return general(inputs)
    {allocations}
    run(pack(table, arena[1], {arguments}))
    return {result}
"""
_PLAIN_TENSOR = (
    "type({0}) is Tensor and {0}.dtype is float32 and {0}.is_cpu and {0}.is_contiguous() "
    "and not {0}.is_neg() and ({0}_at := {0}.data_ptr())"
)


def _empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# What torch.compile's code allocates with. It skips the dispatcher, and takes half the time.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", _empty)


def entry_for(program: Program) -> Callable[..., Any]:
    graph = program.graph
    tensors = [parameter for parameter in graph.signature.parameters if isinstance(parameter, Given)]
    known: dict[Hashable, tuple[Any, ...]] = {}
    entries: gate.Entries = {}
    batched = next((tensor.index for tensor in tensors if BATCH in tensor.shape), -1)

    is_plain = not program.in_torch and all(
        isinstance(each, Output | Given) and each.dtype is torch.float32
        for each in (*tensors, *graph.outputs)
    )
    has_gate = is_plain and _suits_gate(program)

    def general(inputs: tuple[Any, ...]) -> Any:
        thread_count = threads.get_num_threads()
        checked, batch = graph.signature.check(inputs)
        binding = program.bind(batch)
        if len(known) >= _SHAPES_KEPT:
            known.clear()
            entries.clear()
        key = (thread_count, *(checked[tensor.index].shape for tensor in tensors))
        known[key] = (memory.address(binding.tables[0]), binding.arena_bytes, batch, binding.layouts, binding)
        if has_gate:
            shapes = [
                (program.slots.get(p, gate.UNUSED_SLOT), given.shape if isinstance(p, Given) else None)
                for p, given in zip(graph.signature.parameters, checked, strict=True)
                if not isinstance(p, Fixed)
            ]
            allocations = [(*layout, torch.float32) for layout in binding.layouts]
            table, size = memory.address(binding.tables[0]), binding.arena_bytes
            gate.add_entry(
                entries,
                (batch if batched >= 0 else 0, thread_count),
                table,
                size,
                shapes,
                allocations,
                binding,
            )
        return program.run(checked, binding)

    if not is_plain:
        return lambda *inputs: general(inputs)
    scope: dict[str, Any] = {
        "Tensor": torch.Tensor,
        "float32": torch.float32,
        "numbers": (float, int),
        "parameters": graph.signature.parameters,
        "scalars": program.scalars,
        "structure": graph.structure,
        "unflatten": pytree.tree_unflatten,
        "thread_count": threads.get_num_threads,
        "arenas": _memory.arenas,
        "known": known,
        "general": general,
        "allocate": _allocate,
        "pack": program.pack,
        "run": program.driver,
    }
    exec(compile(_source(program), "<qbench.runtime entry>", "exec"), scope)
    if not has_gate:
        return scope["enter"]
    return gate.make(
        program.isa,
        otherwise=scope["enter"],
        entries=entries,
        tensor_type=torch.Tensor,
        allocate=_allocate,
        arenas=_memory.arenas,
        inputs=len(graph.signature.parameters),
        batched=batched,
        outputs=len(graph.outputs),
        output_slot=program.slots[graph.outputs[0].view.node],
        is_tuple=not graph.structure.is_leaf(),
    )


def _is_flat_tuple(graph: Graph) -> bool:
    return bool(graph.outputs) and graph.structure == pytree.tree_structure((0,) * len(graph.outputs))


def _suits_gate(program: Program) -> bool:
    graph = program.graph
    return (
        gate.describer(torch.Tensor) != 0
        and (graph.structure.is_leaf() or _is_flat_tuple(graph))
        and max(program.slots.values()) < gate.MOST_SLOTS
        and all(scalar.index is not None for scalar in program.scalars)
        and not any(isinstance(parameter, Fixed) for parameter in graph.signature.parameters)
    )


def _source(program: Program) -> str:
    """Nothing of the user's is in this text: only names that end in a number."""
    parameters, checks, shapes = program.graph.signature.parameters, [], []
    for index, parameter in enumerate(parameters):
        if isinstance(parameter, Given):
            checks.append(_PLAIN_TENSOR.format(f"x{index}"))
            shapes.append(f"x{index}.shape")
        elif isinstance(parameter, Scalar):
            checks.append(f"type(x{index}) in numbers")
        else:
            fixed = f"parameters[{index}].value"
            checks.append(f"type(x{index}) is type({fixed}) and x{index} == {fixed}")
    outputs = [f"y{index}" for index in range(len(program.exported))]
    arguments = [f"x{node.index}_at" for node in program.given] + [f"{y}.data_ptr()" for y in outputs]
    for place, scalar in enumerate(program.scalars):
        arguments.append(
            f"scalars[{place}].evaluate(inputs, batch)" if scalar.index is None else f"x{scalar.index}"
        )
    structure, listed = program.graph.structure, ", ".join(outputs)
    if structure.is_leaf():
        result = listed
    elif _is_flat_tuple(program.graph):
        result = f"{listed},"
    else:
        result = f"unflatten([{listed}], structure)"
    return _TEMPLATE.format(
        names=", ".join(f"x{index}" for index in range(len(parameters))),
        checks=" and ".join(checks) or "True",
        layouts=", ".join(f"({y}_shape, {y}_strides)" for y in outputs),
        key=", ".join(["thread_count()", *shapes]) + ",",
        allocations="; ".join(f"{y} = allocate({y}_shape, {y}_strides, float32)" for y in outputs),
        arguments=", ".join(arguments),
        result=result,
    )
