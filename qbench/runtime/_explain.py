"""A program as text."""

from __future__ import annotations

from qbench._graph.nodes import Constant, Node, PackedProduct, Scalar
from qbench._graph.program import Binding
from qbench.runtime._nodes import Given, InTorch
from qbench.runtime._program import TorchProgram
from qbench.runtime._signature import Parameter
from qbench_kernels.graph.dense import Matmul
from qbench_kernels.graph.sizes import spell


def explain(program: TorchProgram, binding: Binding) -> str:
    signature = program.graph.signature
    names, blocks = _names(program), binding.template.blocks
    lines = [f"x{index}: {_describe(parameter)}" for index, parameter in enumerate(signature.parameters)]
    if signature.guards.fixed_by:
        lines.append(f"The batch size is fixed because {signature.guards.fixed_by}.")
    lines += sorted(
        f"Needs {left} {relation} {right}." for left, relation, right in signature.guards.conditions
    )

    rows = [("step", "runs", "writes", "at", "reads", "operators")]
    for number, step in enumerate(program.operations):
        node, operators = step.node, ", ".join(step.names)
        kind = (
            "torch" if isinstance(node, InTorch) else "matmul" if isinstance(step.kernel, Matmul) else "loop"
        )
        if isinstance(node, PackedProduct):
            kind = f"{node.weight.dtype} matmul"
            if first := binding.template.prepared_by.get(step):
                operators += f" (on the input that step {program.operations.index(first)} quantized)"
        place = f"arena+{binding.offsets[blocks[node].buffer]}" if node in blocks else "new"
        reads = ", ".join(dict.fromkeys(names[operand] for operand, _ in step.operands[1:]))
        shape = "" if isinstance(node, InTorch) else f" {spell(node.shape)}"
        rows.append((str(number), kind, names[node] + shape, place, reads, operators))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total = sum(binding.nbytes[block.size] for block in blocks.values())
    arena = binding.offsets[-1]
    lines.append(
        f"At batch {binding.extent.tokens}, an arena of {arena:,} bytes holds {total:,} bytes of values."
    )
    return "\n".join(lines)


def _describe(parameter: Parameter) -> str:
    if isinstance(parameter, Given):
        return f"{str(parameter.torch_dtype).removeprefix('torch.')} {spell(parameter.shape)}"
    return "number" if isinstance(parameter, Scalar) else f"always {parameter.value!r}"


def _names(program: TorchProgram) -> dict[Node, str]:
    names: dict[Node, str] = {}
    for number, step in enumerate(program.operations):
        names.setdefault(step.node, f"v{number}")
        for node, _ in step.operands:
            if isinstance(node, Given) and node.operands:
                names[node] = f"{names[node.operands[0].node]}[{node.index}]"
            elif isinstance(node, Given | Scalar):
                names[node] = "number" if node.index is None else f"x{node.index}"
            elif isinstance(node, Constant):
                names[node] = "constant"
    return names
