"""The plot of `qbench perplexity`: each file's KL divergence against its size."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from qbench.bench import figures
from qbench.bench.plot_data import Divergence, Point

_BEST, _BEATEN = "#0b62c4", "#777777"
_LONGEST_NAME = 48
_MOST_NAMES = 40
# From a point to its name, in points, in the order in which they are tried.
_OFFSETS = [(across, up) for up in (3, -10, 14, -21, 25, -32) for across in (7, -7)]


def figure(files: Mapping[str, Divergence]) -> Figure:
    """`files` come smallest first."""
    whole, plots = figures.panels([""], 1, 4.6)
    plot, (sizes, means, errors) = plots[""], zip(*files.values(), strict=True)
    unit, unit_name = (1e9, "GB") if sizes[-1] >= 1e9 else (1e6, "MB")
    places, least = [size / unit for size in sizes], list(itertools.accumulate(means, min))
    plot.step(places, least, where="post", color=_BEST, linewidth=1, alpha=0.4)
    for place, mean, error, best in zip(places, means, errors, least, strict=True):
        color = _BEST if mean == best else _BEATEN
        plot.errorbar(place, mean, abs(error), marker="o", markersize=5, capsize=2, color=color)
    if max(means) > 10 * min(means):  # within less, a logarithmic axis may have no tick
        figures.logarithmic(plot, "y")
    plot.margins(x=0.12, y=0.1)
    plot.set(xlabel=f"size, {unit_name}", ylabel="mean KL divergence, nats")
    whole.draw_without_rendering()  # so that the names can be measured
    _name(plot, dict(zip(list(files)[:_MOST_NAMES], zip(places, means, strict=True), strict=False)))
    return whole


def _name(plot: Any, points: Mapping[str, Point]) -> None:
    """Each name takes the first place within the axes where it covers no point and no other name."""
    taken = [line.get_window_extent() for line in plot.lines if line.get_marker() == "o"]
    for name, point in points.items():
        text = name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
        figures.note(plot, text, point, (0, 0), in_layout=False)
        note = plot.texts[-1]
        for offset in (*_OFFSETS, _OFFSETS[0]):
            note.set(position=offset, ha="left" if offset[0] > 0 else "right")
            box = note.get_window_extent()
            if not box.count_overlaps(taken) and plot.bbox.count_contains(box.corners()) == 4:
                break
        taken.append(box)
