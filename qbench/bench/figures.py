"""What the plots share: panels, legends, axes, and a look for each implementation."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from qbench.bench import labels

BLUE = "#0b62c4"
_OUR_COLORS = (BLUE, "#58b4e9", "#07306b")
_OTHER_COLORS = ("#e69f00", "#009e73", "#d55e00", "#cc79a7", "#777777", "#8c564b", "#b5b82f", "#7b5fc4")
_MARKERS = "os^DvPX"  # one fewer than the colors, so that their pairs do not repeat
MOST_PANELS = 30
MOST_SERIES = 24  # that a reader can still tell apart
_WIDTH, _LINE_HEIGHT = 10, 0.2  # in inches
_CHARACTERS = 112  # that fit across a figure, also if many are capitals and digits
_TITLE_LINES = 3
_LONGEST_IN_LEGEND = 48


def styles(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """One look for each implementation in all plots: blue for ours."""
    ours, others, markers = map(itertools.cycle, (_OUR_COLORS, _OTHER_COLORS, _MARKERS))
    return {
        name: {"color": next(ours if name.startswith("qbench") else others), "marker": next(markers)}
        for name in dict.fromkeys(names)
    }


def panels(titles: Iterable[str], most_across: int, height: float) -> tuple[Figure, dict[str, Any]]:
    shown = list(titles)[:MOST_PANELS]
    across = min(len(shown), most_across)
    down, width = math.ceil(len(shown) / across), _CHARACTERS // across - 7
    short = labels.brief(shown, _TITLE_LINES * width - width // 2)
    lines = {title: textwrap.wrap(short[title], width) for title in shown}
    height += _LINE_HEIGHT * max(0, *(len(each) - 1 for each in lines.values()))
    figure = Figure((_WIDTH, 0.4 + down * height), layout="constrained")
    return figure, {
        title: figure.add_subplot(down, across, at, title="\n".join(lines[title]))
        for at, title in enumerate(shown, 1)
    }


def legend(figure: Figure, handles: Mapping[str, Any], heading: str = "") -> None:
    """Above the panels, where a reader of a tall figure meets it first."""
    names = list(labels.brief(handles, _LONGEST_IN_LEGEND).values())
    rows = math.ceil(len(names) / (_CHARACTERS // (max(map(len, names)) + 8)))
    lines = textwrap.wrap(heading, _CHARACTERS * 3 // 4, max_lines=_TITLE_LINES, placeholder="…")
    figure.legend(
        list(handles.values()),
        names,
        loc="outside upper center",
        ncols=math.ceil(len(names) / rows),
        title="\n".join(lines),
        title_fontproperties={"weight": "bold", "size": 11},
    ).get_title().set_multialignment("center")
    figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT * (rows + len(lines)))


def logarithmic(plot: Any, name: str, spell: Callable[[float], str] = "{:g}".format) -> None:
    """Make the axis x or y logarithmic, with a few round ticks however much or little it spans."""
    plot.set(**{f"{name}scale": "log"})
    axis = getattr(plot, f"{name}axis")
    low, high = axis.get_view_interval()
    steps = ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1, 3) if high < 3000 * low else (1,))
    axis.set_major_locator(steps if high > 6 * low else ticker.MaxNLocator(4))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: spell(value)))
    axis.set_minor_locator(ticker.NullLocator())
