"""Google Benchmark's files, in the layout of each of its versions."""

import json

import pytest

from qbench.bench import reading


@pytest.fixture
def read(tmp_path):
    def entries(*rows):
        (tmp_path / "run.json").write_text(json.dumps({"context": {}, "benchmarks": rows}))
        return reading.read(tmp_path / "run.json").entries

    return entries


def row(name, time, **more):
    return {"name": name, "iterations": 5, "real_time": time, "cpu_time": time, "time_unit": "s", **more}


def repeated(name, *times):
    statistics = {"mean": 50, "median": 60, "stddev": 70, "my_max": 80}
    return [*(row(name, t) for t in times), *(row(f"{name}_{key}", t) for key, t in statistics.items())]


def samples(entries):
    return {entry.name: entry.timing.samples for entry in entries}


def test_fits_without_an_aggregate_name_are_no_benchmarks(read):
    fit = {"name": "sort_BigO", "cpu_coefficient": 1, "real_coefficient": 1, "big_o": "N", "time_unit": "ns"}
    found = read(row("sort/8", 3), fit, {"name": "sort_RMS", "rms": 0.02}, row("audio_RMS", 4, rms=0.5))
    assert samples(found) == {"sort/8": [3], "audio_RMS": [4]}


def test_aggregates_that_have_only_a_suffix_are_no_benchmarks(read):
    found = read(
        *repeated("add", 1, 2), *repeated("add_fast", 3, 4), *repeated("brief"), row("running_mean", 5)
    )
    assert samples(found) == {"add": [1, 2], "add_fast": [3, 4], "brief": [60], "running_mean": [5]}


@pytest.mark.parametrize(
    "rows",
    [
        [row("add", t, family_index=index) for index, t in ((1, 3), (0, 1), (1, 4), (0, 2))],
        [row("add", t, family_index=0, per_family_instance_index=t // 3) for t in (1, 2, 3, 4)],
        [row("add", t, run_name="add", repetition_index=(t - 1) % 2) for t in (1, 2, 3, 4)],
        [*repeated("add", 1, 2), *repeated("add", 3, 4)],
    ],
    ids=["families", "instances", "repetition indexes", "aggregates"],
)
def test_benchmarks_of_one_name_stay_apart(read, rows):
    assert samples(read(*rows)) == {"add": [1, 2], "add #2": [3, 4]}


def test_a_number_never_takes_another_benchmarks_name(read):
    found = read(row("add", 1), row("add #2", 2), row("add", 3))
    assert samples(found) == {"add": [1], "add #2": [2], "add #3": [3]}


def test_a_counter_may_have_the_name_of_a_field(read):
    counters = {"skipped": 3.0, "warnings": 2.0, "parameters": 7e9, "label": 1.0}
    (entry,) = read(row("lint", 1, **counters))
    assert (entry.timing.samples, entry.counters) == ([1], counters)
