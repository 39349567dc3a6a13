"""`qbench qmatmul` on the common runner, and with a user's kernels."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import qbench
from qbench.bench import roofline, store
from qbench.suites import workload

SMALL = "qmatmul --shape 64x256 --batch 2 --iters 2"
NAME = "qmatmul/q4_0/64x256/batch:2/{}/threads:1"
KERNELS = """
import numpy as np
import torch

prepared = []

def right(w):
    prepared.append(floats := w.dequantize().T)
    return lambda x: np.dot(x.view(np.ndarray), floats)

def in_torch(w):
    floats = torch.from_numpy(w.dequantize())
    return lambda x: torch.nn.functional.linear(x, floats)

def one_wrong_element(w):
    def multiply(x):
        y = x @ w.dequantize().T
        y[-1, 7] += 3
        return y
    return multiply

def transposed(w):
    return lambda x: w.dequantize() @ x.T

def raises(w):
    return lambda x: 1 / 0

def exits(w):
    raise SystemExit("\\x1b[31mbye")

def forgets_to_return(w):
    pass

def returns_nothing(w):
    return lambda x: None

number = 3
"""
PLAIN_BLOCKS = """
def blocks(w):
    def multiply(x):
        blocks = x.reshape(-1, 256)
        steps = np.abs(blocks).max(1, keepdims=True) / 127
        return (np.rint(blocks / steps) * steps).reshape(x.shape) @ w.dequantize().T
    return multiply
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, limits):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(KERNELS, "utf-8-sig", newline="\r\n")


def stored():
    return {entry.name: entry for entry in store.load("latest").entries}


def test_numpy_and_torch_kernels_are_timed_beside_ours(run):
    status, out, _ = run(f"{SMALL} --threads 1 --kernel mine.py:right --kernel mine.py:in_torch")
    assert status == 0
    ours, theirs = (stored()[NAME.format(name)] for name in ("qbench_int8", "mine:in_torch"))
    assert theirs.counters["nmse"] < 1e-10 and theirs.parameters["roofline_limit"] == "int8"
    ratio = re.search(r"mine:in_torch runs at (\S+)x the speed of qbench int8", out)[1]
    assert float(ratio) == pytest.approx(ours.timing.median / theirs.timing.median, abs=0.006)
    assert re.search(r"^mine:right +0\.", out, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("one_wrong_element", r"wrong output: .*7"),
        ("transposed", r"wrong output: .*shape"),
        ("raises", r"ZeroDivisionError: division by zero \(mine.py, line 26\)"),
        ("exits", r"SystemExit: \\x1b\[31mbye"),
        ("forgets_to_return", "must return a function"),
        ("returns_nothing", "None"),
    ],
)
def test_a_faulty_kernel_gets_a_row_and_the_rest_are_timed(run, name, row):
    status, out, err = run(f"{SMALL} --threads 1 --kernel mine.py:{name} --kernel mine.py:right")
    assert status == 1
    assert re.search(f"^mine:{name} .*{row}", out, re.MULTILINE), out
    assert f"mine:{name} failed on q4_0 64x256, batch 2" in err
    assert [name for name, entry in stored().items() if not entry.timing] == [NAME.format(f"mine:{name}")]


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ("absent.py:right", "there is no file absent.py"),
        ("mine.py", "FILE:NAME"),
        ("mine.py:rihgt", "right"),
        ("mine.py:number", "must be a function"),
        ("bad.py:kernel", "ModuleNotFoundError: No module named 'nowhere' (bad.py, line 1)"),
        ("mine.py:right --kernel other/mine.py:right", "two kernels are named mine:right"),
    ],
)
def test_a_kernel_that_cannot_be_found_is_named(run, kernel, cause):
    Path("bad.py").write_text("import nowhere")
    Path("other").mkdir()
    Path("other/mine.py").write_text(KERNELS)
    status, out, err = run(f"{SMALL} --kernel {kernel}")
    assert (status, out) == (2, "")
    assert cause in err


def test_a_kernel_prepares_each_cold_copy_once_for_all_batches(run, monkeypatch):
    monkeypatch.setattr(workload, "copies", lambda *_: 3)
    Path("counted.py").write_text(KERNELS + "def kernel(w):\n print('prepared')\n return right(w)")
    status, out, _ = run(f"{SMALL} --batch 5 --kernel counted.py:kernel --only counted")
    assert (status, out.count("prepared"), "qbench int8" in out) == (0, 3, False)


@pytest.mark.parametrize("command", [SMALL, "run qmatmul --set shape=64x256 --set batch=2 --iters 2"])
@pytest.mark.parametrize(
    ("option", "mark"), [("--cold", "/cold"), ("--callers 2", "/callers:2"), ("--memory", "")]
)
def test_the_runners_conditions_apply(run, command, option, mark):
    assert run(f"{command} --threads 1 --only qbench,numpy {option}")[0] == 0
    assert list(stored()) == [NAME.format(name) + mark for name in ("qbench_int8", "numpy_float32")]
    for entry in stored().values():
        assert entry.parameters["cold"] == (option == "--cold")
        assert ("peak_bytes" in entry.counters) == (option == "--memory")


def test_a_kernel_may_not_quantize_when_only_floats_are_timed(run):
    Path("coarse.py").write_text(
        "def k(w):\n return lambda x: x.astype('f2').astype('f4') @ w.dequantize().T"
    )
    line = f"{SMALL} --kernel coarse.py:k --only coarse"
    assert (run(line)[0], run(f"{line} --precision float")[0]) == (0, 1)


def test_a_file_runs_under_its_own_name_and_with_numbas_threads_set(run):
    body = "import numba\ndef k(w):\n print(__name__, numba.get_num_threads())\n"
    Path("told.py").write_text(body + " return lambda x: x @ w.dequantize().T")
    assert "told 1\n" in run(f"{SMALL} --kernel told.py:k --only told --threads 1")[1]


def test_the_gate_fails_a_case_that_can_no_longer_be_made(run):
    head = "from qbench import bench\n@bench.benchmark\ndef f():\n return "
    for name, cases in {"a": "{'one': int, 'two': int}", "b": "1 / 0"}.items():
        Path("cases.py").write_text(f"{head}{cases}\n@bench.benchmark\ndef g():\n return int")
        run(f"run cases.py --iters 20 --json {name}.json")
    status, out, err = run("compare a.json b.json --fail-above 100000%")
    assert status == 1 and "ZeroDivisionError" in out + err


def test_the_loud_column_tells_who_drowns_the_quiet_channels(run):
    Path("plain.py").write_text(KERNELS + PLAIN_BLOCKS)
    line = "qmatmul --shape 64x2048 --batch 64 --iters 2 --threads 1 --kernel plain.py:blocks --csv run.csv"
    status, out, _ = run(line)
    assert status == 0
    entries = {entry.parameters["kernel"]: entry for entry in stored().values()}
    loud = {name: entry.counters["loud_nmse"] for name, entry in entries.items()}

    weights = workload.random_weights("q4_0", (64, 2048))
    x, floats = workload.Reference(weights, [64]).loud_x.astype(np.float64), workload.decode(weights).T
    blocks = x.reshape(-1, 256)
    steps = np.abs(blocks).max(1, keepdims=True) / 127
    error = ((np.rint(blocks / steps) * steps).reshape(x.shape) - x) @ floats
    quiet = np.where(np.abs(x) > 10, 0, x) @ floats
    assert loud["plain:blocks"] == pytest.approx(np.square(error).sum() / np.square(quiet).sum(), rel=0.05)
    assert loud["plain:blocks"] > 50 * entries["plain:blocks"].counters["nmse"]
    assert loud["qbench int8"] < 1e-4 and loud["numpy float32"] < 1e-9

    for name, value in loud.items():
        assert re.search(f"^{name} .* {value:.0e}$", out, re.MULTILINE)
    rows = csv.DictReader(Path("run.csv").read_text().splitlines())
    assert [float(row["loud_nmse"]) for row in rows] == list(loud.values())


@pytest.mark.parametrize("precision", ["int8", "float"])
def test_a_loud_error_fails_no_kernel(run, precision):
    column = workload.Reference(workload.random_weights("q4_0", (64, 256)), [2]).loud_columns[0]
    body = "def k(w):\n return lambda x: x @ w.dequantize().T * (np.nan if is_loud(x) else 1)\n"
    Path("deaf.py").write_text(
        f"import numpy as np\nis_loud = lambda x: abs(x[:, {column}]).min() > 90\n{body}"
    )
    status, out, _ = run(f"{SMALL} --kernel deaf.py:k --only deaf --precision {precision}")
    assert status == 0 and re.search("^deaf:k .* inf$", out, re.MULTILINE)
    assert [bool(entry.timing) for entry in stored().values()] == [True]


def test_a_record_with_no_loud_error_still_compares(run):
    run(f"{SMALL} --only qbench --json new.json")
    record = json.loads(Path("new.json").read_text())
    assert record["context"]["qbench_record_version"] == 1
    assert any([each.pop("loud_nmse", None) for each in record["benchmarks"]])
    Path("old.json").write_text(json.dumps(record))
    status, out, _ = run("compare old.json new.json")
    assert status == 0 and "qbench_int8" in out


def test_only_must_name_a_kernel(run):
    status, _, err = run(f"{SMALL} --only qbnech")
    assert status == 2 and "--only left nothing to time" in err


def test_every_file_is_timed(run):
    for name, rows in (("a", 32), ("b", 64)):
        qbench.save_gguf(f"{name}.gguf", {"w.weight": qbench.quantize(np.ones((rows, 64)), "q8_0")})
    status, out, _ = run("qmatmul --gguf a.gguf --gguf b.gguf --batch 1 --iters 1 --only qbench")
    assert (status, [entry.parameters["shape"] for entry in stored().values()]) == (0, [[32, 64], [64, 64]])
    assert re.findall(r"^(\S+)\nall 1 tensors", out, re.MULTILINE) == ["a.gguf", "b.gguf"]


def test_a_doubtful_limit_is_marked(run, monkeypatch):
    assert "~" not in run(SMALL)[1]
    monkeypatch.setattr(roofline.PeakMeter, "take", lambda *_: roofline.Roofline(1e15, 1e14, 1e15))
    out = run(SMALL)[1]
    assert re.search(r"qbench int8 .* ~0% i8", out) and "int8 probe was slower" in out
    assert all(entry.parameters["roofline_doubt"] for entry in stored().values())
