import numpy as np
import pytest

from qbench._measure.timing import Timing
from qbench.bench import record
from qbench.bench.record import Entry

STEADY = np.linspace(1, 1.02, 10)
NOISY = np.geomspace(0.5, 2, 10)


@pytest.fixture
def gate(run, tmp_path):
    def compare(before, after, options="--fail-above 5%", context=None):
        for name, cases in (("a", before), ("b", after)):
            entries = [
                Entry(case, 1, Timing(list(each)), {"dropped": case == "dropped"})
                for case, each in cases.items()
            ]
            record.write(tmp_path / f"{name}.json", entries, context)
        return run(f"compare {options}", tmp_path / "a.json", tmp_path / "b.json")

    return compare


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ([1], [100], "cannot decide: too few samples"),
        ([1], [1], "cannot decide: too few samples"),
        ([1, 1.01, 1.02], [100, 101, 102], "cannot decide: too few samples"),
        (STEADY, [100], "cannot decide: too few samples"),
        (NOISY, 1.3 * NOISY, "cannot decide: noise could hide a slowdown above 5%"),
        (NOISY, NOISY, "cannot decide: noise could hide a slowdown above 5%"),
        (0 * STEADY, STEADY, "cannot decide: A's time is zero"),
        (STEADY, 1.2 * STEADY, "regression: slower by more than 5%"),
    ],
)
def test_a_gate_that_is_not_sure_fails_and_says_why(gate, before, after, reason):
    sides = {"fine": STEADY, "f": before}, {"fine": STEADY, "f": after}
    status, _, err = gate(*sides)
    assert (status, reason in err, err.endswith("in 1 case(s): f\n")) == (1, True, True)
    assert gate(*sides, options="")[0] == 0


@pytest.mark.parametrize(
    ("before", "after"), [(STEADY, 1.02 * STEADY), (STEADY[:5], STEADY[:5]), (NOISY, NOISY / 4)]
)
def test_the_gate_passes_what_is_surely_within_its_limit(gate, before, after):
    assert gate({"f": before, "dropped": [5, 6]}, {"f": after, "dropped": [5, 7]})[0] == 0


def test_a_missing_case_fails_a_strict_gate_or_an_interrupted_run(gate):
    both, one = {"f": STEADY, "g": STEADY}, {"f": STEADY}
    assert [gate(both, one)[0], gate(one, both, "--strict --fail-above 5%")[0]] == [0, 0]
    for options in ("--strict", "--strict --fail-above 5%"):
        status, _, err = gate(both, one, options)
        assert (status, "missing: B has no time, in 1 case(s): g" in err) == (1, True)
    status, _, err = gate(both, one, context={"complete": False})
    assert (status, "cannot decide: B was interrupted" in err) == (1, True)


SCATTERED = [0.96, 0.98, 0.99, 1, 1, 1.02, 1.03]


@pytest.mark.parametrize(
    ("ratios", "status"),
    [
        ([*SCATTERED, 1.08], 0),
        ([*SCATTERED, 1.2], 1),
        ([1] * 7 + [1.08], 1),  # on a machine that repeats its times
        ([0.96, 1, 1.08], 1),  # too few to tell
        ([0.3, 0.5, 0.7, 0.9, 1, 1.2], 1),  # real gains hide no loss
        ([1.06 * ratio for ratio in SCATTERED], 1),
    ],
)
def test_the_gate_allows_for_as_much_scatter_as_the_cases_show(gate, ratios, status):
    after = {str(number): ratio * STEADY for number, ratio in enumerate(ratios)}
    found, out, _ = gate(dict.fromkeys(after, STEADY), after)
    assert found == status
    assert status or "beyond its limit" in out
