"""The probe that a machine runs at first use, and what is kept of it."""

import json
import subprocess
import sys
import time

import filelock
import numpy as np
import pytest
from oracle import assert_qmatmul, gaussian, random_tensor

import qbench
from qbench._backends.cpu import plans, preferences, probe
from qbench._measure import timing
from qbench.cli import main
from qbench.tune import _cache
from qbench_kernels.cpu import configs
from qbench_kernels.cpu.configs import Work
from qbench_kernels.cpu.trust import trusted_isa

DAY = 24 * 60 * 60
RUN = probe.run


def last_choices():
    return {work: configs.choices(trusted_isa(), work)[-1] for work in Work}


@pytest.fixture(autouse=True)
def probes(monkeypatch):
    """A probe that prefers the last choice of each class. It counts its runs, and has a doubt to set."""

    class Probes:
        count, doubt = 0, ""

    def run(isa):
        Probes.count += 1
        return probe.Outcome(last_choices(), Probes.doubt)

    monkeypatch.delenv("QBENCH_TUNE")
    monkeypatch.setattr(probe, "run", run)
    return Probes


def in_new_process():
    _cache.forget_choices()
    return preferences.preferences(trusted_isa())


def planned_config(tokens=1):
    w = random_tensor("q4_0", 512, 1024)
    assert_qmatmul(gaussian(tokens, 1024), w)
    nest = plans.product_for(w._storage.panels().geometry, tokens, "int8").plan.nest
    return nest.tile_panels, nest.prefetch


def test_the_first_product_probes_and_later_processes_use_its_choice(probes):
    choice = last_choices()[Work.ONE_SHORT]
    assert choice != configs.choices(trusted_isa(), Work.ONE_SHORT)[0]
    assert planned_config() == (choice.panels, choice.prefetch)
    assert in_new_process().chosen == last_choices()
    assert planned_config() == (choice.panels, choice.prefetch) and probes.count == 1
    assert qbench.tune.winners() == []


def test_a_compiled_graph_uses_the_choice(monkeypatch):
    torch = pytest.importorskip("torch")
    from qbench import nn, runtime

    made, plan = [], plans.Plan
    monkeypatch.setattr(plans, "Plan", lambda p, config, **k: made.append(config) or plan(p, config, **k))
    layer, x = nn.QLinear(random_tensor("q4_0", 64, 256)), torch.from_numpy(gaussian(1, 256))
    with torch.no_grad():
        runtime.compile(layer, (x,))(x)
    assert {config.panels for config in made} == {last_choices()[Work.ONE_SHORT].panels}


def test_float_precision_needs_no_probe(probes):
    assert_qmatmul(gaussian(1, 256), random_tensor("q4_0", 8, 256), "float")
    assert probes.count == 0


def test_there_is_no_probe_when_tuning_is_off(probes, monkeypatch, folder):
    monkeypatch.setenv("QBENCH_TUNE", "0")
    first = configs.choices(trusted_isa(), Work.ONE_SHORT)[0]
    assert planned_config() == (first.panels, first.prefetch)
    assert probes.count == 0 and not folder.exists()


@pytest.mark.parametrize("obstacle", ["a file in place of the folder", "a full disk"])
def test_there_is_no_probe_whose_result_cannot_be_kept(probes, folder, monkeypatch, obstacle):
    def full(path):
        raise OSError(28, "No space left on device")

    if obstacle == "a full disk":
        monkeypatch.setattr(preferences, "atomic_write", full)
    else:
        folder.write_text("")
    assert in_new_process() == preferences.Preferences(doubt="the cache cannot be written")
    assert probes.count == 0


def test_others_take_the_defaults_while_one_probes(probes):
    in_new_process()
    (path,) = _cache.probe_folder().glob("*.json")
    path.unlink()
    with filelock.FileLock(path.with_suffix(".lock")):
        assert in_new_process() == preferences.Preferences(doubt="another process is probing")
    assert probes.count == 1 and in_new_process().chosen and probes.count == 2


@pytest.mark.parametrize(("doubt", "counts"), [("the machine was busy", [1, 2, 2]), ("", [1, 1, 1])])
def test_only_a_provisional_result_is_tried_again_and_at_most_daily(probes, monkeypatch, doubt, counts):
    probes.doubt, start, found = doubt, time.time(), []
    in_new_process()
    for days in (0.9, 1.1, 1.2):
        monkeypatch.setattr(time, "time", lambda days=days: start + days * DAY)
        assert in_new_process().chosen == last_choices()
        found.append(probes.count)
    assert found == counts


def test_a_process_with_twice_the_threads_probes_again(probes, monkeypatch):
    counts = []
    for threads in (1, 1, 4, 6, 1):
        monkeypatch.setattr(preferences, "get_num_threads", lambda threads=threads: threads)
        in_new_process()
        counts.append(probes.count)
    assert counts == [1, 1, 2, 2, 2]


def test_an_interrupted_probe_is_run_again(probes, monkeypatch):
    def interrupt(isa):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(probe, "run", interrupt)
        in_new_process()
    assert in_new_process().chosen == last_choices()


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b"\xff\xfe\0", {"chosen": {Work.FEW: "999x4 packed"}}, {"probed_at": []}]
)
def test_a_damaged_result_is_made_again(probes, damage):
    in_new_process()
    (path,) = _cache.probe_folder().glob("*.json")
    is_edit = isinstance(damage, dict)
    path.write_bytes(json.dumps(json.loads(path.read_bytes()) | damage).encode() if is_edit else damage)
    assert in_new_process().chosen == last_choices() and probes.count == 2


def test_changed_kernels_and_a_cleared_cache_are_probed_again(probes, monkeypatch):
    in_new_process()
    qbench.tune.clear()
    assert preferences.preferences(trusted_isa()).chosen and probes.count == 2
    monkeypatch.setattr(preferences, "kernel_checksum", lambda: "other")
    assert in_new_process().chosen and probes.count == 3


def test_info_shows_the_choices(probes, capsys):
    probes.doubt = "the machine was busy"
    with pytest.raises(SystemExit):
        main(["info"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {f"{work} {choice}" for work, choice in last_choices().items()} <= set(lines)
    assert any(line.endswith("provisional, since the machine was busy") for line in lines)


@pytest.mark.parametrize(
    ("rival", "wins"),
    [([0.8] * 8, True), ([0.995] * 8, False), ([0.5, 0.5, 0.5, 0.5, 0.5, 1.1, 1.1, 1.1], False)],
)
def test_a_rival_needs_a_steady_lead(rival, wins):
    drift = np.linspace(1, 3, 8)
    timings = {"first": timing.Timing(list(drift)), "rival": timing.Timing(list(drift * rival))}
    assert probe._best(timings) == ("rival" if wins else "first")


def test_the_race_itself_runs_every_class_and_sees_busy_neighbours(monkeypatch):
    monkeypatch.setattr(probe, "_SECONDS", 600)
    monkeypatch.setattr(probe, "_MOST_BYTES", 4 << 20)
    monkeypatch.setattr(probe, "_BUSY_SHARE", 0.02 / len(probe.usable_cpus()))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            outcome = RUN(trusted_isa())
        finally:
            neighbour.kill()
    assert all(outcome.chosen[work] in configs.choices(trusted_isa(), work) for work in Work)
    assert outcome.doubt == "the machine was busy"


def test_a_probe_that_runs_out_of_time_compiles_nothing_more(monkeypatch):
    monkeypatch.setattr(probe, "_SECONDS", 0)
    monkeypatch.setattr(probe, "_BUSY_SHARE", float("inf"))
    monkeypatch.setattr(probe, "Plan", None)
    assert RUN(trusted_isa()) == probe.Outcome({}, "time ran out")


def test_little_memory_or_a_failure_leaves_the_defaults(monkeypatch):
    def refuse(**_):
        raise PermissionError("no statistics")

    monkeypatch.setattr(probe.psutil, "cpu_times", refuse)
    assert RUN(trusted_isa()) == probe.Outcome({}, "it failed: no statistics")
    monkeypatch.setattr(probe, "available_memory", lambda: 200 << 20)
    assert RUN(trusted_isa()) == probe.Outcome({}, "there was too little memory")


FORK_AFTER_THE_PROBE = """
import os, signal, torch, qbench
from qbench._backends.cpu import probe
from qbench_kernels.cpu.trust import trusted_isa
qbench.set_num_threads(2), torch.set_num_threads(2)
probe._SECONDS, probe._CASES = 600, dict([next(iter(probe._CASES.items()))])
assert probe.run(trusted_isa()).chosen
if not os.fork():
    signal.alarm(60)
    os._exit(int(torch.ones(1 << 22).sum() != 1 << 22))
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_torch_works_in_a_child_that_is_forked_after_the_probe():
    assert subprocess.run([sys.executable, "-c", FORK_AFTER_THE_PROBE]).returncode == 0
