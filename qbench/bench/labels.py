"""Names in plots: shortened to fit, and placed where they cover nothing."""

from __future__ import annotations

import itertools
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from qbench.bench.plot_data import Point

_WORDS = re.compile(r"[^\W_]+[\W_]*|[\W_]+")  # each with the punctuation that follows it
_ROOM_FOR_SHARED = (50, 36, 24, 14)  # characters in a row that all names have, tried in turn
_LAST_WORDS = re.compile(r"(?<=[\W_])[^\W_].{0,6}$|$")  # such as the Q4_K_ before an S or an M
_MOST_NAMED = 60
# From a point to the near end of its name, in points, in the order in which they are tried.
_NEAR = [(4, 8), (-4, -8), (4, -8), (-4, 8), (6, 0), (-6, 0)]
_FAR = [(side * 14, sign * up) for up in range(14, 60, 11) for sign in (1, -1) for side in (1, -1)]


def shortened(text: str, longest: int) -> str:
    """With an ellipsis for its middle."""
    head = longest * 2 // 5
    return text if len(text) <= longest else f"{text[:head]}…{text[head + 1 - longest :]}"


def brief(names: Iterable[str], longest: int) -> dict[str, str]:
    """A distinct label for each name. If any is too long, what they all have in common goes first."""
    words = {name: _WORDS.findall(name) for name in names}
    shared = set.intersection(*map(set, words.values())) if len(words) > 1 else set()
    for room in (sys.maxsize, *_ROOM_FOR_SHARED):
        texts = {name: _elided(own, shared, room) for name, own in words.items()}
        if all(len(text) <= longest for text in texts.values()):
            break
    labels, seen = {}, Counter[str]()
    for name, text in texts.items():
        seen[label := shortened(text, longest)] += 1
        labels[name] = label if seen[label] == 1 else f"{shortened(label, longest - 5)} #{seen[label]}"
    return labels


def _elided(words: Iterable[str], shared: Collection[str], room: int) -> str:
    runs = ((is_shared, "".join(run)) for is_shared, run in itertools.groupby(words, shared.__contains__))
    return "".join(
        run[: room - _ROOM_FOR_SHARED[-1]] + "…" + _LAST_WORDS.findall(run)[0]
        if is_shared and len(run) > room
        else run
        for is_shared, run in runs
    )


def note(plot: Any, text: str, point: Point, offset: Point, **look: Any) -> Any:
    look = {"fontsize": 8.5, "color": "#333", "in_layout": False, **look}
    return plot.annotate(text, point, offset, textcoords="offset points", **look)


def name_points(plot: Any, points: Sequence[tuple[str, Point]]) -> None:
    """Each name takes the nearest place that is free, or is left out. The figure must be laid out."""
    from matplotlib.transforms import Bbox

    scale = plot.figure.dpi / 72
    centers = plot.transData.transform([point for _, point in points])
    taken = [Bbox([center, center]).padded(3.5 * scale) for center in centers]
    names: list[Bbox] = []
    for (name, point), (x, y) in zip(points[:_MOST_NAMED], centers, strict=False):
        trial = note(plot, name, point, (0, 0))
        width, height = trial.get_window_extent().size
        trial.remove()
        for across, up in _NEAR + _FAR:
            left = x + across * scale - width * (across < 0)
            box = Bbox.from_bounds(left, y + up * scale - height / 2, width, height)
            way = Bbox([(x, y), (x + across * scale, y + up * scale)])  # of the line to the name
            is_inside = plot.bbox.count_contains(box.corners()) == 4
            if is_inside and not box.count_overlaps(taken) and not way.count_overlaps(names):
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
                names.append(box)
                taken += [box.padded(scale), way]
                break
