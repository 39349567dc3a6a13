"""The report's plots. Importing this needs matplotlib."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from qbench.bench import divergence_plot, export, figures, labels, plot_data, profile_plot, throughput_plot
from qbench.bench.record import Entry, Record

_MOST_BARS = 60
_LONGEST_NAME = 64  # beside a row of samples
_MOST_LEVEL_LABELS, _MOST_LABELS = 24, 70  # above bars, across the figure
_MOST_LEVEL_FORMATS = 13
_SECONDS = ticker.EngFormatter(unit="s")
_UNNAMED = " A name is left out where there is no room for it."
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with dollar signs is only a name
    "svg.fonttype": "none",  # the browser draws the text, and has fonts for every script
    "svg.hashsalt": "qbench",
    "figure.constrained_layout.h_pad": 0.07,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}


class Plot(NamedTuple):
    name: str
    caption: str
    images: Mapping[str, bytes]  # by file type


def draw(record: Record, file_types: Iterable[str]) -> list[Plot]:
    """Every plot that the record has the numbers for."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that the font lacks, and of labels too long to lay out
        return [
            Plot(name, caption, {kind: _image(figure, kind) for kind in file_types})
            for name, caption, figure in _figures(record)
        ]


def _figures(record: Record) -> Iterator[tuple[str, str, Figure]]:
    if profiles := plot_data.operators(record.entries):
        caption = f"Where a step's time goes.{_cut(len(profiles), figures.MOST_PANELS, 'panels')}"
        yield "profile", caption, profile_plot.figure(profiles)
    entries = [entry for entry in record.entries if not export.is_operator(entry)]
    styles = figures.styles(plot_data.label(entry) for entry, _ in plot_data.timed(entries))
    machine = [record.context.get(key) for key in ("cpu", "instruction_set")]
    on_cpu = all(entry.parameters.get("device", "cpu") == "cpu" for entry in entries)
    hardware = export.printable(", ".join(map(str, filter(None, machine)))) if on_cpu else ""
    if tests := plot_data.token_rates(entries):
        rates = throughput_plot.split(tests)
        caption = "Tokens a second. A line spans the middle half of the samples."
        caption += " In bold is qbench's speed over the best peer's." * throughput_plot.has_ratios(rates)
        caption += _cut(len(rates), figures.MOST_PANELS, "panels")
        threads = {plot_data.thread_count(entry) for entry, _ in plot_data.timed(entries)}
        setting = ", ".join(filter(None, [hardware, *(threads if len(threads) == 1 else ())]))
        yield "throughput", caption, throughput_plot.figure(rates, styles, setting)
    for name, kind in (("speedup", "peer"), ("speedup-dense", "dense")):
        if ratios := plot_data.speedups(entries, kind):
            *most, last = plot_data.rivals(entries, kind)
            rival = f"the best of {', '.join(most)} and {last}" if most else last
            caption = f"Speed-up by format, over {rival}.{_cut(len(ratios), figures.MOST_PANELS, 'panels')}"
            yield name, caption, _speedups(ratios, rival, hardware)
    # The plots with a legend of implementations take only as many as can be told apart.
    series = set(list(styles)[: figures.MOST_SERIES])
    listed = [entry for entry in entries if plot_data.label(entry) in series]
    unlisted = _cut(len(styles), figures.MOST_SERIES, "implementations")
    if panels := plot_data.time_by_batch(listed):
        caption = f"Time against batch.{_cut(len(panels), figures.MOST_PANELS, 'panels')}{unlisted}"
        yield "batch", caption, _time_by_batch(panels, styles)
    if rooflines := plot_data.rooflines(listed):
        caption = "The roofline. A result whose data stays in cache may lie above the slope."
        if any(each.doubtful for each in rooflines.values()):
            caption += " A hollow point was judged by doubtful limits, as the machine's speed was changing."
        if any(not each.sound for each in rooflines.values()):
            caption += " Dashed roofs rest on such limits alone."
        yield "roofline", caption + unlisted, _roofline(rooflines, styles)
    if errors := plot_data.errors(entries):
        yield "error", "Error on Gaussian weights against bits per weight.", _errors(errors)
    if files := plot_data.divergences(entries):
        caption = (
            "Mean KL divergence from the base model against size, with standard errors. "
            "The line follows the best file within each size, "
            "and a hollow point is beaten by a file that is no larger."
        )
        if any(entry.counters.get("kl", math.inf) < plot_data.LEAST_DIVERGENCE for entry in entries):
            caption += f" Files within {plot_data.LEAST_DIVERGENCE:f} nats of the base are left out."
        yield "divergence", caption + _UNNAMED, divergence_plot.by_size(files)
    if choices := plot_data.choices(entries):
        caption = (
            "Mean KL divergence from the base model against size and against speed. "
            "Upright lines are standard errors, and level ones span the middle half of the samples."
        )
        yield "choice", caption + _UNNAMED, divergence_plot.by_size_and_speed(choices)
    if others := [entry for entry, _ in plot_data.timed(entries) if not plot_data.has_own_plots(entry)]:
        caption = f"Every sample, with a bar at the median.{_cut(len(others), _MOST_BARS, 'results')}"
        yield "samples", caption, _samples(others[:_MOST_BARS], styles)


def _cut(count: int, most: int, things: str) -> str:
    return f" The first {most} of {count} {things} are shown." if count > most else ""


def _image(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()


def _speedups(panels: Mapping[str, Mapping[int, Mapping[str, float]]], rival: str, hardware: str) -> Figure:
    figure, plots = figures.panels(panels, 1, 3.4)
    batches = sorted({batch for panel in panels.values() for batch in panel})
    colors = dict(
        zip(batches, matplotlib.colormaps["Blues"](np.linspace(0.95, 0.4, len(batches))[::-1]), strict=True)
    )
    handles = {}
    for title, plot in plots.items():
        formats = list(dict.fromkeys(name for ratios in panels[title].values() for name in ratios))
        width = 0.82 / len(batches)
        for index, batch in enumerate(batches):
            if ratios := panels[title].get(batch):
                places = [formats.index(name) + (index - (len(batches) - 1) / 2) * width for name in ratios]
                bars = handles[f"batch {batch}"] = plot.bar(
                    places, list(ratios.values()), width, color=colors[batch]
                )
                if (count := len(formats) * len(batches)) <= _MOST_LABELS:
                    rotation = 90 * (count > _MOST_LEVEL_LABELS)
                    plot.bar_label(
                        bars, fmt="%.1f", padding=2, fontsize=7 if rotation else 8.5, rotation=rotation
                    )
        plot.axhline(1, color="#d55e00", linewidth=1.2)
        names = list(labels.brief(formats, 8).values())
        plot.set_xticks(range(len(formats)), names, rotation=90 * (len(formats) > _MOST_LEVEL_FORMATS))
        plot.margins(y=0.12)
        margin = 0.55 + max(0, 3 - len(formats)) / 2
        plot.set(ylabel="times as fast", xlim=(-margin, len(formats) - 1 + margin))
        plot.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}×"))
        plot.grid(axis="x", visible=False)
    figures.legend(figure, handles, ", on ".join(filter(None, [f"qbench against {rival}", hardware])))
    return figure


def _time_by_batch(panels: plot_data.Panels, styles: Mapping[str, Mapping[str, str]]) -> Figure:
    figure, plots = figures.panels(panels, 3, 3.8 if len(panels) == 1 else 2.4)
    handles = {}
    for title, plot in plots.items():
        for label, points in panels[title].items():
            (handles[label],) = plot.plot(*zip(*sorted(points), strict=True), markersize=4, **styles[label])
        figures.logarithmic(plot, "x")
        figures.logarithmic(plot, "y", _SECONDS)
        plot.set_xticks(_spaced({batch for points in panels[title].values() for batch, _ in points}))
        plot.set(xlabel="batch", ylabel="time of a call")
    figures.legend(figure, handles)
    return figure


def _spaced(values: Iterable[float]) -> list[float]:
    """Those that leave room for each other's digits on a narrow logarithmic axis."""
    first, *others = sorted(values)
    kept, digit = [first], math.log(max(others, default=first) / first) / 22
    for value in others:
        if math.log(value / kept[-1]) > digit * (1 + len(f"{kept[-1]:g}{value:g}") / 2):
            kept.append(value)
    return kept


def _roofline(panels: Mapping[str, plot_data.Roofline], styles: Mapping[str, Mapping[str, str]]) -> Figure:
    figure, plots = figures.panels(panels, 2, 4.2)
    handles = {}
    for title, plot in plots.items():
        sound, doubtful, limits = panels[title]
        intensities = [x for points in (*sound.values(), *doubtful.values()) for x, _ in points]
        line = {"color": "#333", "linewidth": 1, "linestyle": "-" if sound else "--"}
        bandwidth, peaks = limits["memory"], {"int8": limits["int8"], "float32": limits["float32"]}
        left = min(*intensities, min(peaks.values()) / bandwidth / 2) / 2
        right = max(*intensities, max(peaks.values()) / bandwidth * 2)
        right *= (right / left) ** (0.4 if len(plots) > 1 else 0.17)  # room for the peaks' names
        for name, peak in peaks.items():
            plot.plot([left, peak / bandwidth, right], [left * bandwidth, peak, peak], **line)
            is_above = name == max(peaks, key=peaks.__getitem__)
            look: dict[str, Any] = {"ha": "right", "va": "bottom" if is_above else "top"}
            labels.note(plot, f"{name}: {peak:.0f} GOPS", (right, peak), (0, 2 if is_above else -3), **look)
        ridge = max(peaks.values()) / bandwidth
        labels.note(
            plot, f"memory: {bandwidth:.0f} GB/s", (ridge / 2, ridge / 2 * bandwidth), (-6, 3), ha="right"
        )
        for label in dict.fromkeys([*sound, *doubtful]):
            look = {"s": 24, "alpha": 0.8, "zorder": 3, **styles[label]}
            # Even with no points, so that the legend's marks are all filled.
            handles[label] = plot.scatter(*np.reshape(sound.get(label, []), (-1, 2)).T, **look)
            if label in doubtful:
                plot.scatter(*np.transpose(doubtful[label]), facecolors="none", **look)
        plot.margins(y=0.08)
        figures.logarithmic(plot, "x")
        figures.logarithmic(plot, "y")
        plot.set(xlabel="operations per byte", ylabel="billions of operations a second (GOPS)")
    figures.legend(figure, handles)
    return figure


def _errors(encoders: Mapping[str, Mapping[str, plot_data.Point]]) -> Figure:
    figure, plots = figures.panels([""], 1, 4.2)
    plot, styles, handles = plots[""], figures.styles(encoders), {}
    for index, (encoder, points) in enumerate(encoders.items()):
        look = {"marker": "o+x"[index % 3], "color": styles[encoder]["color"], "s": 30 + 25 * bool(index)}
        handles[encoder] = plot.scatter(*zip(*points.values(), strict=True), zorder=3, **look)
    named = {name: point for points in reversed(list(encoders.values())) for name, point in points.items()}
    figures.logarithmic(plot, "y")
    plot.margins(x=0.08)
    plot.set(xlabel="bits per weight", ylabel="squared error over squared weights (NMSE)")
    if len(handles) > 1:
        figures.legend(figure, handles)
    figure.draw_without_rendering()
    labels.name_points(plot, list(named.items()))
    return figure


def _samples(entries: Sequence[Entry], styles: Mapping[str, Mapping[str, str]]) -> Figure:
    figure, plots = figures.panels([""], 1, 0.6 + 0.22 * len(entries))
    plot = plots[""]
    for row, (entry, median) in enumerate(plot_data.timed(entries)):
        samples = [each for each in entry.timing.samples[:200] if each > 0]  # type: ignore[union-attr]
        plot.plot(
            samples, [row] * len(samples), ".", alpha=0.4, color=styles[plot_data.label(entry)]["color"]
        )
        plot.plot([median], [row], "|", color="black", markersize=11)
    names = [export.printable(entry.name) for entry in entries]
    short = labels.brief(names, _LONGEST_NAME)
    plot.set_yticks(range(len(names)), [short[name] for name in names], fontsize=8)
    plot.set_ylim(len(names) - 0.4, -0.6)
    figures.logarithmic(plot, "x", _SECONDS)
    plot.set(xlabel="time of a call")
    plot.tick_params(axis="x", labeltop=len(names) > _MOST_BARS // 3)
    return figure
