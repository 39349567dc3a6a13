import pytest

from qbench._measure.timing import Timing
from qbench.bench import plot_data, roofline
from qbench.bench.record import Entry, Record


def entry(batch, limit, doubt="", threads=2):
    parameters = {"benchmark": "f", "batch": batch} | ({"roofline_doubt": doubt} if doubt else {})
    counters = {f"roofline_{name}": limit * 1e9 for name in roofline.LIMITS}
    return Entry(
        f"f{batch}", threads, Timing([1.0]), parameters, {"bytes": 1e9, "operations": batch * 1e9}, counters
    )


def test_doubtful_limits_make_a_roof_only_for_want_of_others():
    entries = [entry(1, 90, "it moved"), entry(2, 50), entry(3, 40), entry(4, 30, "it moved", threads=1)]
    assert plot_data.rooflines(entries) == {
        "2 threads": ({"f": [(2, 2), (3, 3)]}, {"f": [(1, 1)]}, dict.fromkeys(roofline.LIMITS, 50)),
        "1 thread": ({}, {"f": [(4, 4)]}, dict.fromkeys(roofline.LIMITS, 30)),
    }
    assert list(plot_data.time_by_batch(entries)) == ["f"]


@pytest.mark.parametrize(
    ("doubts", "hollow", "dashed"), [(["", ""], 0, 0), (["", "x"], 1, 0), (["x", "x"], 2, 2)]
)
def test_a_doubtful_point_is_hollow_and_a_doubtful_roof_dashed(doubts, hollow, dashed):
    plots = pytest.importorskip("qbench.bench.plots")
    record = Record({}, [entry(batch, 50, doubt) for batch, doubt in enumerate(doubts, 1)])
    caption, figure = next(rest for name, *rest in plots._figures(record) if name == "roofline")
    (axes,) = figure.axes
    assert (
        sum(len(each.get_offsets()) for each in axes.collections if not len(each.get_facecolor())) == hollow
    )
    assert sum(line.get_linestyle() == "--" for line in axes.lines) == dashed
    assert ("hollow" in caption, "Dashed" in caption) == (bool(hollow), bool(dashed))
