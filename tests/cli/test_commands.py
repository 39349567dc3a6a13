import json
import re
import subprocess
import sys

import pytest
import torch

import qbench
from qbench._measure import machine
from qbench._measure.timing import Timing
from qbench._torch import private
from qbench.bench.record import Entry
from qbench.cli import qmatmul_table
from qbench.peers import torch_int4
from qbench.peers.interface import Call, Layout
from qbench.suites import models

SMALL = "qmatmul --shape 64x256 --batch 2 --iters 2"
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")


def medians(path):
    runs = json.loads(path.read_text())["benchmarks"]
    return {run["run_name"]: run for run in runs if run.get("aggregate_name") == "median"}


def test_the_table_and_the_record_agree(run, limits, tmp_path):
    threads = torch.get_num_threads(), qbench.get_num_threads()
    line = "qmatmul --shape 64×256 --batch 1,3 --threads 1 --precision int8,float --iters 4 --json"
    status, out, err = run(line, tmp_path / "run.json")
    assert status == 0
    assert (torch.get_num_threads(), qbench.get_num_threads()) == threads
    assert "Instruction set" in out
    assert "[2/2] timing" in err

    found = medians(tmp_path / "run.json")
    assert len(found) == 2 * 5
    case = "qmatmul/q4_0/64x256/batch:3/{}/threads:1"
    ours = found[case.format("qbench_int8")]
    assert (ours["repetitions"], ours["weight_bytes"]) == (4, 64 * 8 * 18)
    assert 1e-6 < ours["nmse"] < 1e-4
    assert found[case.format("qbench_float")]["nmse"] < 1e-10
    assert ours["operations_per_second"] == pytest.approx(2 * 3 * 64 * 256 / ours["real_time"] * 1e9)

    dense = min(
        found[case.format(name)]["real_time"] for name in ("numpy_float32", "torch_float32", "torch_bfloat16")
    )
    cells = [row.split() for row in out.splitlines() if row.startswith("qbench int8")][1]
    assert float(cells[2]) == pytest.approx(ours["real_time"] / 1e6, rel=0.01, abs=1e-4)
    assert float(cells[6].removesuffix("x")) == pytest.approx(dense / ours["real_time"], abs=0.006)


def test_every_peer_gets_a_row_within_80_columns(run, limits, monkeypatch):
    monkeypatch.delenv("IK_GGML_LIB", raising=False)
    status, out, _ = run(f"{SMALL} --peers --shape 33x544")
    assert status == 0
    for peer in ("ggml", r"ik_llama\.cpp +no library named", "onnxruntime", "torch int4", "onednn"):
        assert len(re.findall(f"^{peer}", out, re.MULTILINE)) == 2
    assert "wrong output" not in out
    assert max(map(len, out.splitlines())) <= 80


@needs_onednn
def test_onednn_is_timed_beside_q8_0_with_its_own_errors(run, limits, monkeypatch, tmp_path):
    threads, multiply = set(), private.OnednnMatmul.__call__
    monkeypatch.setattr(
        private.OnednnMatmul,
        "__call__",
        lambda *args: threads.add(torch.get_num_threads()) or multiply(*args),
    )
    line = f"{SMALL} --format q4_0,q8_0 --threads 1 --peers --only onednn --json"
    status, out, _ = run(line, tmp_path / "run.json")
    assert (status, threads) == (0, {1})
    assert re.search("onednn +has no q4_0", out)
    found = medians(tmp_path / "run.json")["qmatmul/q8_0/64x256/batch:2/onednn/threads:1"]
    assert 5e-5 < found["nmse"] < 1e-3 and found["loud_nmse"] > 30 * found["nmse"]


def test_the_widest_figures_fit_80_columns():
    parameters = {"kernel": "ik_llama.cpp", "layout": "repacked", "kind": "peer", "cold": True}
    parameters |= {"shape": (8192, 28672), "format": "q8_0", "batch": 512, "device": "cpu"}
    parameters |= {"roofline_limit": "memory"}
    counters = {"weight_bytes": 1.2e9, "nmse": 1e-5, "loud_nmse": 2e-3, "roofline_share": 1.01}
    entry = Entry("", 2, Timing([1e-5, 1e-4], 1), parameters, {"bytes": 1e5, "operations": 1e8}, counters)
    lines = qmatmul_table.render([[entry]], {}, "").splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[3].split()[-2:] == ["1e-05", "2e-03"] and len(lines[3]) == len(lines[0])


def test_a_wrong_result_is_an_error_and_not_a_timing(run, limits, monkeypatch, tmp_path):
    right = qbench.qmatmul
    monkeypatch.setattr(qbench, "qmatmul", lambda *args, **options: right(*args, **options) * 1.02)
    status, out, err = run(f"{SMALL} --json", tmp_path / "run.json")
    assert status == 1
    assert re.search("qbench int8 +wrong output", out)
    assert "breaks the numerical contract" in err
    assert not any("qbench" in name for name in medians(tmp_path / "run.json"))


def test_a_wrong_peer_is_not_timed(run, limits, monkeypatch):
    wrong = Layout("", 1, lambda x: Call(int, lambda: x[:, :64], 1))
    monkeypatch.setattr(torch_int4, "load", lambda *_: [wrong])
    status, out, _ = run(f"{SMALL} --peers")
    assert status == 0
    assert re.search("torch int4 +wrong output", out)


def test_a_figure_above_the_limit_is_flagged(run, limits):
    assert "measuring fault" not in run(SMALL)[1]
    limits(1e3)
    assert "measuring fault" in run(SMALL)[1]


def test_a_model_adds_up_its_projections(run, limits, monkeypatch, tmp_path):
    monkeypatch.setitem(models.MODELS, "tiny", models._Layer(64, 32, 96))
    _, out, _ = run("qmatmul --model tiny --batch 1 --iters 1 --json", tmp_path / "run.json")
    found = medians(tmp_path / "run.json")
    times = {
        name.split("/")[2]: entry["real_time"] / 1e6 for name, entry in found.items() if "qbench" in name
    }
    total = 2 * (times["64x64"] + times["32x64"] + times["96x64"]) + times["64x96"]
    assert "(gate, up)" in out
    printed = out.partition("all 7 projections")[2].splitlines()[1].split()[-1]
    assert float(printed) == pytest.approx(total, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--shape 4096", "--shape takes two positive integers"),
        ("--shape 64x544 --format q4_k", "multiple of 256 columns, not 544: q4_0"),
        ("--shape 64x50", "no format fits; try 64"),
        ("--shape 99999999x99999744", "won't fit in memory"),
        ("--batch 99999999999", "won't fit in memory"),
        ("--format q9_9", "unknown --format 'q9_9'"),
        ("--precision half", "unknown --precision"),
        ("--model gpt", "llama-7b"),
        ("--threads 0", "--threads takes"),
        ("--threads 5000", "--threads is at most"),
        ("--iters 0", "--iters"),
        ("--device tpu", "unknown device"),
        ("--device cuda", "this machine has none"),
        ("--json missing/run.json", "cannot write"),
        ("--ik-lib missing.so", "no ik_llama.cpp library"),
    ],
)
def test_a_mistake_is_named_before_any_measuring(run, monkeypatch, tmp_path, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "gpus", list)
    status, out, err = run(f"qmatmul {arguments}")
    assert (status, out) == (2, "")
    assert cause in err


def test_a_gpu_that_torch_cannot_use_is_another_error(run, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: ["H100"])
    assert "has a GPU (H100), but" in run("qmatmul --device cuda:0")[2]


def test_formats_lists_sizes_and_errors(run, monkeypatch):
    monkeypatch.setattr(qbench, "FORMATS", {"q4_0": qbench.FORMATS["q4_0"]})
    *sizes, error = run("formats")[1].splitlines()[1].split()
    assert sizes == ["q4_0", "4.5", "4.5", "32", "18"]
    assert float(error) == pytest.approx(7.38e-3, rel=0.02)


def test_info_names_the_instruction_set(run, monkeypatch):
    monkeypatch.setenv("QBENCH_ISA", "portable")
    assert re.search("Instruction set +portable", run("info")[1])
    monkeypatch.setenv("QBENCH_ISA", "mmx")
    status, _, err = run("info")
    assert status == 2
    assert "QBENCH_ISA" in err


def test_roofline_prints_three_limits(run):
    threads, *rates = run("roofline --threads 1")[1].splitlines()[-1].split()
    assert threads == "1"
    assert [float(rate) > 0 for rate in rates] == [True] * 3


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "qbench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "qmatmul" in done.stdout
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_several_formats_get_geometric_means_over_the_rivals_that_have_them_all():
    def entry(name, batch, kernel, kind, seconds):
        parameters = {"kernel": kernel, "kind": kind, "cold": True, "shape": (64, 256), "device": "cpu"}
        parameters |= {"format": name, "batch": batch}
        counters, work = {"weight_bytes": 1, "nmse": 0}, {"bytes": 1, "operations": 1}
        return Entry("", 2, Timing([seconds * batch]) if seconds else None, parameters, work, counters)

    kernels = {"qbench": "ours", "whole": "peer", "partial": "peer", "numpy": "dense"}
    cases = [
        [entry(name, batch, *kernel, each) for kernel, each in zip(kernels.items(), times, strict=True)]
        for name, times in {"q4_0": (1, 2, 0.5, 3), "q8_0": (2, 16, None, 6)}.items()
        for batch in (1, 8)
    ]
    means = qmatmul_table.render(cases, {}, "").split("\n\n")[-2]
    assert [" ".join(line.split()) for line in means.splitlines()] == [
        "64x256, 2 threads: geometric means over 2 formats",
        "our speed over batch 1 batch 8",
        "whole 4.00x 4.00x",
        "best peer 2.00x 2.00x",
        "worst format q4_0 0.50x q4_0 0.50x",
        "fastest dense 3.00x 3.00x",
    ]
    assert "geometric" not in qmatmul_table.render(cases[:2], {}, "")
