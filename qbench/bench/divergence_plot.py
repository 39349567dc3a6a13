"""The plots of `qbench perplexity` and `qbench choose`: files' KL divergence against their size and speed."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qbench.bench import figures, labels
from qbench.bench.plot_data import LEAST_DIVERGENCE, Choice, Divergence

_LOOKS: dict[str, dict[str, Any]] = {
    "unbeaten": {"color": figures.BLUE, "zorder": 3},
    "beaten": {"color": "#777777", "markerfacecolor": "white"},
}
_LONGEST_NAME = 22


def by_size(files: Mapping[str, Divergence]) -> Figure:
    """`files` come smallest first."""
    whole, plots = figures.panels([""], 1, 4.8)
    plot, least = plots[""], list(itertools.accumulate((each.mean for each in files.values()), min))
    best = [name for name, each in zip(files, least, strict=True) if files[name].mean == each]
    sizes = _sizes(plot, files)
    plot.step(list(sizes.values()), least, where="post", color=figures.BLUE, linewidth=1, alpha=0.4)
    _draw(whole, {plot: sizes}, files, best)
    return whole


def by_size_and_speed(choices: Mapping[str, Choice]) -> Figure:
    whole, plots = figures.panels(["Smaller is to the left", "Faster is to the right"], 2, 4.6)
    left, right = plots.values()
    files = {name: each.divergence for name, each in choices.items()}
    # A copy of the base has no place on a logarithmic axis, so it goes below all others.
    floor = min((each.mean for each in files.values() if each.mean >= LEAST_DIVERGENCE), default=0) / 4
    files = {name: each._replace(mean=max(each.mean, floor)) for name, each in files.items()}
    names = {
        name: name + " (KL 0)" * (each.divergence.mean < LEAST_DIVERGENCE) for name, each in choices.items()
    }
    files = {names[name]: each for name, each in files.items()}
    _, lows, highs = zip(*(each.rate for each in choices.values()), strict=True)
    right.hlines([each.mean for each in files.values()], lows, highs, color="#777777", linewidth=1)
    right.set(xlabel=next(iter(choices.values())).test)
    speeds = {names[name]: each.rate.median for name, each in choices.items()}
    best = [names[name] for name, each in choices.items() if not each.is_beaten]
    _draw(whole, {left: _sizes(left, files), right: speeds}, files, best)
    return whole


def _sizes(plot: Any, files: Mapping[str, Divergence]) -> dict[str, float]:
    unit, unit_name = (1e9, "GB") if max(each.nbytes for each in files.values()) >= 1e9 else (1e6, "MB")
    plot.set(xlabel=f"size, {unit_name}")
    return {name: each.nbytes / unit for name, each in files.items()}


def _draw(
    whole: Figure,
    places: Mapping[Any, Mapping[str, float]],
    files: Mapping[str, Divergence],
    best: Collection[str],
) -> None:
    """`places` has each file's x in each panel."""
    groups = {"unbeaten": list(best), "beaten": [name for name in files if name not in best]}
    means, handles = [each.mean for each in files.values()], {}
    for plot, across in places.items():
        for kind, names in groups.items():
            if names:
                x, y, errors = np.transpose([(across[n], files[n].mean, abs(files[n].error)) for n in names])
                handles[kind] = plot.errorbar(
                    x, y, errors, fmt="o", markersize=6, elinewidth=1, **_LOOKS[kind]
                )
        plot.margins(x=0.15, y=0.1)
        if max(means) > 10 * min(means) > 0:
            figures.logarithmic(plot, "y")
        plot.ticklabel_format(axis="x", useOffset=False)
        plot.locator_params(axis="x", nbins=6)
        plot.set(ylabel="mean KL divergence, nats (lower is better)")
    figures.legend(whole, handles)
    whole.draw_without_rendering()
    short = labels.brief(itertools.chain(*groups.values()), _LONGEST_NAME)
    for plot, across in places.items():
        labels.name_points(plot, [(label, (across[name], files[name].mean)) for name, label in short.items()])
