import pytest

from qbench._measure.timing import Timing
from qbench.bench import export, labels, plot_data, roofline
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


def test_a_profile_is_plotted_in_shares_and_its_operators_are_no_rivals():
    test = {"benchmark": "profile", "model": "m", "test": "prompt", "tokens": 8, "depth": 0, "batch": 1}
    entries = [
        Entry(
            f"c/{name}", 1, Timing([seconds]), test | {"operator": name}, counters={"roofline_seconds": least}
        )
        for name, seconds, least in (("norm", 1.0, 0), ("matmul", 3.0, 2))
    ]
    (operators,) = plot_data.operators(entries).values()
    assert list(operators.items()) == [("matmul", (75, 50)), ("norm", (25, 0))]
    assert list(export.by_case(entries)) == ["c"] and "vs best" not in export.summary(entries)[0]


def test_long_names_keep_what_tells_them_apart():
    names = [f"Mistral-Small-3.2-24B-Instruct-{each}" for each in ("Q4_K_M", "Q4_K_S")]
    assert list(labels.brief(names, 22).values()) == ["Mistral-Sm…Q4_K_M", "Mistral-Sm…Q4_K_S"]
    alike = labels.brief([f"{'a' * 30}{n}{'z' * 30}" for n in range(3)], 22).values()
    assert len(set(alike)) == 3 and max(map(len, alike)) <= 22


def scored(name, megabytes, divergence):
    counters = {"perplexity": 9.0, "file_bytes": megabytes * 1e6} | ({"kl": divergence} if divergence else {})
    return Entry(name, 1, Timing([1.0]), {"benchmark": "perplexity"}, counters=counters)


def test_files_are_plotted_by_size_under_the_best_so_far():
    plots = pytest.importorskip("qbench.bench.plots")
    files = [("m/c.gguf", 90, 0.01), ("m/a.gguf", 50, 0.2), ("m/b.gguf", 50.1, 0.201), ("base", 200, None)]
    ((name, _, figure),) = plots._figures(Record({}, [scored(*each) for each in files]))
    (axes,) = figure.axes
    assert name == "divergence" and [text.get_text() for text in axes.texts] == ["a", "c", "b"]
    assert axes.lines[0].get_xydata().tolist() == [[50, 0.2], [50.1, 0.2], [90, 0.01]]
    assert not axes.texts[0].get_window_extent().overlaps(axes.texts[2].get_window_extent())


def test_a_copy_of_the_base_is_left_out_and_the_caption_says_so():
    plots = pytest.importorskip("qbench.bench.plots")
    ((_, caption, figure),) = plots._figures(Record({}, [scored("q4", 50, 0.1), scored("f16", 200, 1e-12)]))
    assert [text.get_text() for text in figure.axes[0].texts] == ["q4"] and "left out" in caption


@pytest.mark.parametrize("least", [0.0003, 0.004, 0.022, 0.039])
def test_the_divergence_can_be_read_off_its_axis(least):
    plots = pytest.importorskip("qbench.bench.plots")
    ((_, _, figure),) = plots._figures(Record({}, [scored("ours", 50, least), scored("theirs", 50, 0.041)]))
    low, high = figure.axes[0].get_ylim()
    assert sum(low <= tick <= high for tick in figure.axes[0].get_yticks()) >= 2


def test_folders_stay_in_the_names_that_they_tell_apart():
    entries = [scored("ours/m.gguf", 1, 0.1), scored("theirs/m.gguf", 1, 0.2)]
    assert list(plot_data.divergences(entries)) == ["ours/m.gguf", "theirs/m.gguf"]
