import csv
import dataclasses
import io
import json
from pathlib import Path

import pytest

from qbench._measure.timing import Timing
from qbench.bench import export, reading, record
from qbench.bench.record import Entry, Record

GOOGLE = Path(__file__).with_name("google_benchmark.json")  # written by google-benchmark 1.9.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_comes_back_however_it_was_saved(tmp_path, encoding):
    timed = Entry(
        "añadir", 2, Timing([1.0, 2.0], 4), {"n": 8}, {"bytes": 12}, {"nmse": 0.5}, warnings=["odd"]
    )
    entries = [dataclasses.replace(timed, yardstick=[1.0, 2.0]), Entry("b", 1, message="boom", failed=True)]
    document = json.loads(record.dumps(Record({"cpu": "X"}, entries)))
    text = json.dumps(document, sort_keys=True, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "run.json").write_bytes(text.encode(encoding))
    found = reading.read(tmp_path / "run.json")
    assert (found.context, found.entries) == ({"cpu": "X"}, entries)


def test_google_benchmarks_own_output():
    runs = json.loads(GOOGLE.read_text())["benchmarks"]
    found = {entry.name: entry for entry in reading.read(GOOGLE).entries}
    assert {name: e.timing and len(e.timing.samples) for name, e in found.items()} == {
        "total/8/repeats:3": 3,
        "total/64/repeats:3": 3,
        "summary_only/repeats:3": 1,
        "broken": None,
    }
    medians = {run["run_name"]: run for run in runs if run.get("aggregate_name") == "median"}
    for name, run in medians.items():
        assert found[name].timing.median == pytest.approx(
            run["real_time"] * {"us": 1e-6, "ns": 1e-9}[run["time_unit"]]
        )
    assert (found["broken"].failed, found["broken"].message) == (True, "no device")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        ('{"benchmarks": [{"name": "a"', "cut short"),
        ("[]", "the top level must be an object"),
        ("{}", "the field benchmarks is missing"),
        ('{"benchmarks": [{"name": 3}]}', r"benchmarks\[0\].name must be text"),
        ('{"benchmarks": [{"name": "a"}]}', r"benchmarks\[0\].real_time is missing"),
        *(
            (f'{{"benchmarks": [{{"name": "a", "real_time": {bad}}}]}}', "real_time must be a number")
            for bad in ('"1"', "NaN", "-1", "true", "1e999")
        ),
        ('{"benchmarks": [{"name": "a", "real_time": 1, "time_unit": "h"}]}', "time_unit must be one of"),
        ('{"context": {"qbench_record_version": 2}}', "needs a newer qbench"),
        pytest.param("[" * 100_000, "recursion", id="deep"),
    ],
)
def test_a_broken_record_names_the_file_and_the_field(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=rf"run\.json: .*{cause}"):
        reading.read(tmp_path / "run.json")


def test_control_characters_reach_a_csv_as_escapes():
    found = Record({}, [Entry("\x1b[2J\0", 1, message="\r=1\x9b", counters={"a\x07": 1})])
    (row,) = csv.DictReader(io.StringIO(export.csv_text(found)))
    assert (row["name"], row["notes"], row["a\\x07"]) == ("\\x1b[2J\\x00", "skipped: \\r=1\\x9b", "1")


def test_a_users_benchmark_named_perplexity_keeps_its_times():
    parameters = {"benchmark": "perplexity", "implementation": ""}
    entry = Entry("perplexity", 1, Timing([0.5]), parameters, counters={"perplexity": 9.0})
    assert "500 ms" in export.markdown(Record({}, [entry]))


def test_names_stay_text_in_csv_and_markdown():
    names = ["=1+1", "@a", 'a,"b"\nc', "_a_b|<i>*"]
    found = Record({}, [Entry(name, 1, Timing([0.5]), counters={"-x": -1}) for name in names])
    rows = list(csv.DictReader(io.StringIO(export.csv_text(found))))
    assert [row["name"] for row in rows] == ["'=1+1", "'@a", *names[2:]]
    assert (rows[0]["median_seconds"], rows[0]["'-x"]) == ("0.5", "-1")
    assert export.markdown(found).splitlines()[-1] == r"| \_a_b\|\<i\>\* | 500 ms | - | 1 |  |"
