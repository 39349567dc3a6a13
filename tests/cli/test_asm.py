import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding
from oracle import gaussian, random_tensor

import qbench
from qbench._backends.cpu import plans
from qbench_kernels.codegen import isa, listing, native

DOTS = {"avx2": "vpmaddubsw", "avxvnni": "vpdpbusd", "avx512vnni": "vpdpbusd", "neon": "sdot"}


def summary(text):
    counts = {name: int(count) for name, count in re.findall(r"^[#;] ([a-z][\w.]*) +(\d+)$", text, re.M)}
    rows, tokens = map(int, re.search(r"Tile: (\d+) rows x (\d+) token", text).groups())
    assert f": {sum(counts.values())} instructions for 32 columns" in text
    return counts, rows * tokens * 32


@pytest.mark.parametrize("target", DOTS)
@pytest.mark.parametrize(("name", "batch"), [("q4_0", 1), ("Q4_K", 128)])
def test_the_inner_loop_has_a_dot_instruction_for_each_vector_of_products(run, target, name, batch):
    status, text, _ = run(f"asm --format {name} --batch {batch} --isa {target}")
    counts, products = summary(text)
    assert status == 0 and counts[DOTS[target]] * isa.known()[target].vector_bytes == products
    assert re.search(rf"^_?qbench_int8_microkernel_{name.lower()}_\dx\d_\w+_{target}:", text, re.M)
    assert not {"ret", "retq"} & set(counts)


def test_float_precision_and_another_spelling(run):
    counts, products = summary(run("asm --batch 128 --precision float --isa AVX-512_VNNI")[1])
    assert 16 * sum(count for name, count in counts.items() if name.startswith("vfmadd")) == products


def test_the_ir_parses_as_it_is_printed(run):
    status, text, _ = run("asm --ir --isa neon")
    assert status == 0 and summary(text)[0]["sdot"]
    assert binding.parse_assembly(text).get_function("qbench_int8_microkernel_q4_0_4x1_packed_neon")


@pytest.mark.parametrize("batch", [1, 11, 40])
def test_it_shows_the_kernel_that_a_product_runs(run, monkeypatch, batch):
    loaded, address = [], native.address
    monkeypatch.setattr(native, "address", lambda *key: loaded.append(native.symbol(*key)) or address(*key))
    plans._product.cache_clear()
    plans._plan.cache_clear()
    qbench.qmatmul(gaussian(batch, 256), random_tensor("q4_k", 16, 256))
    assert re.search(r"^# (qbench\w+)$", run("asm --format q4_k --batch", batch)[1], re.M)[1] in loaded


@pytest.mark.parametrize(
    "mistake", ["--isa mmx", "--format q4_k_m", "--format q4_0,q8_0", "--batch 0", "--precision half"]
)
def test_a_mistake_names_its_option(run, mistake):
    status, text, error = run(f"asm {mistake}")
    assert (status, text) == (2, "") and mistake.split()[0] in error


def test_a_loop_of_several_blocks_with_spills():
    loop = listing.inner_loop(
        "// %bb.0:\n\tmov\tx0, x1\n"
        ".LBB0_1:  // =>This Inner Loop Header: Depth=1\n"
        "\tstr\tq0, [sp]  // 16-byte Spill\n\tb.eq\t.LBB0_10\n"
        "// %bb.2:  //   in Loop: Header=BB0_1 Depth=1\n\tldr\tq0, [sp]  // 16-byte Reload\n\t.p2align\t4\n"
        ".LBB0_10:  // =>This Inner Loop Header: Depth=1\n\tnop\n"
        "// %bb.11:  //   in Loop: Header=BB0_10 Depth=1\n\tnop\n"
        "// %bb.12:\n\tret\n"
    )
    assert loop == listing.Loop(".LBB0_1", {"str": 1, "b.eq": 1, "ldr": 1}, spills=1, reloads=1)


PROFILED = """
import os, numpy, qbench
from qbench._backends.cpu import plans
w = qbench.QTensor.from_bytes(bytes(34 * 8), "q8_0", (8, 32))
qbench.qmatmul(numpy.ones(32, "f4"), w)
print(os.getpid(), plans.product_for(w._storage.panels().geometry, 1, "int8").plan.nest.narrow_kernel)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="perf is Linux's")
@pytest.mark.parametrize("variable", [None, "QBENCH_PERF_MAP", "PERF_BUILDID_DIR"])
def test_perf_gets_the_names_only_when_it_is_wanted(variable, tmp_path):
    redirect = f"from qbench_kernels.codegen import perf_map; perf_map._PATH = '{tmp_path}/{{pid}}'"
    clean = {name: value for name, value in os.environ.items() if "PERF" not in name}
    output = subprocess.check_output(
        [sys.executable, "-c", redirect + PROFILED], env=clean | ({variable: "1"} if variable else {})
    )
    pid, kernel = map(int, output.split())
    assert list(tmp_path.iterdir()) == ([Path(tmp_path, str(pid))] if variable else [])
    if variable:
        lines = map(str.split, (tmp_path / str(pid)).read_text().splitlines())
        (name,) = (name for at, size, name in lines if 0 <= kernel + 100 - int(at, 16) < int(size, 16))
        assert re.fullmatch(rf"qbench_int8_microkernel_q8_0_\dx1_packed_{isa.current().name}", name)
