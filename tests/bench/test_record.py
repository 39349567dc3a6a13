import json

import pytest

from qbench._measure.timing import Timing
from qbench.bench import record


def test_a_record_holds_raw_samples_in_google_benchmarks_format(tmp_path):
    timed = record.Entry(
        "add", 2, Timing([1e-3, 2e-3, 6e-3], calls=4), {"n": 8}, {"bytes": 10}, {"nmse": 0.5}
    )
    record.write(tmp_path / "run.json", [timed, record.Entry("absent", 2, message="not installed")])
    found = json.loads((tmp_path / "run.json").read_text())

    assert found["context"]["qbench_record_version"] == 1
    assert {"cpu", "instruction_set", "versions", "num_cpus", "caches", "date"} <= found["context"].keys()
    *samples, mean, median, stddev = found["benchmarks"]
    assert [run["real_time"] for run in samples] == pytest.approx([1e6, 2e6, 6e6])
    for run in samples:
        assert (run["name"], run["run_type"], run["time_unit"]) == ("add", "iteration", "ns")
        assert (run["iterations"], run["threads"], run["repetitions"]) == (4, 2, 3)
    assert [run["real_time"] for run in (mean, median, stddev)] == pytest.approx([3e6, 2e6, 7**0.5 * 1e6])
    assert (median["name"], median["bytes_per_second"], median["nmse"]) == ("add_median", 5000, 0.5)
    assert [(run["name"], run["message"]) for run in found["untimed"]] == [("absent", "not installed")]
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_one_sample_has_no_deviation():
    runs = record.to_json(record.Record({}, [record.Entry("add", 1, Timing([1.0]))]))["benchmarks"]
    assert [run["name"] for run in runs] == ["add", "add_mean", "add_median"]


@pytest.mark.parametrize("name", [".", "missing/run.json", "x" * 300])
def test_unwritable_paths_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match="cannot write"):
        record.check_writable(tmp_path / name)
