"""Compile the GPU kernels without a GPU, check them, and print what their machine code holds.

python bench/gpu_assembly.py                                     the default kernels of two formats
python bench/gpu_assembly.py --variant all --format all --dtype all --arch 80,90      everything: hours
python bench/gpu_assembly.py --variant all --format all --dtype all --arch 80,90 --rotate dtype,arch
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
SHARED_BYTES = 99 << 10  # for one program on sm_86 and sm_89, which have the least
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
    fused.multiply_experts(x, matrix, torch.zeros(tokens, dtype=torch.int64), y, gpu)


def variants(dtype: str) -> dict[str, Launch]:
    """Each kernel that the defaults or the tuner can choose, by name."""
    found: dict[str, Launch] = {}
    for tokens in (1, 16, 32, 64):
        for config in configs.candidates(Problem(Gpu("", 90, 132), ROWS, COLS, tokens, dtype == "float32")):
            if isinstance(config, Matvec | Matmul):
                name = "x".join(map(str, list(asdict(config).values())[:3]))
                launch = functools.partial(multiply, config, tokens)
                found.setdefault(f"{type(config).__name__.lower()} {name}", launch)
    return found | {
        "experts": functools.partial(multiply_experts, 2),
        "grouped experts": functools.partial(multiply_experts, 16 * EXPERTS),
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
        variants(dtype)[variant](matrix, getattr(torch, dtype), Gpu("", arch, 132))
    finally:
        triton.JITFunction.run = run
    return kernels[0]


def inspect(kernel: Any, case: tuple[str, str, str, int]) -> Report:
    usage = output_of(triton.knobs.nvidia.cuobjdump.path, "-res-usage", kernel)
    registers, spilled = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    return Report(*case, registers, spilled, kernel.metadata.shared, main_loop(kernel.asm["ptx"]))


def instructions_per_weight(kernel: Any, variant: str) -> float:
    """In the machine code's main loop, in which a thread decodes one unit of each of its rows."""
    rows = 1 if variant == "gather" else PANEL_ROWS * (2 if re.fullmatch(r"matvec \dx2", variant) else 1)
    return len(main_loop(output_of(triton.knobs.nvidia.nvdisasm.path, "-c", kernel))) / (rows * UNIT)


def output_of(tool: str, option: str, kernel: Any) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run([tool, option, file.name], capture_output=True, text=True, check=True).stdout


def main_loop(assembly: str) -> list[str]:
    """The instructions of the longest loop in PTX or SASS, or without one, of the whole kernel."""
    names: list[str] = []
    labels, loop = {}, []
    for line in assembly.splitlines():
        if label := re.match(r"([.$]L_\w+):", line):
            labels[label[1]] = len(names)
        elif instruction := re.match(r"\s+(?:/\*\w+\*/\s+)?(?:@\S+\s+)?([a-zA-Z][\w.]*)", line):
            names.append(instruction[1])
            if (target := re.search(r"(?i:bra).*([.$]L_\w+)", line)) and target[1] in labels:
                loop = max(loop, names[labels[target[1]] :], key=len)
    return loop if len(loop) > UNIT else names


def cases(arguments: argparse.Namespace) -> Iterator[tuple[str, str, str, int]]:
    def chosen(text: str, everything: Any) -> list[str]:
        return list(everything) if text == "all" else text.split(",")

    dtypes, rotated = chosen(arguments.dtype, DTYPES), arguments.rotate.split(",")
    names = dict.fromkeys(name for dtype in dtypes for name in variants(dtype))
    turns = itertools.count()
    for variant in chosen(arguments.variant, names):
        axes = {
            "format": chosen(arguments.format, BY_NAME),
            "dtype": [dtype for dtype in dtypes if variant in variants(dtype)],
            "arch": list(map(int, arguments.arch.split(","))),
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
    parser.add_argument("--arch", default="90", help="compute capabilities, such as 80,90")
    parser.add_argument("--rotate", default="", help="of format, dtype and arch: take turns on these")
    parser.add_argument("--json", action="store_true", help="skip the machine code, and print JSON lines")
    arguments, failed = parser.parse_args(), False
    if not arguments.json:
        print(f"Triton {triton.__version__}, {ROWS}x{COLS}\n")
        print("| Kernel | Format | Type | sm | Instructions a weight | Registers | Shared KiB | Faults |")
        print("|---|---|---|--:|--:|--:|--:|---|")
    for case in cases(arguments):
        report = inspect(kernel := compiled(*case), case)
        failed |= bool(faults := report.faults())
        if arguments.json:
            print(json.dumps(asdict(report) | {"ptx": len(report.ptx), "faults": faults}), flush=True)
            continue
        per_weight = f"{instructions_per_weight(kernel, report.variant):.1f}"
        cells = (*case, per_weight, report.registers, round(report.shared_bytes / 1024), ", ".join(faults))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
