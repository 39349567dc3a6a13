import csv
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from tiny_models import float_model, write

from qbench.bench import store
from qbench.peers import worker
from qbench.suites import choice

TEST = "--base f16.gguf --text text --context 9 --generate 3 --iters 2 --threads 1"
ROUNDS, TOKENS = np.random.default_rng(0).normal(size=(2, 10)), np.random.default_rng(0).normal(size=(2, 999))


def file(size, seconds, divergence, jitter=0.01, seed=0):
    """All files share the slow rounds and the hard tokens."""
    noisy = (1 + jitter * (own[seed] - own[seed].mean()) for own in (ROUNDS, TOKENS))
    shared = (np.linspace(0.5, 1.5, own.shape[1]) for own in (ROUNDS, TOKENS))
    return choice.Measured(size, *map(np.multiply, (seconds, divergence), map(np.multiply, noisy, shared)))


@pytest.mark.parametrize(
    ("rival", "is_beaten"),
    [
        (file(90, 0.8, 0.5, seed=1), True),
        (file(100.01, 1.02, 0.5, seed=1), True),  # as after calibration: only its divergence differs
        (file(90, 1, 1), True),
        (file(100, 0.8, 1), True),
        (file(100, 1, 1), False),
        (file(100, 0.97, 1), False),
        (file(110, 0.8, 0.5, seed=1), False),
        (file(90, 1.2, 0.5, seed=1), False),
        (file(90, 0.8, 1.2, seed=1), False),
        (file(90, 0.95, 0.5, jitter=0.3, seed=1), False),  # it may be slower
        (file(90, 0.5, 0.999, jitter=0.1, seed=1), False),  # it may be further from the base
        (file(90, 0.8, np.nan), False),
    ],
)
def test_a_file_is_beaten_only_beyond_the_noise(rival, is_beaten):
    assert ("file" in choice.beaten_by({"file": file(100, 1, 1), "rival": rival})) == is_beaten


def test_the_file_that_is_named_is_unbeaten_itself():
    files = {name: file(size, size, size) for name, size in (("c", 3), ("b", 2), ("a", 1))}
    assert choice.beaten_by(files) == {"c": "a", "b": "a"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write(folder / "q4.gguf", float_model("llama"))
    write(folder / "f16.gguf", float_model("llama"), "F16")
    (folder / "text").write_text("a quick brown fox jumps over lazy dogs")
    return folder


@pytest.fixture(autouse=True)
def turns(files, tmp_path, monkeypatch):
    """What the engines are asked, in order. They run in this process."""
    asked = []

    class Here(worker.Session):
        def call(self, method, *arguments, **options):
            self.name = arguments[1].stem if method == "load" else self.name
            asked.append((method, self.name))
            return getattr(self, method)(*arguments, **options)

        def close(self):
            asked.append(("close", self.name))

    monkeypatch.setattr(worker, "Worker", lambda **_: Here())
    monkeypatch.chdir(files)
    monkeypatch.setenv("QBENCH_RESULTS_DIR", str(tmp_path / "results"))
    return asked


def test_a_choice_is_printed_stored_exported_and_plotted(run, turns, tmp_path):
    pytest.importorskip("matplotlib")
    outputs = "--csv", tmp_path / "a.csv", "--plot", tmp_path / "a.svg"
    status, out, error = run(f"choose f16.gguf q4.gguf {TEST}", *outputs)
    assert status == 0 and "Warning" not in error  # as there is when a file leaves the native step
    timed = itertools.groupby(name for method, name in turns if method == "seconds")
    assert [name for name, _ in timed] == ["f16", "q4", "f16"]  # the second round starts with the second file
    small, large = store.load("latest").entries
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [(int(row["file_bytes"]), row["unbeaten"]) for row in rows] == [
        (Path(name).stat().st_size, "1") for name in ("q4.gguf", "f16.gguf")
    ]
    assert float(rows[0]["tokens_per_second"]) == pytest.approx(3 / small.timing.median)
    assert re.search(rf"(?m)q4.gguf .* MB .* {small.counters['kl']:.6f} .*\*$", out) and run("show")[1] in out
    assert large.counters["kl"] < 1e-6 and ">f16 (KL 0)<" in (tmp_path / "a.svg").read_text()
    assert run("compare latest latest")[1].count(" 1.000 ") == 2
    assert run("report -o", tmp_path / "a.html")[0] == 0
    assert re.findall(r'alt="(\w+) plot"|class="(best)"', (tmp_path / "a.html").read_text()) == [
        ("choice", ""),
        *[("", "best")] * 2,
    ]
    run("perplexity q4.gguf --base f16.gguf --text text --context 9")
    assert store.load("latest").entries[0].counters["kl"] == pytest.approx(small.counters["kl"])


def test_files_that_do_not_fit_in_memory_together_still_take_turns(run, turns, monkeypatch):
    monkeypatch.setattr(choice, "available_memory", lambda: 0)
    assert run(f"choose f16.gguf q4.gguf {TEST}")[0] == 0
    held = [turn for turn in turns if turn[0] in ("load", "close")]
    assert held == [(method, name) for name in ("f16", "q4") * 2 for method in ("load", "close")]
    assert [len(entry.timing.samples) for entry in store.load("latest").entries] == [2, 2]


@pytest.mark.thorough
def test_a_file_that_cannot_be_timed_is_not_judged_and_fails_the_run(run, monkeypatch):
    seconds = worker.Session.seconds
    monkeypatch.setattr(worker.Session, "seconds", lambda self: seconds(self) / (self.name == "f16"))
    status, out, error = run(f"choose f16.gguf q4.gguf {TEST}")
    assert status == 1 and "q4.gguf was not timed" in error
    assert re.search(r"q4.gguf +failed: .*\n +f16.gguf .*\*\n", out)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.gguf", "no file absent.gguf"),
        ("--prompt 4", "either --generate or --prompt"),
        ("--depth 64", "past q4.gguf's context length"),
        ("--plot a.pdf", ".png or .svg"),
        ("--plot absent/a.png", "cannot write"),
        ("--plot a.png --json a.png", "cannot write"),
        ("--csv text", "cannot write"),
    ],
)
def test_a_mistake_is_named_before_any_measuring(run, arguments, cause):
    status, out, error = run(f"choose q4.gguf {TEST} {arguments}")
    assert (status, out) == (2, "") and cause in error
