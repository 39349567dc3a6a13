"""Estimates by llvm-mca of the int8 microkernels, for cores that are not at hand.

    python bench/estimates.py                       the default tiles, for docs/platforms.md
    python bench/estimates.py --tiles 4x4u,1x8p     these instead: panels x tokens, unpacked or packed

A figure is multiply-adds a cycle over 256 columns, with every operand in the first-level cache. It
leaves out unpacking into a buffer, memory and the clock. On the machine itself, use `qbench tune`.
"""

from __future__ import annotations

import argparse
import dataclasses
import re
import subprocess

from qbench_kernels.codegen import isa, listing, native
from qbench_kernels.cpu import configs, plan
from qbench_kernels.cpu.activations import BLOCK
from qbench_kernels.cpu.panels import layout_for
from qbench_kernels.formats import BY_NAME

CORES = (
    "znver4:avx512vnni,icelake-server:avx512vnni,alderlake:avxvnni,neoverse-n1:neon,"
    "neoverse-v1:neon,neoverse-v1:i8mm,neoverse-v2:neon,neoverse-v2:i8mm"
)
_ITERATIONS = 20


def block_trace(assembly: str, block_size: int) -> list[str]:
    """The instructions that one block of activations takes, in the basic blocks that use vectors.

    The loops are over tiles, blocks of activations, blocks of weights if those are shorter, and strips.
    """
    repeats = [0, 1, *[BLOCK // block_size] * (block_size < BLOCK), BLOCK // 32, 0, 0]
    trace = []
    for block in listing.blocks(assembly):
        depths = re.findall(r"Depth=(\d)$", block.partition("\n\t")[0].split("Child Loop")[0], re.M)
        if depths and listing.uses_vectors(block):
            lines = [line for line in block.splitlines() if re.match(r"\t[a-z{]", line)]
            trace += lines * repeats[int(depths[-1]) - 1]
    return trace


def estimate(problem: plan.Problem, config: plan.Config, core: str, mca: str) -> str:
    emit, tile = plan.microkernel_of(problem, config)
    assembly = listing.without_pins(native.assembly(emit, problem.isa, problem.layout, tile, cpu=core))
    trace = block_trace(assembly, problem.block_size)
    command = [mca, f"-mtriple={problem.isa.architecture}", f"-mcpu={core}", f"-iterations={_ITERATIONS}"]
    command += ["-mattr=" + ",".join(f"+{name}" for name in problem.isa.features)]
    command += ["-all-views=false", "-summary-view"]
    report = subprocess.run(
        command, input="\n".join(trace), capture_output=True, text=True, check=True
    ).stdout
    cycles = int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / _ITERATIONS
    products = tile.panels * problem.isa.lanes * tile.tokens * BLOCK
    spills = sum(bool(re.search(r"(16|32|64)-byte (Folded )?Spill", line)) for line in trace)
    return f"{products / cycles:.0f}" + (f" ({spills})" if spills else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cores", default=CORES, help="LLVM's name for each, and its instruction set")
    parser.add_argument("--formats", default="q4_0,q4_k,q6_k,q8_0")
    parser.add_argument("--batches", default="1,8,128")
    parser.add_argument("--tiles", help="in place of the batches' defaults")
    parser.add_argument("--mca", default="llvm-mca-19")
    options = parser.parse_args()
    names = options.formats.split(",")
    print(f"| Core | Instruction set | {'Tile' if options.tiles else 'Batch'} | {' | '.join(names)} |")
    print("|---|---|--:|" + "--:|" * len(names))
    for core, isa_name in (each.split(":") for each in options.cores.split(",")):
        target = isa.known()[isa_name]
        for case in (options.tiles or options.batches).split(","):
            figures = []
            for name in names:
                tokens = int(case[:-1].split("x")[1] if options.tiles else case)
                layout = layout_for(BY_NAME[name].scheme, target.lanes)
                problem = plan.Problem(target, layout, "int8", 4096, 4096, tokens, 1)
                config = configs.default(problem)
                if options.tiles:
                    shape = {"panels": int(case.split("x")[0]), "tokens": tokens, "unpack": case[-1] == "u"}
                    config = dataclasses.replace(config, **shape)
                figures.append(estimate(problem, config, core, options.mca))
            print(f"| {core} | {isa_name} | {case} | {' | '.join(figures)} |", flush=True)
    print("\nEstimated multiply-adds a cycle. In brackets, the vector registers that 256 columns spill.")


if __name__ == "__main__":
    main()
