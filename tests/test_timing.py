import gc
import hashlib
import threading

import pytest

from qbench._measure import timing


class FakeMachine:
    """A clock that only the candidates advance."""

    def __init__(self):
        self.now, self.log = 0.0, []

    def __call__(self):
        return self.now

    def candidate(self, name, seconds, first=None):
        def run():
            self.now += first if first and name not in self.log else seconds
            self.log.append(name)

        return run


@pytest.fixture
def machine():
    return FakeMachine()


def test_median_and_spread():
    found = timing.Timing([5, 1, 3, 2, 100])
    assert found.median == 3
    assert found.spread == pytest.approx((5 - 2) / 2 / 3)
    assert timing.Timing([1.0]).spread == 0


def test_calibration_fills_a_sample_and_leaves_out_the_warm_up(machine):
    candidates = {"quick": machine.candidate("quick", 1e-4, first=9), "slow": machine.candidate("slow", 0.5)}
    found = timing.measure(candidates, clock=machine)
    assert (found["quick"].calls, found["slow"].calls) == (100, 1)
    assert found["quick"].samples == pytest.approx([1e-4] * 5)
    assert found["slow"].samples == pytest.approx([0.5] * 5)


def test_rounds_fill_the_time_asked_for(machine):
    found = timing.measure({"a": machine.candidate("a", 0.02)}, seconds=1, clock=machine)
    assert len(found["a"].samples) == 50


def test_fixed_counts_are_exact_and_rounds_are_interleaved(machine):
    candidates = {name: machine.candidate(name, 1) for name in "abc"}
    steps = []
    timing.measure(candidates, rounds=3, calls=2, clock=machine, progress=lambda *step: steps.append(step))
    assert "".join(machine.log) == "abc" + "aabbcc" + "bbccaa" + "ccaabb"
    assert steps == [(1, 3), (2, 3), (3, 3)]


def test_settling_is_not_timed(machine):
    candidates = {"a": machine.candidate("a", 1)}
    found = timing.measure(candidates, rounds=2, calls=1, settle=machine.candidate("-", 50), clock=machine)
    assert found["a"].samples == [1, 1]
    assert "".join(machine.log) == "-a-a-a"


def test_only_clearly_slower_rivals_are_dropped(machine):
    costs = {"best": 1, "close": 1.4, "slow": 2, "bystander": 9}
    found = timing.measure(
        {name: machine.candidate(name, cost) for name, cost in costs.items()},
        rounds=6,
        drop=timing.slower_than(1.5, among=["best", "close", "slow"]),
        clock=machine,
    )
    assert {name: len(t.samples) for name, t in found.items()} == dict.fromkeys(costs, 6) | {"slow": 2}
    assert [name for name, t in found.items() if t.dropped] == ["slow"]


def test_one_bad_sample_drops_nobody():
    assert not timing.slower_than(1.5)({"a": timing.Timing([1, 1]), "b": timing.Timing([50, 1.1])})


def test_an_exception_passes_through_and_collection_resumes():
    with pytest.raises(ZeroDivisionError):
        timing.measure({"a": lambda: 1 / 0})
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("candidates", "options"), [({}, {}), ({"a": int}, {"calls": 0}), ({"a": int}, {"rounds": 0})]
)
def test_nothing_to_time_is_an_error(candidates, options):
    with pytest.raises(ValueError, match=r"no candidates|at least 1"):
        timing.measure(candidates, **options)


def test_waiting_notices_a_busy_thread():
    # The hash runs without the GIL, as a spinning pool does.
    worker = threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 2_000_000))
    worker.start()
    noticed = not timing.wait_for_idle_threads(timeout=0)
    while worker.is_alive() and not noticed:
        noticed = not timing.wait_for_idle_threads(timeout=0)
    worker.join()
    assert noticed
    assert timing.wait_for_idle_threads(timeout=10)
