import csv
import itertools
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

from qbench._graph import profiling
from qbench._graph.operators import Operator
from qbench.bench import store
from qbench.suites import profile
from qbench_kernels.codegen import parallel

TINY = "--prompt 8 --generate 3 --iters 1"


@pytest.fixture(autouse=True)
def folder(models, tmp_path, monkeypatch, limits):
    monkeypatch.chdir(models)
    monkeypatch.setenv("QBENCH_RESULTS_DIR", str(tmp_path / "results"))
    return tmp_path


def stored(test):
    """The entries of one test, by their last name."""
    return {e.name.rpartition("/")[2]: e for e in store.load("latest").entries if f"/{test}/" in e.name}


def test_rows_have_all_the_time_and_the_work_of_the_models_header(run, folder):
    status, out, _ = run(
        f"profile mixtral.gguf {TINY} --depth 20 --batch 2 --threads 1 --csv", folder / "a.csv"
    )
    assert status == 0
    for test in ("prompt:8", "generate:3"):
        rows = stored(test)
        plain, profiled = rows.pop("plain"), rows.pop("profiled")
        assert sum(row.timing.median for row in rows.values()) == pytest.approx(profiled.timing.median)
        assert sum(row.work.get("operations", 0) for row in rows.values()) == pytest.approx(
            plain.work["operations"]
        )
        assert f"add up to {profiled.timing.median / plain.timing.median:.1%} of the time" in out
    calls = {name: row.counters["calls"] / 3 for name, row in rows.items()}
    wanted = {"experts q8_0 4x96x64": 4, "experts q8_0 4x64x96": 2, "matmul q8_0 32x64": 4, "attention": 2}
    wanted |= {"matmul float32 4x64": 2, "embedding q8_0": 1, "activation": 2, "norm": 15, "Python": 0}
    assert {name: calls[name] for name in wanted} == wanted
    # Two tokens that each choose two of four experts are expected to read three, in 34 bytes for 32 weights.
    assert rows["experts q8_0 4x64x96"].work["bytes"] == pytest.approx(3 * 2 * 3 * 64 * 96 * 34 / 32)
    assert re.search(r"^experts q8_0 4x96x64 +4 .* i8", out, re.MULTILINE)

    names = [entry.name for entry in store.load("latest").entries]
    assert [row["name"] for row in csv.DictReader((folder / "a.csv").read_text().splitlines())] == names
    assert "depth:20/batch:2/threads:1/rounding activations" in run("compare latest latest")[1]


def test_an_embedders_threads_each_have_a_track_in_the_trace(run, folder):
    """In so long a job, each thread runs steps of its own."""
    status, out, _ = run(
        "profile bert.gguf --prompt 64 --batch 1,48 --threads 2 --iters 1 --trace", folder / "trace.json"
    )
    assert status == 0 and "generating" not in out
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    tracks = {e["tid"] for e in events if e["name"] == "thread_name"}
    assert [("batch 48" in title) for title in titles.values()] == [False, True]
    spans = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"]))
    assert {span["tid"] for span in spans} == tracks
    for a, b in itertools.pairwise(spans):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-6
    for process, batch in zip(titles, (1, 48), strict=True):
        rows = stored(f"batch:{batch}")
        for name in ("attention", "norm", "matmul q8_0 96x64"):
            traced = sum(span["dur"] for span in spans if (span["pid"], span["name"]) == (process, name))
            assert traced / 2e6 == pytest.approx(rows[name].timing.median, rel=0.01)
        operators = [row.timing.median for row in rows.values() if "operator" in row.parameters]
        assert sum(operators) == pytest.approx(rows["profiled"].timing.median)


def test_the_runs_without_profiling_take_the_ordinary_driver(run, monkeypatch):
    taken, timed_driver = [], parallel.timed_driver
    monkeypatch.setattr(
        parallel, "timed_driver", lambda isa: lambda *given: taken.append(timed_driver(isa)(*given))
    )
    assert run("profile bert.gguf --prompt 8 --iters 1 --threads 1")[0] == 0
    assert len(taken) == 2  # the warm-up and the sample


def test_the_rows_add_up_although_each_run_is_disturbed_in_another(run, monkeypatch):
    """The median of each row would leave out the disturbance, which the plain runs have too."""
    numbers = itertools.count()

    def record(_):
        disturbed = "abcd"[(number := next(numbers)) % 4]
        totals = {name: profiling.Total(1 + 4 * (name == disturbed)) for name in "abcd"}
        return SimpleNamespace(seconds=8 + number * 1e-9, totals=lambda: totals)

    monkeypatch.setattr(profile._Subject, "record", record)
    monkeypatch.setattr(profile._Subject, "seconds", lambda _: 8.0)
    assert "add up to 100.0%" in run("profile bert.gguf --prompt 8 --iters 8 --threads 1")[1]


def test_idle_time_goes_to_the_operators_that_run_meanwhile():
    fields = [("call", int), ("thread", int), ("start", float), ("stop", float)]
    events = np.array([(0, 0, 2, 4), (1, 0, 5, 9), (1, 1, 5, 7), (2, 2, 6, 7)], fields)
    run = profiling._Run(0, 4, 1, 10, events, [Operator(name) for name in "abc"])
    totals = profiling.Recording(12, 4, [run]).totals()
    assert {name: (4 * total.seconds, 4 * total.waited_for) for name, total in totals.items()} == {
        "a": (2, 6),
        "b": (6, pytest.approx(2 + 2 / 3 + 6)),
        "c": (1, pytest.approx(1 / 3)),
        profiling.WAITING: (pytest.approx(15), 0),
        profiling.HANDING_OVER: (12, 0),
        profiling.PYTHON: (12, 0),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bert.gguf --prompt 0", "generates nothing"),
        ("mixtral.gguf --generate 0", "past the model's context length of 256"),
        ("mixtral.gguf --trace mixtral.gguf", "would replace a .gguf file"),
        ("mixtral.gguf --trace a.json --json a.json", "a file of its own"),
        ("mixtral.gguf --trace absent/a.json", "cannot write"),
    ],
)
def test_a_mistake_is_named(run, arguments, message):
    status, _, err = run(f"profile {arguments}")
    assert status == 2 and message in err
