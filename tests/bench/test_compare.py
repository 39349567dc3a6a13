import numpy as np
import pytest
from scipy import stats

from qbench._measure.timing import Timing
from qbench.bench import compare
from qbench.bench.record import Entry, Record


def record(context=None, yardstick=(), **cases):
    entries = [Entry(name, 1, Timing(list(each)), yardstick=list(yardstick)) for name, each in cases.items()]
    return Record(context or {}, entries)


def noisy(random, scale=1.0, count=20):
    return scale * random.lognormal(0, 0.04, count)


def test_the_gate_passes_noise_and_catches_a_slowdown():
    random = np.random.default_rng(0)

    def failures(scale):
        trials = (compare.compare(record(f=noisy(random)), record(f=noisy(random, scale))) for _ in range(20))
        return sum(found.changes[0].regressed(0.05) for found in trials)

    assert [failures(scale) for scale in (0.8, 1, 1.03, 1.2)] == [0, 0, 0, 20]


def test_the_interval_covers_the_true_ratio_as_often_as_it_says():
    random = np.random.default_rng(1)
    intervals = [compare._shift(noisy(random, 1, 10), noisy(random, 1.3, 12))[1] for _ in range(2000)]
    assert 0.94 < np.mean([low < 1.3 < high for low, high in intervals]) < 0.97


def test_p_is_scipys_and_is_corrected_for_the_number_of_cases():
    a, b = np.arange(10.0, 20), np.arange(13.5, 23)
    (alone,) = compare.compare(record(f=a), record(f=b)).changes
    assert (alone.p, alone.verdict) == (stats.mannwhitneyu(a, b).pvalue, "slower")
    among = compare.compare(record(f=a, g=a, h=a), record(f=b, g=a, h=a)).changes[0]
    assert (among.p, among.verdict) == (pytest.approx(3 * alone.p), "")
    assert compare.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_samples_taken_while_the_machine_was_slow_are_left_out():
    random, disturbed = np.random.default_rng(2), np.repeat([1.7, 1], [30, 15])
    calm = record(yardstick=np.ones(45), f=noisy(random, 1, 45))
    found = compare.compare(calm, record(yardstick=disturbed, f=noisy(random, disturbed, 45)))
    assert found.changes[0].ratio == pytest.approx(1, abs=0.03)
    assert "31 of 90 samples were left out" in found.warnings[0]
    before = record(yardstick=disturbed, f=noisy(random, disturbed, 45))
    assert (
        compare.compare(before, record(yardstick=np.ones(45), f=noisy(random, 1.2, 45)))
        .changes[0]
        .regressed(0.05)
    )


def test_a_run_that_was_disturbed_throughout_meets_the_others_disturbed_samples():
    random, load = np.random.default_rng(4), np.repeat([1.7, 1], [15, 30])
    before = record(yardstick=[1.7] * 20, f=noisy(random, 1.7))
    (change,) = compare.compare(before, record(yardstick=load, f=noisy(random, 1.2 * load, 45))).changes
    assert change.ratio == pytest.approx(1.2, abs=0.04)


@pytest.mark.parametrize(
    ("cpu", "scale", "regressed"), [("A", 1.5, False), ("A", 1.8, True), ("B", 1.5, True)]
)
def test_a_machine_that_was_slow_throughout_is_allowed_for(cpu, scale, regressed):
    random = np.random.default_rng(3)
    before = record({"cpu": "A"}, [1] * 20, f=noisy(random))
    found = compare.compare(before, record({"cpu": cpu}, [1.5] * 20, f=noisy(random, scale)))
    assert found.changes[0].regressed(0.05) == regressed
    assert ("50% slower in B" if cpu == "A" else "different machines: cpu A and B") in found.warnings[0]


def test_unmatched_broken_and_thin_cases_are_listed():
    before, after = record(f=[1], gone=[1], broke=[1], zero=[0]), record(f=[2], new=[1], zero=[0])
    after.entries.append(Entry("broke", 1, failed=True))
    found = compare.compare(before, after)
    assert (found.only_before, found.only_after, found.broken) == (["gone"], ["new"], after.entries[-1:])
    assert [(c.ratio, c.interval, c.regressed(0.05)) for c in found.changes] == [(2, None, False)]
    assert "too few samples" in found.warnings[0]


@pytest.mark.parametrize(("rate", "warnings"), [(47, []), (63, ["differed by up to 40% between the runs"])])
def test_another_read_bandwidth_is_pointed_out(rate, warnings):
    before, after = record(f=range(1, 11)), record(f=range(1, 11))
    before.entries[0].counters, after.entries[0].counters = {"roofline_memory": 45}, {"roofline_memory": rate}
    found = compare.compare(before, after).warnings
    assert [each.removeprefix("the machine's read bandwidth ") for each in found] == warnings
