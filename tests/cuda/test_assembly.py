"""Every kernel variant compiles for sm_80 and sm_90. Formats and types take turns."""

import json
import subprocess
import sys
from pathlib import Path

from devices import needs_triton

SCRIPT = Path(__file__).parents[2] / "bench" / "gpu_assembly.py"


@needs_triton
def test_each_variant_compiles_and_fits():
    """In a process of its own, since the interpreter replaces the parts of Triton that would compile."""
    options = "--variant all --format all --dtype all --arch 80,90 --rotate format,dtype --json"
    done = subprocess.run([sys.executable, SCRIPT, *options.split()], capture_output=True, text=True)
    reports = list(map(json.loads, done.stdout.splitlines()))
    assert not [
        (r["variant"], r["format"], r["dtype"], r["arch"], r["faults"]) for r in reports if r["faults"]
    ]
    assert done.returncode == 0, done.stderr
    kernels = {(report["variant"].split()[0], report["arch"]) for report in reports}
    kinds = ("matvec", "matmul", "experts", "grouped", "decode", "gather")
    assert kernels == {(kind, arch) for kind in kinds for arch in (80, 90)}
