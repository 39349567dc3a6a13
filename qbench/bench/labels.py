"""Names in plots: shortened to fit, and placed where they cover nothing."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from qbench.bench.plot_data import Point

_WORDS = re.compile(r"[^\W_]+[\W_]*|[\W_]+")  # each with the punctuation that follows it
_LONGEST_SHARED = 14  # characters in a row that all names have
_KEPT_OF_SHARED = re.compile(r"(?<=[\W_])[^\W_].{0,6}$|$")  # such as the Q4_K_ before an S or an M
_MOST_NAMED = 60
# From a point to the near end of its name, in points, in the order in which they are tried.
_NEAR = [(4, 8), (-4, -8), (4, -8), (-4, 8), (6, 0), (-6, 0)]
_FAR = [(side * 14, sign * up) for up in range(14, 80, 11) for sign in (1, -1) for side in (1, -1)]


def shortened(text: str, longest: int) -> str:
    """With an ellipsis for its middle."""
    head = longest * 2 // 5
    return text if len(text) <= longest else f"{text[:head]}…{text[head + 1 - longest :]}"


def brief(names: Iterable[str], longest: int) -> dict[str, str]:
    """A distinct label for each name. If any is too long, what they all have in common goes first."""
    words = {name: _WORDS.findall(name) for name in names}
    is_crowded = len(words) > 1 and max(map(len, words)) > longest
    shared = set.intersection(*map(set, words.values())) if is_crowded else set()
    labels, seen = {}, Counter[str]()
    for name, own in words.items():
        runs = ((is_shared, "".join(run)) for is_shared, run in itertools.groupby(own, shared.__contains__))
        label = shortened("".join(_elided(run) if is_shared else run for is_shared, run in runs), longest)
        seen[label] += 1
        labels[name] = label if seen[label] == 1 else f"{shortened(label, longest - 5)} #{seen[label]}"
    return labels


def _elided(run: str) -> str:
    return run if len(run) <= _LONGEST_SHARED else "…" + _KEPT_OF_SHARED.findall(run)[0]


def note(plot: Any, text: str, point: Point, offset: Point, **look: Any) -> Any:
    look = {"fontsize": 8.5, "color": "#333", "in_layout": False, **look}
    return plot.annotate(text, point, offset, textcoords="offset points", **look)


def name_points(plot: Any, points: Sequence[tuple[str, Point]]) -> None:
    """Each name takes the nearest place that is free, or is left out. The figure must be laid out."""
    from matplotlib.transforms import Bbox

    scale = plot.figure.dpi / 72
    centers = plot.transData.transform([point for _, point in points])
    taken = [Bbox([center, center]).padded(3.5 * scale) for center in centers]
    for (name, point), (x, y) in zip(points[:_MOST_NAMED], centers, strict=False):
        trial = note(plot, name, point, (0, 0))
        width, height = trial.get_window_extent().size
        trial.remove()
        for across, up in _NEAR + _FAR:
            left = x + across * scale - width * (across < 0)
            box = Bbox.from_bounds(left, y + up * scale - height / 2, width, height)
            if plot.bbox.count_contains(box.corners()) == 4 and not box.count_overlaps(taken):
                line = {
                    "arrowstyle": "-",
                    "color": "#999",
                    "lw": 0.5,
                    "relpos": (across < 0, 0.5),
                    "shrinkA": 0,
                }
                look = {"ha": "right" if across < 0 else "left", "va": "center"}
                note(
                    plot, name, point, (across, up), arrowprops=line if (across, up) in _FAR else None, **look
                )
                taken.append(box.padded(scale))
                break
