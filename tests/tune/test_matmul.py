"""qmatmul and the commands as clients of the tuner."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from oracle import assert_qmatmul, gaussian, random_tensor

import qbench
from qbench import tune
from qbench._backends.cpu import plans, probe, trial, tuning
from qbench._measure import timing
from qbench.cli import main
from qbench_kernels.cpu import configs

MEASURE = timing.measure


def rival(problem):
    return dataclasses.replace(configs.default(problem), item_rows=16)


@pytest.fixture(autouse=True)
def races(monkeypatch):
    """Two configs that share their kernels, of which the last always wins. Lists each race's entrants."""
    held = []

    def measure(candidates, **_):
        held.append(list(candidates))
        return {name: timing.Timing([1 / place]) for place, name in enumerate(candidates, 1)}

    monkeypatch.setattr(timing, "measure", measure)
    monkeypatch.setattr(probe, "run", lambda isa: probe.Outcome({}, ""))
    monkeypatch.setattr(configs, "candidates", lambda problem, _: [configs.default(problem), rival(problem)])
    yield held
    tuning.client._tuner.cache_clear()
    tuning.client._contenders.cache_clear()


@pytest.fixture
def planned(monkeypatch):
    """For each plan that dispatch makes, whether it has the rival's config."""
    made, plan = [], plans.Plan

    def spy(problem, config, **options):
        made.append(config == rival(tuning.client.largest(problem)))
        return plan(problem, config, **options)

    monkeypatch.setattr(plans, "Plan", spy)
    return made


@pytest.fixture
def run(capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


def test_qmatmul_tunes_only_when_asked_and_keeps_its_bits(races, planned):
    x, w = gaussian(1, 768), random_tensor("q4_0", 50, 768)
    untuned = assert_qmatmul(x, w)
    assert (races, planned) == ([], [False])
    with tune.enabled():
        assert np.array_equal(qbench.qmatmul(x, w), untuned)
    assert planned[-1]
    assert_qmatmul(gaussian(1, 544), random_tensor("q4_0", 33, 544))  # of the same bucket
    assert planned[-1]
    assert [len(entrants) for entrants in races] == [2]
    tune.clear()
    qbench.qmatmul(x, w)
    assert not planned[-1]


@pytest.mark.parametrize(
    ("name", "precision", "cols"),
    [("q4_k", "int8", 768), ("nvfp4", "int8", 192), ("mxfp4", "int8", 32), ("q4_0", "float", 96)],
)
def test_the_environment_asks_too(monkeypatch, name, precision, cols):
    monkeypatch.setenv("QBENCH_TUNE", "1")
    assert_qmatmul(gaussian(1, cols), random_tensor(name, 21, cols), precision)
    (winner,) = tune.winners()
    assert (winner.skipped, len(winner.seconds)) == ({}, 2)
    assert name in winner.layout and precision in winner.operation


@pytest.mark.parametrize("broken", ["rival", "default"])
def test_a_kernel_with_a_wrong_bit_never_wins(monkeypatch, broken):
    sound = trial.Trial.run

    def run(self, config, out):
        sound(self, config, out)
        if broken == "default":
            out[0, -1] += 1
        elif config:
            out.view(np.int32)[0, -1] ^= 1
        return out

    monkeypatch.setattr(trial.Trial, "run", run)
    x, w = gaussian(1, 64), random_tensor("q4_0", 21, 64)
    with tune.enabled():
        if broken == "default":
            with pytest.raises(tune.TuningError, match="wrong result"):
                qbench.qmatmul(x, w)
        else:
            assert_qmatmul(x, w)
            assert [(winner.name, len(winner.skipped)) for winner in tune.winners()] == [("default", 1)]


def test_tune_show_and_clear(run, races, planned, monkeypatch):
    assert "No winners" in run("tune --show")[1]
    line = "tune --shape 40x96,64x128 --batch 1"
    status, out, _ = run(line)
    assert (status, len(races)) == (0, 1)
    assert "33-64 x 65-128 x 1" in out and "2.00x" in out and "item_rows=16" in out
    assert run(line)[1] == run("tune --show")[1] == out
    assert len(races) == 1
    run(f"{line} --force")
    assert len(races) == 2
    assert_qmatmul(gaussian(1, 96), random_tensor("q4_0", 40, 96))
    assert planned == [True]

    monkeypatch.setattr(tuning, "kernel_checksum", lambda: "edited")
    tuning.client._tuner.cache_clear()
    assert "kernels have changed" in run("tune --show")[1]
    assert "kernels have changed" not in run(line)[1]
    assert len(races) == 3
    assert run("tune --clear")[1] == "Winners cleared: 1\n"
    assert tune.winners() == []


def test_the_benchmark_tunes_with_its_flag(run, monkeypatch):
    monkeypatch.setattr(timing, "measure", MEASURE)
    assert run("qmatmul --shape 64x256 --batch 1 --iters 2 --tune")[0] == 0
    assert (64, 256, 1) in [winner.bucket for winner in tune.winners()]


def test_a_model_names_its_shapes(run, monkeypatch):
    shapes, winner = [], tune.Winner("cpu", "op\x1b[2J", "", 1, (1,), "", "a", {"a": 1.0}, {})
    monkeypatch.setattr(tuning.client, "tune", lambda problem, force: shapes.append(problem) or winner)
    status, out, _ = run("tune --model llama-7b --batch 1")
    assert {(p.rows, p.cols) for p in shapes} == {(4096, 4096), (11008, 4096), (4096, 11008)}
    assert status == 0 and "\x1b" not in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--shape 8x32 --clear", "choose one"),
        ("--format q4_k", "say what to tune"),
        ("--shape 8x32 --format q4_k", "no multiple"),
        ("--shape 8x32 --threads 5000", "--threads"),
        ("--model gpt-9", "gpt-9"),
    ],
)
def test_mistakes(run, line, cause):
    status, _, err = run(f"tune {line}")
    assert status == 2 and cause in err


def test_an_untuned_call_imports_nothing_heavy():
    script = (
        "import sys, numpy, qbench\n"
        "w = qbench.QTensor.from_bytes(bytes(18), 'q4_0', (1, 32))\n"
        "qbench.qmatmul(numpy.ones(32, 'f'), w)\n"
        "print(*{'filelock', 'gguf', 'torch', 'qbench.bench', 'qbench._measure.timing'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
