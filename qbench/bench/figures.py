"""What the plots share: panels, legends, axes, and a look for each implementation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from qbench.bench import plot_data

_OUR_COLORS = ("#0b62c4", "#58b4e9", "#07306b")
_OTHER_COLORS = ("#e69f00", "#009e73", "#d55e00", "#cc79a7", "#777777", "#8c564b", "#b5b82f", "#7b5fc4")
_MARKERS = "os^Dv<>P"
MOST_PANELS = 30


def styles(labels: Iterable[str]) -> dict[str, dict[str, str]]:
    """One look for each implementation in all plots: blue for ours."""
    ours, others, markers = map(itertools.cycle, (_OUR_COLORS, _OTHER_COLORS, _MARKERS))
    return {
        label: {"color": next(ours if label.startswith("qbench") else others), "marker": next(markers)}
        for label in dict.fromkeys(labels)
    }


def panels(titles: Iterable[str], most_across: int, height: float) -> tuple[Figure, dict[str, Any]]:
    shown = list(titles)[:MOST_PANELS]
    across = min(len(shown), most_across)
    down = math.ceil(len(shown) / across)
    figure = Figure((10, 0.6 + down * height), layout="constrained")
    return figure, {
        title: figure.add_subplot(down, across, at, title=title) for at, title in enumerate(shown, 1)
    }


def legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    figure.legend(
        list(handles.values()), list(handles), loc="outside lower center", ncols=min(5, len(handles))
    )


def logarithmic(plot: Any, axes: str) -> None:
    for name in axes:
        plot.set(**{f"{name}scale": "log"})
        axis = getattr(plot, f"{name}axis")
        low, high = axis.get_data_interval()
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if 0 < high < 100 * low else (1,)))
        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(ticker.NullFormatter())


def note(plot: Any, text: str, point: plot_data.Point, offset: tuple[int, int], **look: Any) -> None:
    plot.annotate(
        text, point, offset, textcoords="offset points", **{"fontsize": 8.5, "color": "#333", **look}
    )
