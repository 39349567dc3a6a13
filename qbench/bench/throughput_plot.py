"""The plot of `qbench throughput`: a panel for each model and test, with a bar for each engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from qbench.bench import export, figures
from qbench.bench.plot_data import Rate

_Groups = Mapping[str, Mapping[str, Rate]]  # by the conditions, then by engine

_OURS = "qbench"
_MOST_BARS_IN_A_HALF = 10
_MOST_LABELS = 24
_MOST_GROUPS = 10  # whose conditions fit side by side


def figure(panels: Mapping[str, _Groups], styles: Mapping[str, Mapping[str, str]], hardware: str) -> Figure:
    engines = list(
        dict.fromkeys(name for groups in panels.values() for each in groups.values() for name in each)
    )
    bars = len(engines) * max(map(len, panels.values()))
    whole, plots = figures.panels(panels, 2 if bars <= _MOST_BARS_IN_A_HALF else 1, 3.1)
    handles: dict[str, Any] = {}
    for title, plot in plots.items():
        groups, width = panels[title], min(0.4, 0.84 / len(engines))
        for place, rates in enumerate(groups.values()):
            peers = [rate.median for name, rate in rates.items() if not name.startswith(_OURS)]
            for name, rate in rates.items():
                x = place + (engines.index(name) - (len(engines) - 1) / 2) * width
                handles[name] = plot.bar(x, rate.median, 0.94 * width, color=styles[name]["color"])
                plot.vlines(x, rate.low, rate.high, color="#222", linewidth=1)
                if bars <= _MOST_LABELS:
                    figures.note(plot, export.digits(rate.median), (x, rate.high), (0, 3), ha="center")
                if name == _OURS and peers:
                    look = {"ha": "center", "weight": "bold", "color": styles[name]["color"]}
                    figures.note(plot, f"{rate.median / max(peers):.2f}×", (x, rate.high), (0, 14), **look)
        plot.set_xticks(range(len(groups)), list(groups), rotation=90 * (len(groups) > _MOST_GROUPS))
        plot.set(ylabel="tokens a second", xlim=(-0.55, len(groups) - 0.45))
        plot.margins(y=0.2)
        plot.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,g}"))
        plot.grid(axis="x", visible=False)
    heading = " on ".join(filter(None, ["Throughput", hardware]))
    has_ratios = _OURS in engines and not all(name.startswith(_OURS) for name in engines)
    whole.suptitle(heading + ", with the speed-up over the best peer" * has_ratios, fontweight="bold")
    figures.legend(whole, {name: handles[name] for name in engines if name in handles})
    return whole
