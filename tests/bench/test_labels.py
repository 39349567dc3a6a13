"""No text in a plot covers another, or runs off the picture."""

import itertools

import pytest

matplotlib = pytest.importorskip("matplotlib")

import made_up_runs  # noqa: E402

from qbench.bench import plots  # noqa: E402


def drawn_texts(figure, monkeypatch):
    """Taken as they are drawn, since an axis also holds labels that it does not show."""
    found, draw = {}, matplotlib.text.Text.draw

    def recording(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            found[text] = text.get_text(), matplotlib.text.Text.get_window_extent(text, renderer).padded(-0.5)

    with monkeypatch.context() as patch:
        patch.setattr(matplotlib.text.Text, "draw", recording)
        figure.draw_without_rendering()
    return list(found.values())


def faults(figure, monkeypatch):
    texts = drawn_texts(figure, monkeypatch)
    assert len(texts) > 3
    yield from ((a, b) for (a, one), (b, other) in itertools.combinations(texts, 2) if one.overlaps(other))
    yield from (text for text, box in texts if figure.bbox.count_contains(box.corners()) < 4)


@pytest.mark.parametrize("size", [2, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 5, 14))])
@pytest.mark.parametrize("kind", made_up_runs.KINDS)
def test_labels_keep_apart(kind, size, monkeypatch):
    with matplotlib.rc_context(plots._STYLE):
        drawn = plots._figures(made_up_runs.record(kind, size))
        found = {name: list(faults(figure, monkeypatch)) for name, _, figure in drawn}
    assert found and found == {name: [] for name in found}
