"""What Triton's compiler makes of the kernels. It runs in other processes, as the interpreter replaces it."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from devices import needs_triton

BENCH = Path(__file__).parents[2] / "bench"
KINDS = ("matvec", "matmul", "experts", "grouped", "decode", "gather")


def compiled(options):
    """The kinds of kernel and the architectures that these options cover, none of which may have a fault."""
    command = [sys.executable, BENCH / "gpu_assembly.py", "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    reports = list(map(json.loads, done.stdout.splitlines()))
    assert not [
        (r["variant"], r["format"], r["dtype"], r["arch"], r["faults"]) for r in reports if r["faults"]
    ]
    assert done.returncode == 0, done.stderr
    return {(report["variant"].split()[0], report["arch"]) for report in reports}


@needs_triton
@pytest.mark.parametrize("arch", [80, 90])
def test_each_variant_compiles_and_fits(arch):
    """Formats and types take turns. `make cuda-checks` covers more architectures, and another Triton."""
    options = (
        f"--variant all --format all --dtype all --arch {arch} --rotate format,dtype --first-turn {arch}"
    )
    assert compiled(options.split()) == {(kind, arch) for kind in KINDS}


@needs_triton
def test_a_t4s_kernels_compile():
    options = ["--variant", "matvec 4x1,decode,matmul 4x16x3", "--format", "q4_k", "--arch", "75"]
    assert compiled(options) == {("matvec", 75), ("decode", 75)}


@needs_triton
def test_a_batch_size_compiles_nothing_and_a_second_call_searches_for_nothing():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [BENCH, BENCH.parent, *sys.path]))}
    script = Path(__file__).with_name("launches.py")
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
    early_writes = runpy.run_path(BENCH / "gpu_hazards.py")["early_writes"]
    assert early_writes(listing) == list(map(str, early))
