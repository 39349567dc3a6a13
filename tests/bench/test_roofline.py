import itertools

import pytest

from qbench import bench
from qbench._measure import machine
from qbench._measure.timing import Timing
from qbench.bench import runner
from qbench.bench.lineup import Variant
from qbench.bench.record import Entry
from qbench.bench.roofline import PeakMeter, Roofline, Survey
from qbench.bench.settings import Settings

LIMITS = Roofline(memory=10, int8=1000, float32=100)


def test_the_limit_that_takes_longest_binds():
    assert LIMITS.share(4, 20, 500, "int8") == ("memory", 0.5)
    assert LIMITS.share(10, 20, 500, "float32") == ("float32", 0.5)


def test_cached_weights_are_not_held_to_the_memory_limit():
    assert LIMITS.share(1, 0, 500, "int8") == ("int8", 0.5)
    assert LIMITS.share(1, 0, 500, None) is None


@pytest.mark.parametrize(("seconds", "is_fault"), [(1.9, True), (2.1, False)])
def test_beating_the_limit_is_a_fault(seconds, is_fault):
    assert LIMITS.share(seconds, 20, 1, "int8").is_fault == is_fault


class Scripted(PeakMeter):
    def __init__(self, *memory):
        super().__init__()
        self.memory = iter(memory)

    def take(self, nbytes):
        return Roofline(next(self.memory), 1000, 100)


def surveyed(probes, count):
    survey = Survey(probes)
    for _ in range(count - 2):
        survey.probe()
    survey.finish()
    return survey


def test_one_disturbed_probe_moves_nothing():
    survey = surveyed(Scripted(10, 10, 3, 10, 10), 5)
    assert (survey.limits, survey.doubt()) == (LIMITS, "")


def test_a_limit_that_wavers_or_has_fallen_is_doubted_by_those_whom_it_binds():
    probes = Scripted(10, 10, 10, 7, 7, 7, 8, 10, 12)
    steady, fallen, wavering = (surveyed(probes, 3) for _ in range(3))
    assert steady.doubt() == fallen.doubt(["int8"]) == ""
    assert "memory probe fell to 70%" in fallen.doubt(["memory"])
    assert "memory probe spread by 10%" in wavering.doubt()


@pytest.mark.parametrize(("samples", "is_doubted"), [([3.9, 4, 4.1], False), ([3, 4, 5], True)])
def test_a_share_whose_own_times_spread_is_doubted(samples, is_doubted):
    entry = Entry("one", 1, Timing(samples), work={"bytes": 20, "operations": 1})
    surveyed(Scripted(10, 10), 2).judge(entry, True, "int8")
    assert (entry.counters["roofline_share"], "roofline_doubt" in entry.parameters) == (0.5, is_doubted)


def test_the_limits_are_probed_between_the_samples(monkeypatch):
    events = []
    monkeypatch.setattr(PeakMeter, "take", lambda *_: events.append("probe") or LIMITS)
    monkeypatch.setattr(Survey, "is_due", True)
    case = bench.Case(lambda: events.append("call"), operations=1, nbytes=1)
    instances = bench.benchmark(name="two")(lambda: {"a": case, "b": case}).instances()
    ((entry, _),) = runner.results(instances, Settings(iterations=3, warmup=0, roofline=True))
    assert [kind for kind, _ in itertools.groupby(events)] == ["call", "probe"] * 4
    assert entry.counters["roofline_memory"] == 10


def test_each_result_is_held_to_the_bandwidth_over_its_own_working_set(monkeypatch):
    monkeypatch.setattr(PeakMeter, "take", lambda _, nbytes: Roofline(1e18 / nbytes, 1e20, 1e20))
    cases = {
        str(size): Variant(
            lambda: 1.0, times_itself=True, operations=1, nbytes=1e9, is_cold=True, working_set=size
        )
        for size in (1e7, 4e7, 1e12)
    }
    (entries,) = runner.results(
        bench.benchmark(name="three")(lambda: cases).instances(), Settings(iterations=1, roofline=True)
    )
    shares = [entry.counters["roofline_share"] for entry in entries]
    assert shares == pytest.approx([0.01, 0.04, machine.cold_bytes() / 1e9])
    assert not any("roofline_doubt" in entry.parameters for entry in entries)
