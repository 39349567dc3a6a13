import dataclasses
import itertools
import threading

import numpy as np
import pytest
import scipy.sparse
import torch

from qbench import bench
from qbench._measure import comparison, machine, timing
from qbench.bench import conditions, runner, stability


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def taking(self, seconds, result=1.0):
        def step(*_):
            self.now += seconds
            return result

        return step


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "wait_for_idle_threads", lambda: True)
    return Clock()


def measure(function, clock, **settings):
    instances = bench.benchmark(name="f")(function).instances()
    found = runner.results(instances, runner.Settings(clock=clock, **settings))
    return {entry.name: entry for entries in found for entry in entries}


def test_only_execute_and_sync_are_timed(clock):
    def case():
        clock.now += 100
        return bench.Case(clock.taking(2e-3), prepare=clock.taking(7e-3), sync=clock.taking(1e-3))

    assert measure(case, clock, iterations=20)["f"].timing.samples == pytest.approx([3e-3] * 10)


@pytest.mark.parametrize("iterations", [1, 7, 30, 31])
def test_a_fixed_count_is_exact(clock, iterations):
    found = measure(lambda: clock.taking(1), clock, iterations=iterations, warmup=3)["f"].timing
    assert len(found.samples) * found.calls == iterations
    assert clock.now == 1 + 3 + iterations


def test_repetitions_pool_their_samples(clock):
    costs = iter([1, 2])
    found = measure(lambda: clock.taking(next(costs)), clock, iterations=4, repetitions=2)["f"]
    assert found.timing.samples == [1] * 4 + [2] * 4
    assert "the time drifted by +100%" in "".join(found.warnings)


def test_a_failure_spares_the_other_implementations(clock):
    calls = itertools.count()
    found = measure(
        lambda: {
            "raises": lambda: 1 / 0,
            "good": clock.taking(1),
            "wrong": clock.taking(1, result=1.001),
            "tolerated": bench.Case(clock.taking(2, result=1.001), tolerance=1e-5),
            "late": lambda: clock.taking(1)() if next(calls) < 5 else [][0],
            "exits": lambda: exit(0),
            "absent": bench.Skip("not installed"),
        },
        clock,
    )
    assert {name: e.timing.median for name, e in found.items() if e.timing} == {"f/good": 1, "f/tolerated": 2}
    assert [name for name, e in found.items() if e.failed] == ["f/raises", "f/wrong", "f/late", "f/exits"]
    assert found["f/raises"].message.startswith("ZeroDivisionError: division by zero (test_runner.py, line")
    assert found["f/wrong"].message == "disagrees with good: output has an NMSE of 1.0e-06, above 1e-20"
    assert found["f/absent"].message == "not installed"


def test_implementations_that_share_an_output_are_still_checked(clock):
    out = np.zeros(4)
    cases = {str(n): lambda n=n: np.add(0, n, out=out) for n in (1.0, 2.0)}
    assert measure(lambda: cases, clock, iterations=1)["f/2.0"].failed


def test_only_still_checks_against_the_first(clock):
    cases = {"first": clock.taking(1), "ours": clock.taking(1, result=2.0), "ours too": clock.taking(1)}
    found = measure(lambda: cases, clock, only=["ours"])
    assert {name: entry.failed for name, entry in found.items()} == {"f/ours": True, "f/ours too": False}


@pytest.mark.parametrize(
    ("found", "expected", "agree"),
    [
        (torch.tensor([1.0, 2.001]).bfloat16(), np.float32([1, 2.001]), True),
        (np.float32([1, 2.001]), np.float32([1, 2]), False),
        (np.float32([np.nan, -np.inf, 1]), np.float32([np.nan, -np.inf, 1]), True),
        (np.float32([np.nan, 1]), np.float32([1, 1]), False),
        (np.float64([1e200]), np.float64([2e200]), False),
        (np.float64([1e-200]), np.float64([0]), False),
        (np.ones((2, 1)), np.ones(2), False),
        ([2**60 + 1], [2**60], False),
        ([0.1 + 0.2, 1], [0.3, 1], True),
        ({"a": (1j, "x")}, {"a": [1j, "x"]}, True),
        ({"a": "x"}, {"a": "y"}, False),
        ((np.ones(2), np.ones(2)), np.ones(2), False),
    ],
)
def test_checking(found, expected, agree):
    snapshots = comparison.snapshot(found), comparison.snapshot(expected)
    if agree:
        assert comparison.check(*snapshots, None) < 1e-6
    else:
        with pytest.raises(comparison.Mismatch):
            comparison.check(*snapshots, None)


def test_cold_flushes_before_every_call_and_off_the_clock(clock, monkeypatch):
    log = []
    monkeypatch.setattr(conditions, "cache_flusher", lambda _: lambda: log.append(clock.taking(5, "flush")()))
    found = measure(lambda: lambda: log.append(clock.taking(1, "call")()), clock, cold=True, iterations=3)
    assert found["f/cold"].timing.samples == [1, 1, 1]
    assert log == ["call"] + ["flush", "call"] * 4


def test_callers_run_at_once_each_on_a_case_of_its_own():
    meeting, seen = threading.Barrier(3), set()

    def case():
        own = object()

        def execute():
            if threading.current_thread() is not threading.main_thread():
                meeting.wait(timeout=100)
                seen.add((own, threading.get_ident()))

        return bench.Case(execute, operations=5)

    (found,) = bench.run(bench.benchmark(case), callers=3, iterations=2)
    assert (found.name, found.message, found.work) == ("case/callers:3", "", {"operations": 15})
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [3, 3]


@pytest.mark.parametrize("is_copied", [False, True])
def test_backward_is_timed_apart_and_its_gradients_are_checked(clock, is_copied):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(_, x, slope):
            _.slope = slope
            return clock.taking(1, 2 * x)()

        @staticmethod
        def backward(_, grad):
            return clock.taking(3, _.slope * grad)(), None

    @bench.benchmark(backward=True)
    def f():
        x = bench.random(4)
        y = x.detach().clone().requires_grad_() if is_copied else x
        return {"right": lambda: Double.apply(x, 2), "wrong": lambda: Double.apply(y, 3)}

    found = itertools.chain(*runner.results(f.instances(), runner.Settings(clock=clock)))
    medians = {entry.name: entry.timing and entry.timing.median for entry in found}
    assert medians == {"f/right": 1, "f/wrong": 1, "f_backward/right": 3, "f_backward/wrong": None}


@pytest.mark.parametrize("ones", [np.ones, lambda n: torch.ones(n, dtype=torch.float64)])
def test_peak_memory_sees_a_temporary(ones):
    (found,) = bench.run(bench.benchmark(lambda: lambda: ones(5_000_000).sum()), memory=True, iterations=1)
    assert found.counters["peak_bytes"] == pytest.approx(40e6, rel=0.15)


def test_a_case_for_a_missing_gpu_is_skipped(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", bool)
    monkeypatch.setattr(machine, "gpus", list)
    (found,) = bench.run(bench.operator("relu", [(2,)], device="cuda"))
    assert (found.timing, found.failed) == (None, False)
    assert "has none" in found.message


def test_a_run_waits_a_while_for_a_disturbance_to_pass(clock, monkeypatch, tmp_path):
    monkeypatch.setenv("QBENCH_CACHE_DIR", str(tmp_path))

    def run_while_slow_for(seconds):
        end = clock.now + seconds
        monkeypatch.setattr(stability, "noise_probe", lambda _: 2.0 if clock.now < end else 1.0)
        found = measure(lambda: clock.taking(1 / 64), clock)["f"]
        return len(found.timing.samples), found.warnings

    assert run_while_slow_for(0) == (64, [])
    assert run_while_slow_for(2) == (145, [])
    assert run_while_slow_for(100) == (64 * 12, ["the machine itself was slower than usual"])


def test_only_unstable_samples_get_a_warning():
    assert stability.warnings(timing.Timing([1, 1.02] * 10)) == []
    assert stability.warnings(timing.Timing([1, 2] * 10)) == ["unstable: the samples spread by 33%"]


@pytest.mark.parametrize("wrap", [dataclasses.make_dataclass("Result", ["y"]), scipy.sparse.csr_array])
def test_dataclasses_and_sparse_arrays_are_checked_by_value(clock, wrap):
    def case():
        return {name: lambda n=n: wrap(n * np.eye(3)) for name, n in {"a": 1, "same": 1, "other": 2}.items()}

    found = measure(case, clock, iterations=1)
    assert [entry.failed for entry in found.values()] == [False, False, True]
    assert "NMSE of 1.0e+00" in found["f/other"].message


def test_backward_finds_the_outputs_in_a_dict():
    x = torch.ones(3, requires_grad=True)
    case = conditions.backward(bench.Case(lambda: {"parts": [0 * x.sum()], "count": 3}), {})
    assert case.execute()[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("work", [{"operations": np.inf}, {"nbytes": -1}, {"tolerance": np.nan}])
def test_an_impossible_amount_fails_its_case_alone(clock, work):
    assert "not negative" in measure(lambda: bench.Case(int, **work), clock, iterations=1)["f"].message
