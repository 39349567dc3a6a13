"""The plot of `qbench profile`: a panel for each test, with a bar for each operator."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from qbench.bench import figures, labels
from qbench.bench.plot_data import Operator

_MOST_BARS = 14
_LONGEST_NAME = 40


def figure(panels: Mapping[str, Mapping[str, Operator]]) -> Figure:
    bars = min(_MOST_BARS, max(map(len, panels.values())))
    whole, plots = figures.panels(panels, 1, 0.9 + 0.22 * bars)
    handles = {}
    for title, plot in plots.items():
        names, shares = (
            list(labels.brief(panels[title], _LONGEST_NAME).values()),
            list(panels[title].values()),
        )
        if len(names) > bars:
            names[bars - 1 :] = [f"{len(names) - bars + 1} others"]
            shares[bars - 1 :] = [Operator(*np.sum(shares[bars - 1 :], 0))]
        rows, (wholes, needed) = range(len(names)), np.transpose(shares)
        losses = plot.barh(rows, wholes, color="#e69f00")
        handles = {"needed at the roofline": plot.barh(rows, needed, color=figures.BLUE), "loss": losses}
        plot.bar_label(losses, fmt="%.1f%%", padding=3, fontsize=8.5)
        plot.set_yticks(rows, names)
        plot.title.set(x=1, ha="right")  # a long one needs the room above the names too
        plot.set(xlabel="share of the time, %", xlim=(0, 1.1 * max(wholes)), ylim=(bars - 0.4, -0.6))
        plot.grid(axis="y", visible=False)
    figures.legend(whole, handles)
    return whole
