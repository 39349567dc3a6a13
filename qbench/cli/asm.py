"""`qbench asm`."""

from __future__ import annotations

from typing import Annotated

import typer

from qbench.cli import options, output

_SHAPE = (4096, 4096)


def asm(
    format: Annotated[str, typer.Option(metavar="NAME", help="The weights' format.")] = "q4_0",
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="Tokens, which decide the tile.")] = 1,
    isa: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Any instruction set, such as neon.  [default: this CPU's]"),
    ] = None,
    precision: Annotated[str, typer.Option(metavar="NAME", help="int8 or float.")] = "int8",
    ir: Annotated[bool, typer.Option("--ir", help="Print LLVM IR in place of the assembly.")] = False,
) -> None:
    """Print a CPU microkernel's assembly, and count the instructions of its inner loop."""
    from qbench._backends.cpu.tuning import client
    from qbench._checks import PRECISIONS
    from qbench_kernels.codegen import isa as instruction_sets
    from qbench_kernels.codegen import listing, native
    from qbench_kernels.cpu import configs, plan
    from qbench_kernels.cpu.panels import layout_for
    from qbench_kernels.cpu.trust import trusted_isa
    from qbench_kernels.formats import BY_NAME

    fmt, known = BY_NAME[_one_of(format, "--format", list(BY_NAME))], instruction_sets.known()
    target = (
        trusted_isa() if isa is None else known[_one_of(instruction_sets.spelt(isa), "--isa", list(known))]
    )
    layout = layout_for(fmt.scheme, target.lanes)
    problem = plan.Problem(
        target, layout, _one_of(precision, "--precision", list(PRECISIONS)), *_SHAPE, batch, 1
    )
    emit, tile = plan.microkernel_of(
        problem, client.default(problem) if target is trusted_isa() else configs.default(problem)
    )
    kernel = (emit, target, layout, tile)
    assembly = listing.without_pins(native.assembly(*kernel))
    print(native.llvm_ir(*kernel) if ir else assembly)

    loop, rows = listing.inner_loop(assembly), tile.panels * target.lanes
    total, products = loop.instructions.total(), rows * tile.tokens * layout.strip_size
    counts = [(mnemonic, str(count)) for mnemonic, count in loop.instructions.most_common()]
    summary = [
        native.symbol(*kernel),
        f"Tile: {rows} rows x {tile.tokens} token{'s' * (tile.tokens > 1)}, on weights that "
        + ("were unpacked into a buffer" if tile.unpacked else "it unpacks in registers"),
        f"Inner loop at {loop.label}: {total} instructions for {layout.strip_size} columns, "
        f"or {output.figure(products / total)} multiply-adds each",
        f"Spills: {loop.spills}    Reloads: {loop.reloads}",
        "",
        *output.table(("instruction", "count"), counts).splitlines(),
    ]
    # As comments, so that the output can go to an assembler, llvm-mca or llc as it is.
    print("\n".join(f"{';' if ir else '#'} {line}".rstrip() for line in summary))


def _one_of(text: str, option: str, choices: list[str]) -> str:
    first, *others = options.parse_choices(text, option, choices)
    if others:
        raise ValueError(f"{option} takes one name here; got {text!r}")
    return first


COMMANDS = (asm,)
GROUP = "Kernels"
