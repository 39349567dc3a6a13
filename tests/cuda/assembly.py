"""Compile the GPU kernels without a GPU, and check their machine code. It prints a line of JSON for each.

python tests/cuda/assembly.py                                  the default kernels of two formats
python tests/cuda/assembly.py --variant all --format all --dtype all --arch all --rotate dtype,arch

Without --rotate, that would take hours.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

os.environ["TRITON_INTERPRET"] = "0"

import hazards
import torch
import triton
from triton.backends.compiler import GPUTarget

from qbench_kernels.cuda import configs, fused
from qbench_kernels.cuda.configs import Gpu, Matmul, Matvec, Problem
from qbench_kernels.cuda.layout import PANEL_ROWS, UNIT, layout_of
from qbench_kernels.cuda.packed import Packed
from qbench_kernels.formats import BY_NAME

ROWS, COLS, EXPERTS = 4096, 11008, 8
DTYPES = ("float16", "bfloat16", "float32")
ARCHES = (75, 80, 86, 89, 90, 120)
SHARED_BYTES = 99 << 10  # for one program on sm_86, sm_89 and sm_120; sm_75's kernels need next to none
DEFAULT_VARIANTS = "matvec 4x1,matmul 4x16x3,matmul 4x64x3,decode"

Launch = Callable[[Packed, torch.dtype, Gpu], object]


@dataclass
class Report:
    variant: str
    format: str
    dtype: str
    arch: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    early_writes: int  # to registers that an unfinished wgmma reads
    decodings: int  # of each weight in a tile: one by each warp that shares its row
    ptx: list[str]  # the main loop's instructions

    def faults(self) -> list[str]:
        def has(pattern: str) -> bool:
            return any(re.match(pattern, name) for name in self.ptx)

        is_dot = self.variant.startswith(("matmul", "grouped")) and self.dtype != "float32"
        is_hopper = self.arch == 90 and not self.variant.startswith("matmul 2x")
        stored = 0  # in shared memory, by one thread: x may take half as many bytes as its weights would
        for name in self.ptx:
            if re.match(r"st\.shared|stmatrix", name):
                count, bits = (
                    re.search(r"\.[vx](\d)", name),
                    32 if "matrix" in name else int(name[-2:].lstrip("b")),
                )
                stored += (int(count[1]) if count else 1) * bits // 8
        checks = {
            f"{self.early_writes} writes to registers that wgmma still reads": self.early_writes > 0,
            f"each weight is decoded {self.decodings} times": self.decodings > 1,
            "too much shared memory": self.shared_bytes > SHARED_BYTES,
            "registers spill": self.spilled_bytes > 0,
            "no tensor cores": is_dot and not has(r"wgmma\.mma" if is_hopper else r"mma\.sync"),
            "tensor cores, which would narrow float32": not is_dot and has("(wg)?mma"),
            "decoded weights pass through shared memory": is_dot and stored >= PANEL_ROWS * UNIT * 2,
            "loads that are not pipelined": is_dot and has(r"ld\.global"),
            # A copy that bypasses the L1 cache (.cg) always has 16 bytes.
            "no 16-byte loads": self.variant != "gather" and not has(r"ld\.global.*v4\.b32|cp\.async\.cg"),
        }
        return [fault for fault, applies in checks.items() if applies]


class AbsentGpu:
    """As much of Triton's driver as a compilation needs."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_device(self) -> int:
        return self.arch  # each device has its own kernels

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)


def multiply(config: configs.Config, tokens: int, matrix: Packed, dtype: torch.dtype, gpu: Gpu) -> None:
    x, y = torch.empty(tokens, COLS, dtype=dtype), torch.empty(tokens, ROWS, dtype=dtype)
    fused.multiply(x, matrix, y[0], y, Problem(gpu, ROWS, COLS, tokens, dtype is torch.float32), config)


def multiply_experts(tokens: int, matrix: Packed, dtype: torch.dtype, gpu: Gpu) -> None:
    x, y = torch.empty(tokens, COLS, dtype=dtype), torch.empty(tokens, ROWS // EXPERTS, dtype=dtype)
    problem = Problem(gpu, ROWS // EXPERTS, COLS, tokens, dtype is torch.float32)
    config = configs.default_for_experts(problem, EXPERTS)
    fused.multiply_experts(x, matrix, torch.zeros(tokens, dtype=torch.int64), y, gpu, config)


def variants(dtype: str, arch: int) -> dict[str, Launch]:
    """Each kernel that the defaults or the tuner can choose, by name."""
    found: dict[str, Launch] = {}
    gpu = Gpu("", arch, 132)
    for tokens in (1, 16, 32, 64):
        for config in configs.candidates(Problem(gpu, ROWS, COLS, tokens, dtype == "float32")):
            if isinstance(config, Matvec | Matmul):
                name = "x".join(map(str, list(asdict(config).values())[:3]))
                launch = functools.partial(multiply, config, tokens)
                found.setdefault(f"{type(config).__name__.lower()} {name}", launch)
    if gpu.has_matmul:  # float32 has one tile for all batches
        for tokens in (16,) if dtype == "float32" else (16, 32, 64):
            found[f"grouped experts {tokens}"] = functools.partial(multiply_experts, tokens * EXPERTS)
    return found | {
        "experts": functools.partial(multiply_experts, 2),
        "decode": lambda matrix, dtype, _: fused.decode(matrix, dtype),
        "gather": lambda matrix, dtype, _: fused.gather(matrix, torch.zeros(2, dtype=torch.int64), dtype),
    }


def compiled(variant: str, format: str, dtype: str, arch: int) -> Any:
    """The first kernel that the library's own launch code asks for. Any others are compiled too."""
    scheme, kernels, run = BY_NAME[format].scheme, [], triton.JITFunction.run
    layout = layout_of(scheme, COLS)
    data = torch.empty(ROWS // PANEL_ROWS, layout.panel_bytes, dtype=torch.uint8)
    matrix = Packed(scheme, layout, data, 0, ROWS, True)
    triton.runtime.driver.set_active(AbsentGpu(arch))
    triton.JITFunction.run = lambda *arguments, **options: kernels.append(
        run(*arguments, **options | {"warmup": True})
    )
    try:
        variants(dtype, arch)[variant](matrix, getattr(torch, dtype), Gpu("", arch, 132))
    finally:
        triton.JITFunction.run = run
    return kernels[0]


def inspect(kernel: Any, case: tuple[str, str, str, int]) -> Report:
    usage = output_of(triton.knobs.nvidia.cuobjdump.path, "-res-usage", kernel)
    registers, spilled = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    ptx, shared = kernel.asm["ptx"], kernel.metadata.shared
    early = hazards.early_writes(machine_code(kernel)) if "wgmma" in ptx else []
    sharing = re.findall(r"nvidia_mma<.*warpsPerCTA = \[\d+, (\d+)\]", kernel.asm["ttgir"])
    decodings = max(map(int, sharing), default=1)
    return Report(*case, registers, spilled, shared, len(early), decodings, main_loop(ptx))


def machine_code(kernel: Any) -> str:
    return output_of(triton.knobs.nvidia.nvdisasm.path, "-c", kernel)


def output_of(tool: str, option: str, kernel: Any) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run([tool, option, file.name], capture_output=True, text=True, check=True).stdout


def main_loop(ptx: str) -> list[str]:
    """The instructions of the longest loop, or without one, of the whole kernel."""
    names: list[str] = []
    labels, loop = {}, []
    for line in ptx.splitlines():
        if label := re.match(r"(\$L_\w+):", line):
            labels[label[1]] = len(names)
        elif instruction := re.match(r"\s+(?:@\S+\s+)?([a-zA-Z][\w.]*)", line):
            names.append(instruction[1])
            if (target := re.search(r"bra.*(\$L_\w+)", line)) and target[1] in labels:
                loop = max(loop, names[labels[target[1]] :], key=len)
    return loop if len(loop) > UNIT else names


def cases(arguments: argparse.Namespace) -> Iterator[tuple[str, str, str, int]]:
    def chosen(text: str, everything: Any) -> list[str]:
        return list(everything) if text == "all" else text.split(",")

    dtypes, rotated = chosen(arguments.dtype, DTYPES), arguments.rotate.split(",")
    arches = list(map(int, chosen(arguments.arch, ARCHES)))
    names = dict.fromkeys(name for dtype in dtypes for arch in arches for name in variants(dtype, arch))
    turns = itertools.count(arguments.first_turn)
    for variant in chosen(arguments.variant, names):
        axes = {
            "format": chosen(arguments.format, BY_NAME),
            "dtype": [each for each in dtypes if any(variant in variants(each, arch) for arch in arches)],
            "arch": [each for each in arches if any(variant in variants(dtype, each) for dtype in dtypes)],
        }
        crossed = {name: values for name, values in axes.items() if name not in rotated}
        for values in itertools.product(*crossed.values()):
            case, turn = dict(zip(crossed, values, strict=True)), next(turns)
            for place, name in enumerate(name for name in axes if name in rotated):
                # Out of step with each other, so that all pairs come up.
                case[name] = axes[name][(turn + place * (turn // 6)) % len(axes[name])]
            yield variant, case["format"], case["dtype"], case["arch"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("variant", DEFAULT_VARIANTS), ("format", "q4_0,q4_k"), ("dtype", "float16")):
        parser.add_argument(f"--{name}", default=default, help="a comma-separated list, or all")
    parser.add_argument("--arch", default="90", help="compute capabilities, such as 80,90, or all")
    parser.add_argument("--rotate", default="", help="of format, dtype and arch: take turns on these")
    parser.add_argument("--first-turn", type=int, default=0, help="another number rotates to other cases")
    failed = False
    for case in cases(parser.parse_args()):
        report = inspect(compiled(*case), case)
        failed |= bool(faults := report.faults())
        print(json.dumps(asdict(report) | {"ptx": len(report.ptx), "faults": faults}), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
