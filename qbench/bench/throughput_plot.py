"""The plot of `qbench throughput`: a panel for each model and test, with a bar for each engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from qbench.bench import export, figures, labels
from qbench.bench.plot_data import Rate

_Groups = Mapping[str, Mapping[str, Rate]]  # by the conditions, then by engine

_OURS = "qbench"
# What fits across the figure: bars with level figures above them, with upright ones, and groups' conditions.
_MOST_WIDE_BARS, _MOST_BARS, _MOST_GROUPS = 14, 48, 8


def split(panels: Mapping[str, _Groups]) -> dict[str, _Groups]:
    """A test with more bars than fit side by side goes on in further panels."""
    most = max(1, min(_MOST_GROUPS, _MOST_BARS // len(_engines(panels))))
    return {
        title + f" (part {start // most + 1})" * (len(groups) > most): dict(
            list(groups.items())[start:][:most]
        )
        for title, groups in panels.items()
        for start in range(0, len(groups), most)
    }


def _engines(panels: Mapping[str, _Groups]) -> list[str]:
    return list(
        dict.fromkeys(name for groups in panels.values() for each in groups.values() for name in each)
    )


def figure(panels: Mapping[str, _Groups], styles: Mapping[str, Mapping[str, str]], hardware: str) -> Figure:
    engines, most_groups = _engines(panels), max(map(len, panels.values()))
    bars = max(2, len(engines)) * most_groups
    across = 2 if len(panels) > 1 and bars <= _MOST_WIDE_BARS and most_groups <= _MOST_GROUPS // 2 else 1
    is_upright = bars * across > _MOST_WIDE_BARS
    whole, plots = figures.panels(panels, across, 3.1)
    handles: dict[str, Any] = {}
    for title, plot in plots.items():
        groups, width = panels[title], min(0.4, 0.84 / len(engines))
        for place, rates in enumerate(groups.values()):
            xs = {name: place + (engines.index(name) - (len(engines) - 1) / 2) * width for name in rates}
            for name, rate in rates.items():
                handles[name] = plot.bar(xs[name], rate.median, 0.94 * width, color=styles[name]["color"])
                text, look = export.digits(rate.median), {"ha": "center", "rotation": 90 * is_upright}
                labels.note(plot, text, (xs[name], rate.high), (0, 3), va="bottom", **look)
            _, lows, highs = zip(*rates.values(), strict=True)
            plot.vlines(list(xs.values()), lows, highs, color="#222", linewidth=1)
            peers = [rate.median for name, rate in rates.items() if not name.startswith(_OURS)]
            if _OURS in rates and peers:
                look = {"ha": "center", "va": "top", "weight": "bold", "color": styles[_OURS]["color"]}
                ratio = f"{_OURS} " * (most_groups <= 3) + f"{rates[_OURS].median / max(peers):.2f}×"
                plot.text(place, 0.99, ratio, transform=plot.get_xaxis_transform(), **look)
        plot.set_xticks(range(len(groups)), list(groups))
        plot.tick_params(axis="x", length=0)
        plot.set(ylabel="tokens a second", xlim=(-0.55, most_groups - 0.45))
        plot.margins(y=0.5 if is_upright else 0.22)
        plot.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,.10g}"))
        plot.grid(axis="x", visible=False)
    heading = " on ".join(filter(None, ["Throughput", hardware]))
    figures.legend(whole, {name: handles[name] for name in engines if name in handles}, heading)
    return whole


def has_ratios(panels: Mapping[str, _Groups]) -> bool:
    engines = _engines(panels)
    return _OURS in engines and not all(name.startswith(_OURS) for name in engines)
