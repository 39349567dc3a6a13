"""The function that a call enters. A small graph runs in less time than Python takes to loop over its inputs.

So a call meets up to three functions, each of which takes what it recognizes and hands on the rest: the
native entry point, Python that is written out for the graph, and the general way, which raises the errors.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from qbench._graph.nodes import Scalar
from qbench._torch import private
from qbench._torch.private import pytree
from qbench.runtime._capture import Graph, Output
from qbench.runtime._nodes import Given
from qbench.runtime._program import TorchProgram
from qbench.runtime._signature import Fixed
from qbench_kernels.codegen import memory, threads
from qbench_kernels.graph import entry_point
from qbench_kernels.graph.sizes import BATCH

_SHAPES_KEPT = 64

_TEMPLATE = """\
def enter(*inputs):
    try:
        [{names}] = inputs
        usual = not (is_compiling() or has_modes()) and {checks}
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
    "and not {0}.is_neg() and ({0}_at := {0}.data_ptr()) "
    "and {0}.untyped_storage().nbytes() >= {0}.nbytes + 4 * {0}.storage_offset()"
)


def entry_for(program: TorchProgram) -> Callable[..., Any]:
    graph = program.graph
    tensors = [parameter for parameter in graph.signature.parameters if isinstance(parameter, Given)]
    known: dict[Hashable, tuple[Any, ...]] = {}
    entries: entry_point.Entries = {}
    batched = next((tensor.index for tensor in tensors if BATCH in tensor.shape), -1)

    is_plain = not program.in_torch and all(
        isinstance(each, Output | Given) and each.torch_dtype is torch.float32
        for each in (*tensors, *graph.outputs)
    )
    is_native = is_plain and _suits_entry_point(program)

    def general(inputs: tuple[Any, ...]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it breaks its graph here, and calls us with real tensors
            return torch.compiler.disable(general)(inputs)
        if any(isinstance(each, torch.fx.Proxy) for each in inputs) or (
            private.has_modes() and private.is_recording()
        ):
            raise TypeError(
                "a compiled graph cannot be traced, as the tracer would take its result for a constant; "
                "trace the module"
            )
        thread_count = threads.get_num_threads()
        checked, batch = graph.signature.check(inputs)
        binding = program.bind(batch)
        if not is_plain or len(binding.segments) > 1:
            return program.run(checked, binding)
        if len(known) >= _SHAPES_KEPT:
            known.clear()
            entries.clear()
        key = (thread_count, *(checked[tensor.index].shape for tensor in tensors))
        known[key] = (
            binding.segments[0][0].address,
            binding.arena_bytes,
            batch,
            program.layouts(batch),
            binding,
        )
        if is_native:
            shapes = [
                (program.slots.get(p, entry_point.UNUSED_SLOT), given.shape if isinstance(p, Given) else None)
                for p, given in zip(graph.signature.parameters, checked, strict=True)
                if not isinstance(p, Fixed)
            ]
            allocations = [(*layout, torch.float32) for layout in program.layouts(batch)]
            table, size = binding.segments[0][0].address, binding.arena_bytes
            entry_point.add_entry(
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
        "types": graph.signature.guards.types,
        "parameters": graph.signature.parameters,
        "scalars": program.scalars,
        "structure": graph.structure,
        "unflatten": pytree.tree_unflatten,
        "thread_count": threads.get_num_threads,
        "arenas": memory.arenas,
        "known": known,
        "general": general,
        "allocate": private.empty_strided,
        "has_modes": private.has_modes,
        "is_compiling": torch.compiler.is_dynamo_compiling,
        "pack": program.pack,
        "run": program.driver,
    }
    exec(compile(_source(program), "<qbench.runtime entry>", "exec"), scope)
    if not is_native:
        return scope["enter"]
    return entry_point.make(
        program.isa,
        otherwise=scope["enter"],
        entries=entries,
        tensor_type=torch.Tensor,
        storage_type=torch.UntypedStorage,
        mode_probes=private.MODE_PROBES,
        allocate=private.empty_strided,
        arenas=memory.arenas,
        inputs=len(graph.signature.parameters),
        batched=batched,
        outputs=len(graph.outputs),
        output_slot=program.slots[graph.outputs[0].view.node],
        is_tuple=not graph.structure.is_leaf(),
    )


def _is_flat_tuple(graph: Graph) -> bool:
    return bool(graph.outputs) and graph.structure == pytree.tree_structure((0,) * len(graph.outputs))


def _suits_entry_point(program: TorchProgram) -> bool:
    graph = program.graph
    return (
        entry_point.describer(torch.Tensor) != 0
        and (graph.structure.is_leaf() or _is_flat_tuple(graph))
        and max(program.slots.values()) < entry_point.MOST_SLOTS
        and all(scalar.index is not None for scalar in program.scalars)
        and int not in graph.signature.guards.types.values()
        and not any(isinstance(parameter, Fixed) for parameter in graph.signature.parameters)
    )


def _source(program: TorchProgram) -> str:
    """Nothing of the user's is in this text: only names that end in a number."""
    parameters, checks, shapes = program.graph.signature.parameters, [], []
    for index, parameter in enumerate(parameters):
        if isinstance(parameter, Given):
            checks.append(_PLAIN_TENSOR.format(f"x{index}"))
            shapes.append(f"x{index}.shape")
        elif isinstance(parameter, Scalar):
            checks.append(
                f"type(x{index}) is types[{index}]"
                if index in program.graph.signature.guards.types
                else f"type(x{index}) in (float, int)"
            )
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
