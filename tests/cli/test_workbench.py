import html.parser
import re
import subprocess
import sys

import numpy as np
import pytest

import qbench
from qbench._measure.timing import Timing
from qbench.bench import plot_data, reading, record, roofline, store
from qbench.bench.record import Entry

MINE = """
from qbench import bench

@bench.benchmark(bench.product(n=[1, 0, 2], tags="short"))
def divide(n):
    return lambda: 1 / n
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QBENCH_RESULTS_DIR", str(tmp_path / "results"))
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path


def statuses(reference="latest"):
    return {entry.name: bool(entry.timing) for entry in store.load(reference).entries}


def test_a_failing_case_is_reported_and_the_rest_go_on(run, folder):
    status, out, err = run("run mine.py --iters 3 --json a.json --csv a.csv --markdown a.md")
    assert status == 1
    assert re.search(r"divide_n0 +failed: ZeroDivisionError.*mine.py, line 6", out)
    assert statuses() == statuses("a.json") == {"divide_n1": True, "divide_n0": False, "divide_n2": True}
    assert [len((folder / name).read_text().splitlines()) for name in ("a.csv", "a.md")] == [4, 5]
    run_id = re.search(r"Saved as run (\w+)", err)[1]
    assert run("run mine.py --iters 3 -k divide_2")[0] == 0
    assert statuses("latest~1") == statuses(run_id[:6]) != statuses()
    assert re.search(rf"1 +mine.py\n{run_id} .* 2, 1 failed +mine.py", run("history")[1])


def test_a_run_records_the_commit_of_the_file(run, folder):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    for step in ("init", "add mine.py", "commit -m first", "rev-parse HEAD"):
        commit = subprocess.run([*git, *step.split()], capture_output=True, text=True, check=True).stdout
    (folder / "mine.py").write_text(MINE + "\n")
    run("run mine.py --iters 1")
    context = store.load("latest").context
    assert (context["git_commit"], context["git_dirty"]) == (commit.strip(), True)


@pytest.mark.parametrize("signal", ["SIGINT", "SIGTERM"])
def test_an_interrupted_run_keeps_its_finished_cases(run, folder, signal):
    (folder / "mine.py").write_text(
        "import signal" + MINE.replace("1 / n", f"n or signal.raise_signal(signal.{signal})")
    )
    assert run("run mine.py --iters 1 --json a.json")[0] == {"SIGINT": 130, "SIGTERM": 143}[signal]
    assert statuses() == statuses("a.json") == {"divide_n1": True}
    assert "(interrupted)" in run("history")[1]


def test_a_case_is_on_disk_before_the_next_one_starts(run, folder):
    (folder / "look.py").write_text(
        "from qbench import bench\nfrom qbench.bench import store\n"
        "saved = lambda: {'n': len(store.load('latest').entries)}\n"
        "bench.benchmark(name='look')(lambda: bench.Case(int, counters=saved()))"
    )
    run("run mine.py look.py -k divide_n1,look --iters 1")
    assert store.load("latest").entries[1].counters == {"n": 1}


def test_listing_every_suite_makes_no_case():
    command = [sys.executable, "-X", "importtime", "-m", "qbench", "list"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    listed = {line.partition("_")[0] for line in done.stdout.splitlines()}
    assert {"conv1d", "conv2d", "matmul", "softmax", "qmatmul", "quantize", "dequantize", "load"} <= listed
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("command", "timed"),
    [
        ("conv1d --input 1x32x40 --weight 8x32x3 --stride 2", ["torch float32", "qbench q4_0"]),
        ("conv2d --input 1,3,9,9 --weight 8x3x3x3 --padding 1", ["torch float32", "qbench q4_0"]),
        ("matmul --shape 8x16x4", ["numpy float32", "torch float32", "torch bfloat16"]),
        ("softmax --shape 3x50 --callers 2", ["torch", "torch composed", "scipy", "qbench fused"]),
        ("run quantize --set shape=8x256 --set format=q4_0", ["qbench", "gguf"]),
        ("run dequantize --set shape=8x256 --set format=q4_0", ["qbench", "gguf"]),
        ("run load --set width=32 --set format=float32,q4_0", ["manual", "lazy", "sync"] * 2),
        (
            "run qmatmul --set shape=64x256 --set batch=2",
            ["qbench int8", "numpy float32", "torch float32", "torch bfloat16"],
        ),
    ],
)
def test_every_suite_runs_and_compares(run, limits, command, timed):
    assert run(f"{command} --iters 2")[0] == 0
    labels = [plot_data.label(entry) for entry, _ in plot_data.timed(store.load("latest").entries)]
    assert [label for label in labels if label != "ggml"] == timed
    status, out, _ = run("compare latest latest --fail-above 5%")
    assert (status, len(re.findall(r"s +1\.000 ", out))) == (0, len(labels))


def test_qmatmul_on_a_files_own_tensors(run, limits):
    weights = np.random.default_rng(0).standard_normal((2, 64, 256), np.float32)
    tensors = {f"blk.{n}.ffn_up.weight": qbench.quantize(weights[n], "q4_0") for n in range(2)}
    tensors |= {"experts": qbench.quantize(0 * weights[:, :32], "q4_0"), "norm": weights[0, 0]}
    qbench.save_gguf("model.gguf", tensors, {})
    status, out, _ = run("qmatmul --gguf model.gguf --batch 2 --iters 1")
    ours = [entry for entry in store.load("latest").entries if "qbench" in entry.name]
    assert [(entry.parameters["shape"], entry.counters["nmse"] > 0) for entry in ours] == [
        ([64, 256], True),
        ([32, 256], False),
    ]
    assert (status, "(blk.0.ffn_up.weight and 1 more)" in out) == (0, True)
    total = float(out.partition("all 3 tensors")[2].splitlines()[1].split()[-1])
    assert total == pytest.approx(2e3 * ours[0].timing.median + 1e3 * ours[1].timing.median, rel=0.01)
    assert "it holds q4_0 64x256, q4_0 32x256" in run("qmatmul --gguf model.gguf --format q8_0")[2]


def test_the_gate_sets_the_exit_status(run, folder):
    for name, scale in {"a": 1, "b": 1.2}.items():
        record.write(folder / f"{name}.json", [Entry("f", 1, Timing(list(np.linspace(1, 1.02, 10) * scale)))])
    record.write(folder / "c.json", [Entry("f", 1, message="boom", failed=True)])
    record.write(folder / "d.json", [Entry("g", 1, Timing([1]))])
    expected = {"a b": 0, "a b 5%": 1, "a b 25%": 0, "b a 5%": 0, "a c 5%": 1, "a d 5%": 2, "a b 0.05": 2}
    for line, status in expected.items():
        a, b, *limit = line.split()
        assert run(f"compare {a}.json {b}.json", *(f"--fail-above={each}" for each in limit))[0] == status, (
            line
        )


def test_the_report_has_every_plot_and_keeps_names_as_text(run, folder):
    pytest.importorskip("matplotlib")
    nasty = '<script>alert("$\\x$")</script>'
    counters = {"bits_per_weight": 4.5, "weight_nmse": 0.007} | {
        f"roofline_{n}": 1e10 for n in roofline.LIMITS
    }
    entries = [Entry(nasty, 1, Timing([1.0])), Entry("bad", 1, message=nasty, failed=True)]
    for batch, (kind, seconds) in ((batch, pair) for batch in (1, 8) for pair in (("ours", 1), ("peer", 3))):
        parameters = {
            "case": f"c{batch}",
            "kernel": nasty + kind,
            "kind": kind,
            "format": nasty,
            "batch": batch,
        }
        work = {"bytes": 1e6, "operations": 1e6 * batch}
        entries.append(Entry(f"c{batch}/{kind}", 2, Timing([seconds]), parameters, work, counters))
    record.write(folder / "a.json", entries, {"title": nasty, "cpu": nasty})
    assert run("report a.json --plots plots --plot-format svg")[0] == 0

    speedups = plot_data.speedups(reading.read(folder / "a.json").entries, "peer")
    assert speedups == {"2 threads": {1: {nasty: 3}, 8: {nasty: 3}}}
    assert {path.stem for path in (folder / "plots").iterdir()} == {
        "speedup",
        "batch",
        "roofline",
        "error",
        "samples",
    }
    parser, tags, texts = html.parser.HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((folder / "report.html").read_text())
    assert nasty in texts
    assert "script" not in dict(tags)
    links = [value[:19] for _, attributes in tags for key, value in attributes if key in ("src", "href")]
    assert links == ["data:image/svg+xml;"] * 5


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run sofmax", "did you mean softmax"),
        ("run absent.py", "there is no file absent.py"),
        ("run broken.py", "broken.py: NameError"),
        ("run mine.py -k divde", "did you mean divide"),
        ("run mine.py --set n", "KEY=VALUES"),
        ("run mine.py --seconds nan", "seconds must be"),
        ("run mine.py --cold --callers 2", "exclude each other"),
        ("run mine.py --upload ftp://127.0.0.1", "--upload takes"),
        ("run mine.py --csv missing/a.csv", "cannot write"),
        ("conv1d --weight 8x3x3", "has 384 channels"),
        ("conv2d --input 1x320x2x2", "larger than the padded input"),
        ("conv2d --format iq2_xl", "unknown"),
        ("matmul --shape 1000000x1000000x1000000", "won't fit in memory"),
        ("softmax --shape 3x0", "positive sizes"),
        ("compare latest a.json", "there is no latest"),
        ("report mine.py", "mine.py: not JSON"),
        ("qmatmul --gguf absent.gguf", "there is no file absent.gguf"),
    ],
)
def test_a_mistake_is_named_before_any_measuring(run, folder, command, cause):
    (folder / "broken.py").write_text("oops")
    status, out, err = run(command)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    "command",
    [
        "run --json mine.py softmax",
        "show a.json --csv a.json",
        "compare a.json a.json --markdown ./a.json",
        "report a.json -o a.json",
        "report a.json --plots mine.py",
    ],
)
def test_no_output_replaces_an_input(run, folder, command):
    record.write(folder / "a.json", [Entry("f", 1, Timing([1.0]))])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert run(command)[0] == 2
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_benchmark_that_changes_directory_moves_no_output(run, folder, monkeypatch):
    monkeypatch.setenv("QBENCH_RESULTS_DIR", "results")
    (folder / "data").mkdir()
    (folder / "mine.py").write_text("import os" + MINE.replace("return", "os.chdir('data')\n    return"))
    assert run("run mine.py -k divide_n1 --iters 1 --json a.json")[0] == 0
    assert [len(list(folder.glob(pattern))) for pattern in ("a.json", "results/*.json")] == [1, 1]


def test_a_users_parameter_may_be_called_kernel_or_layout(run, folder):
    (folder / "pool.py").write_text(
        "from qbench import bench\n"
        "@bench.benchmark(bench.product(kernel=[3, 5], layout='nchw', batch=[1, 2]))\n"
        "def pool(kernel, layout, batch): return int"
    )
    assert re.search(r"pool_kernel5_layoutnchw_batch2 +[0-9]", run("run pool.py --iters 1")[1])
    panels = plot_data.time_by_batch(store.load("latest").entries)
    assert {title: len(lines["pool"]) for title, lines in panels.items()} == {
        "pool, kernel 3, layout nchw": 2,
        "pool, kernel 5, layout nchw": 2,
    }


def test_a_suites_format_is_set_in_any_letter_case(run):
    assert run("list quantize --set format=Q4_K")[1].split() == [
        "quantize_shape4096x11008_formatq4_k",
        "long",
    ]


@pytest.mark.parametrize(
    ("option", "answer"),
    [
        ("--set batch=0", "positive"),
        ("--set shape=64", "two"),
    ],
)
def test_the_qmatmul_suite_says_what_it_cannot_do(run, option, answer):
    assert answer in run(f"run qmatmul {option}")[1]
