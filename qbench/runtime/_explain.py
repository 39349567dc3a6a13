"""A program as text."""

from __future__ import annotations

from qbench.runtime._binding import Binding
from qbench.runtime._graph import Constant, Given, InTorch, Node, PackedProduct, Scalar
from qbench.runtime._program import Program
from qbench.runtime._signature import Parameter
from qbench_kernels.graph.dense import Matmul
from qbench_kernels.graph.sizes import spell


def explain(program: Program, binding: Binding) -> str:
    signature = program.graph.signature
    names = _names(program)
    lines = [f"x{index}: {_describe(parameter)}" for index, parameter in enumerate(signature.parameters)]
    if signature.guards.fixed_by:
        lines.append(f"The batch size is fixed because {signature.guards.fixed_by}.")
    lines += sorted(
        f"Needs {left} {relation} {right}." for left, relation, right in signature.guards.conditions
    )

    rows = [("step", "runs", "writes", "at", "reads", "operators")]
    for number, step in enumerate(program.steps):
        node, operators = step.node, ", ".join(step.names)
        kind = (
            "torch" if isinstance(node, InTorch) else "matmul" if isinstance(step.kernel, Matmul) else "loop"
        )
        if isinstance(node, PackedProduct):
            kind = f"{node.format} matmul"
            if first := binding.quantized_by.get(step):
                operators += f" (on the input that step {program.steps.index(first)} quantized)"
        place = f"arena+{binding.blocks[node].offset}" if node in binding.blocks else "new"
        reads = ", ".join(dict.fromkeys(names[operand] for operand, _ in step.operands[1:]))
        shape = "" if isinstance(node, InTorch) else f" {spell(node.shape)}"
        rows.append((str(number), kind, names[node] + shape, place, reads, operators))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total = sum(block.nbytes for block in binding.blocks.values())
    arena = binding.arena_bytes - binding.blocks_at
    lines.append(
        f"At batch {binding.batch.tokens}, an arena of {arena:,} bytes holds {total:,} bytes of values."
    )
    return "\n".join(lines)


def _describe(parameter: Parameter) -> str:
    if isinstance(parameter, Given):
        return f"{str(parameter.dtype).removeprefix('torch.')} {spell(parameter.shape)}"
    return "number" if isinstance(parameter, Scalar) else f"always {parameter.value!r}"


def _names(program: Program) -> dict[Node, str]:
    names: dict[Node, str] = {}
    for number, step in enumerate(program.steps):
        names.setdefault(step.node, f"v{number}")
        for node, _ in step.operands:
            if isinstance(node, Given) and node.operands:
                names[node] = f"{names[node.operands[0].node]}[{node.index}]"
            elif isinstance(node, Given | Scalar):
                names[node] = "number" if node.index is None else f"x{node.index}"
            elif isinstance(node, Constant):
                names[node] = "constant"
    return names
