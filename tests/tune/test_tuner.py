"""The tuner on users' own functions, against a clock that only the candidates move."""

import collections
import dataclasses
import logging

import numpy as np
import pytest

import qbench
from qbench import tune
from qbench.tune import _key


class Track:
    def __init__(self):
        self.now, self.calls = 0.0, collections.Counter()

    def runner(self, name, milliseconds, work=lambda x: x * 2):
        def run(*arguments):
            self.now += milliseconds(self.calls[name]) / 1e3 if callable(milliseconds) else milliseconds / 1e3
            self.calls[name] += 1
            return work(*arguments)

        return run

    def tuner(self, entries, inputs=lambda shape: (np.arange(1.0, shape[0] + 1),), **options):
        self.runners = {
            name: self.runner(name, *(entry if isinstance(entry, tuple) else (entry,)))
            for name, entry in entries.items()
        }
        options = {"checksum": "1", "clock": lambda: self.now} | options
        return tune.Tuner("double", self.runners, inputs, **options)


@pytest.fixture
def track():
    return Track()


def fail(*_):
    raise RuntimeError("no such instruction")


def test_lowest_median_wins_and_is_logged(track, caplog):
    erratic = lambda call: 1 if call % 3 == 0 else 6  # the lowest minimum and mean  # noqa: E731
    with caplog.at_level(logging.INFO, "qbench.tune"):
        winner = track.tuner({"plain": 5.5, "erratic": erratic, "steady": 5}, seconds=0.004).tune(100)
    assert (winner.name, winner.bucket, winner.skipped) == ("steady", (128,), {})
    assert winner.seconds["steady"] == pytest.approx(5e-3)
    assert "steady wins" in caplog.text


def test_clearly_slow_candidates_are_dropped_early(track):
    track.tuner({"slow": 50, "close": 5.2, "fast": 5}).tune(8)
    assert track.calls["slow"] <= 6 < 30 < track.calls["close"]


def test_the_race_ends_when_one_is_left(track):
    assert track.tuner({"slow": 50, "fast": 5}).tune(8).name == "fast"
    assert track.calls["fast"] <= 8


def test_a_machine_that_slows_down_does_not_flatter_the_dropped(track):
    def slowing(milliseconds):
        return lambda _: milliseconds * (1 if track.now < 0.14 else 3)

    winner = track.tuner({"slow": slowing(10), "close": slowing(5.2), "fast": slowing(5)}).tune(8)
    assert winner.name == "fast"
    assert winner.seconds == pytest.approx({"slow": 0.03, "close": 0.0156, "fast": 0.015})


def test_choose_never_tunes_unless_asked(track, monkeypatch):
    tuner = track.tuner({"default": 5, "fast": 1})
    assert tuner.choose(100) is track.runners["default"]
    assert tuner.lookup(100) is None
    assert not track.calls
    with tune.enabled():
        assert tuner.choose(100) is track.runners["fast"]
    assert tuner.choose(65) is track.runners["fast"]
    assert tuner.choose(64) is track.runners["default"]
    monkeypatch.setenv("QBENCH_TUNE", "0")
    assert tuner.choose(20) is track.runners["default"]
    monkeypatch.setenv("QBENCH_TUNE", "1")
    assert tuner.choose(10) is track.runners["fast"]
    monkeypatch.delenv("QBENCH_TUNE")
    assert tune.clear() == 2
    assert tuner.choose(100) is track.runners["default"]


def test_enabled_ends_with_its_block(track):
    with pytest.raises(RuntimeError), tune.enabled():
        fail()
    assert track.tuner({"default": 5, "fast": 1}).choose(3) is track.runners["default"]


def test_a_key_is_raced_once(track):
    entries = {"a": 2, "b": 1}
    winner, calls = track.tuner(entries).tune(100), track.calls.total()
    assert track.tuner(entries).tune(128) == winner
    assert track.calls.total() == calls
    for other in ({"device": "gpu"}, {"layout": "tiled"}, {"threads": 99}, {"checksum": "2"}):
        assert track.tuner(entries, **other).lookup(100) is None
    assert track.tuner({"a": 1, "b": 2}).tune(100, force=True).name == "a"
    assert track.tuner(entries, checksum="2").tune(100).name == "b"
    assert len(tune.winners()) == 1


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (fail, "RuntimeError: no such instruction"),
        (lambda x: x * 2 + 1e-3, "largest magnitude of 5.0e-06"),
        (lambda x: x * np.nan, "magnitude of inf"),
        (lambda x: 2 * x[:1], "has the shape (1,)"),
        (lambda x: None, "it returns"),
        (lambda x: x[: len(x) // 4 * 4] * 2, "at the shape (65,)"),
        (lambda x: x[:100] * 2, "at the shape (128,)"),
    ],
)
def test_a_wrong_candidate_cannot_win(track, caplog, work, reason):
    winner = track.tuner({"slow": 9, "wrong": (1, work), "right": 5}, tolerance=1e-9).tune(100)
    assert winner.name == "right"
    assert reason in winner.skipped["wrong"]
    assert reason in caplog.text


def test_a_candidate_that_fails_late_is_skipped(track):
    flaky = lambda x: x * 2 if track.calls["flaky"] < 9 else fail()  # noqa: E731
    winner = track.tuner({"sound": 5, "flaky": (1, flaky)}).tune(4)
    assert winner.name == "sound"
    assert "while it was timed" in winner.skipped["flaky"]


def test_tolerance_admits_rounding(track):
    entries = {"exact": 5, "rounded": (1, lambda x: x * 2.000001)}
    assert track.tuner(entries).tune(4).name == "exact"
    assert track.tuner(entries, tolerance=1e-5).tune(4, force=True).name == "rounded"


def test_outputs_are_scratch(track):
    x, out = np.ones(4), np.zeros(4)

    def double(x, out):
        out[:] = 2 * x

    entries = {"a": (5, double), "idle": (1, lambda x, out: None), "b": (3, double)}
    winner = track.tuner(entries, lambda shape: (x, out)).tune(4)
    assert (winner.name, list(winner.skipped)) == ("b", ["idle"])
    assert not out.any()


def test_no_possible_winner_is_an_error(track):
    with pytest.raises(tune.TuningError, match="no candidates"):
        track.tuner({})
    with pytest.raises(tune.TuningError, match=r"(?s)every candidate failed.*a: .*no such instruction"):
        track.tuner({"a": (1, fail)}, reference=lambda x: x).tune(4)
    with pytest.raises(tune.TuningError, match=r"the reference .* fails .*no such instruction"):
        track.tuner({"a": (1, fail), "b": 1}).tune(4)
    assert tune.winners() == []


def test_mistakes_are_named(track):
    for options in ({"tolerance": -1}, {"seconds": 0}, {"threads": -1}, {"layout": 3}, {"reference": 3}):
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            track.tuner({"a": 1}, **options)
    with pytest.raises(ValueError, match="same name"):
        tune.Tuner("x", [lambda: 1, lambda: 2], tuple)
    with pytest.raises(TypeError, match="must return a tuple"):
        track.tuner({"a": 1}, np.ones).tune(4)
    for shape in (2.5, "12", (-1,)):
        with pytest.raises((ValueError, TypeError), match="a shape"):
            track.tuner({"a": 1}).choose(shape)


def test_buckets_tile_the_sizes():
    for size in range(1100):
        (low,), (high,) = _key.smallest((size,)), _key.largest((size,))
        assert low <= size <= high <= 2 * size
        assert _key.largest((low,)) == (high,) != _key.largest((high + 1,))
        assert _key.largest((low - 1,)) != (high,)


def test_real_functions_on_the_real_clock():
    def builtin(x):
        return sum(x.tolist())

    tuner = tune.Tuner("sum", [builtin, np.sum], lambda shape: (np.ones(shape),), seconds=0.01)
    assert set(tuner.tune(1000).seconds) == {"builtin", "sum"}
    assert tuner.choose(900)(np.ones(900)) == 900


@pytest.mark.parametrize(
    "wrap", [dataclasses.make_dataclass("Result", ["y"]), lambda y: qbench.quantize(y, "q8_0")]
)
def test_dataclasses_and_qtensors_are_checked_by_value(wrap):
    candidates = {"a": wrap, "same": lambda x: wrap(x + 0), "other": lambda x: wrap(2 * x)}
    tuner = tune.Tuner("wrapped", candidates, lambda _: (np.ones((1, 32)),), seconds=0.001)
    assert list(tuner.tune(1, force=True).skipped) == ["other"]
