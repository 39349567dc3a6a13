"""What Triton's compiler makes of the kernels. It runs in other processes, as the interpreter replaces it."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from devices import needs_triton

HERE = Path(__file__).parent


@needs_triton
@pytest.mark.parametrize(
    ("arch", "variants"),
    [
        (75, ["matvec 4x1", "decode"]),
        (80, ["matmul 8x64x2", "matmul 1x8x2", "gather"]),
        (90, ["matmul 4x16x3", "grouped experts 64", "experts"]),
    ],
)
def test_each_kind_of_kernel_compiles_and_fits(arch, variants):
    """Formats and types take turns. `make cuda-checks` has every variant and architecture, on two Tritons."""
    options = f"--format all --dtype all --rotate format,dtype --arch {arch} --first-turn {arch}"
    command = [sys.executable, HERE / "assembly.py", *options.split(), "--variant", ",".join(variants)]
    done = subprocess.run(command, capture_output=True, text=True)
    reports = list(map(json.loads, done.stdout.splitlines()))
    assert not [report for report in reports if report["faults"]]
    assert done.returncode == 0, done.stderr
    assert [report["variant"] for report in reports] == variants


@needs_triton
def test_a_batch_size_compiles_nothing_and_a_second_call_searches_for_nothing():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [HERE.parents[1], *sys.path]))}
    script = HERE / "launches.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["binaries"] == ["matmul", "add_splits", "matvec"]
    assert {first["launches"][0][1] for first, _ in found["float16"]} == {"1", "2", "4"}  # splits
    for first, second in found["float16"] + found["float32"]:
        assert first["searches"] and not second["searches"] and first["launches"] == second["launches"]
    assert found["misaligned"]["launches"][0][4] == "matvec 4"


WGMMA = "HGMMA.64x16x16.F32 R24, R4, gdesc[UR4], R24, gsb0"
OTHER = "HGMMA.64x16x16.F32 R24, R8, gdesc[UR4], R24, gsb0"


@pytest.mark.parametrize(
    ("lines", "early"),
    [
        ([WGMMA, "MOV R7, R0", "MOV R8, R0", "STS [R0], R4"], [1]),
        ([WGMMA, "WARPGROUP.DEPBAR.LE gsb0, 0x0", "MOV R7, R0"], []),
        ([WGMMA, OTHER, "WARPGROUP.DEPBAR.LE gsb0, 0x1", "MOV R4, R0", "MOV R8, R0"], [4]),
        ([WGMMA, "LDS.128 R0, [R9]", "LDS.64 R3, [R9]", "LOP3.LUT P0, R5, R0, R1, RZ, 0xc0, !PT"], [2, 3]),
        (["MOV R4, R0", WGMMA, "@P0 BRA `(.L_x_0)", "WARPGROUP.DEPBAR.LE gsb0, 0x0"], [0]),
        (["MOV R4, R0", WGMMA, "WARPGROUP.DEPBAR.LE gsb0, 0x0", "@P0 BRA `(.L_x_0)"], []),
        ([WGMMA, "EXIT", "MOV R4, R0"], []),
    ],
)
def test_writes_that_overtake_a_wgmma_are_found(lines, early):
    listing = ".L_x_0:\n" + "".join(f"    /*{at}*/  {line} ;\n" for at, line in enumerate(lines))
    early_writes = runpy.run_path(HERE / "hazards.py")["early_writes"]
    assert early_writes(listing) == list(map(str, early))
