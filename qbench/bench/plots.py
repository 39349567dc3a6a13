"""The report's plots. Importing this needs matplotlib."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from qbench.bench import divergence_plot, export, figures, plot_data, throughput_plot
from qbench.bench.record import Entry, Record

_MOST_BARS = 60
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with dollar signs is only a name
    "svg.hashsalt": "qbench",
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
    entries = record.entries
    styles = figures.styles(plot_data.label(entry) for entry, _ in plot_data.timed(entries))
    machine = [record.context.get(key) for key in ("cpu", "instruction_set")]
    on_cpu = all(entry.parameters.get("device", "cpu") == "cpu" for entry in entries)
    hardware = export.printable(", ".join(map(str, filter(None, machine)))) if on_cpu else ""
    if rates := plot_data.token_rates(entries):
        caption = "Tokens a second. A line spans the middle half of the samples."
        caption += _cut(len(rates), figures.MOST_PANELS)
        threads = {plot_data.thread_count(entry) for entry, _ in plot_data.timed(entries)}
        setting = ", ".join(filter(None, [hardware, *(threads if len(threads) == 1 else ())]))
        yield "throughput", caption, throughput_plot.figure(rates, styles, setting)
    for name, kind in (("speedup", "peer"), ("speedup-dense", "dense")):
        if ratios := plot_data.speedups(entries, kind):
            *most, last = plot_data.rivals(entries, kind)
            rival = f"the best of {', '.join(most)} and {last}" if most else last
            yield name, f"Speed-up by format, over {rival}.", _speedups(ratios, rival, hardware)
    if panels := plot_data.time_by_batch(entries):
        yield (
            "batch",
            f"Time against batch.{_cut(len(panels), figures.MOST_PANELS)}",
            _time_by_batch(panels, styles),
        )
    if rooflines := plot_data.rooflines(entries):
        caption = "The roofline. A result whose data stays in cache may lie above the slope."
        if any(each.doubtful for each in rooflines.values()):
            caption += " A hollow point was judged by doubtful limits, as the machine's speed was changing."
        if any(not each.sound for each in rooflines.values()):
            caption += " Dashed roofs rest on such limits alone."
        yield "roofline", caption, _roofline(rooflines, styles)
    if errors := plot_data.errors(entries):
        yield "error", "Error on Gaussian weights against bits per weight.", _errors(errors)
    if files := plot_data.divergences(entries):
        caption = (
            "Mean KL divergence from the base model against size, with standard errors. "
            "The line follows the best file within each size, and a grey file is beaten by one no larger."
        )
        if any(entry.counters.get("kl", math.inf) < plot_data.LEAST_DIVERGENCE for entry in entries):
            caption += f" Files within {plot_data.LEAST_DIVERGENCE:f} nats of the base are left out."
        yield "divergence", caption, divergence_plot.figure(files)
    if others := [entry for entry, _ in plot_data.timed(entries) if not plot_data.has_own_plots(entry)]:
        caption = f"Every sample, with a bar at the median.{_cut(len(others), _MOST_BARS)}"
        yield "samples", caption, _samples(others[:_MOST_BARS], styles)


def _cut(count: int, most: int) -> str:
    return f" The first {most} of {count} are shown." if count > most else ""


def _image(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()


def _speedups(panels: Mapping[str, Mapping[int, Mapping[str, float]]], rival: str, hardware: str) -> Figure:
    figure, plots = figures.panels(panels, 1, 3.6)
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
                if (count := len(formats) * len(batches)) <= 64:
                    plot.bar_label(bars, fmt="%.1f", padding=1, fontsize=6.5 if count > 30 else 9)
        plot.axhline(1, color="#d55e00", linewidth=1.2)
        plot.set_xticks(range(len(formats)), formats, rotation=45 * (len(formats) > 14))
        margin = 0.55 + max(0, 3 - len(formats)) / 2
        plot.set(ylabel="times as fast", xlim=(-margin, len(formats) - 1 + margin))
        plot.set_title(", ".join(filter(None, [title, hardware])))
        plot.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}×"))
        plot.grid(axis="x", visible=False)
    figure.suptitle(f"qbench against {rival}", fontweight="bold")
    figures.legend(figure, handles)
    return figure


def _time_by_batch(panels: plot_data.Panels, styles: Mapping[str, Mapping[str, str]]) -> Figure:
    figure, plots = figures.panels(panels, 3 if len(panels) < 10 else 4, 3.8 if len(panels) == 1 else 2.4)
    handles = {}
    for title, plot in plots.items():
        for label, points in panels[title].items():
            (handles[label],) = plot.plot(*zip(*sorted(points), strict=True), markersize=4, **styles[label])
        figures.logarithmic(plot, "xy")
        batches = sorted({batch for points in panels[title].values() for batch, _ in points})
        plot.set_xticks(batches[:: math.ceil(len(batches) / 8)])
        plot.set_xticks([], minor=True)
        plot.set(xlabel="batch", ylabel="ms")
    figures.legend(figure, handles)
    return figure


def _roofline(panels: Mapping[str, plot_data.Roofline], styles: Mapping[str, Mapping[str, str]]) -> Figure:
    figure, plots = figures.panels(panels, 2, 4.2)
    handles = {}
    for title, plot in plots.items():
        sound, doubtful, limits = panels[title]
        intensities = [x for points in (*sound.values(), *doubtful.values()) for x, _ in points]
        line = {"color": "#333", "linewidth": 1, "linestyle": "-" if sound else "--"}
        bandwidth, peaks = limits["memory"], {"int8": limits["int8"], "float32": limits["float32"]}
        left = min(*intensities, min(peaks.values()) / bandwidth / 2) / 2
        right = max(*intensities, max(peaks.values()) / bandwidth * 2) * 3
        for name, peak in peaks.items():
            plot.plot([left, peak / bandwidth, right], [left * bandwidth, peak, peak], **line)
            figures.note(plot, f"{name}: {peak:.0f} GOPS", (right, peak), (0, 3), ha="right")
        figures.note(
            plot, f"memory: {bandwidth:.0f} GB/s", (left * 3, left * 3 * bandwidth), (-4, 4), ha="right"
        )
        for label in dict.fromkeys([*sound, *doubtful]):
            look: dict[str, Any] = {"s": 24, "alpha": 0.8, "zorder": 3, **styles[label]}
            # Even with no points, so that the legend's marks are all filled.
            handles[label] = plot.scatter(*np.reshape(sound.get(label, []), (-1, 2)).T, **look)
            if label in doubtful:
                plot.scatter(*np.transpose(doubtful[label]), facecolors="none", **look)
        figures.logarithmic(plot, "xy")
        plot.set(xlabel="operations per byte", ylabel="GOPS")
    figures.legend(figure, handles)
    return figure


def _errors(encoders: Mapping[str, Mapping[str, plot_data.Point]]) -> Figure:
    figure, plots = figures.panels([""], 1, 4.2)
    plot, styles, handles = plots[""], figures.styles(encoders), {}
    for index, (encoder, points) in enumerate(encoders.items()):
        look = {"marker": "o+x"[index % 3], "color": styles[encoder]["color"], "s": 30 + 25 * bool(index)}
        handles[encoder] = plot.scatter(*zip(*points.values(), strict=True), zorder=3, **look)
    named = {name: point for points in reversed(list(encoders.values())) for name, point in points.items()}
    # Formats of about one size lie close together, so their names spread out.
    for bits, group in itertools.groupby(sorted(named, key=named.__getitem__), lambda name: named[name][0]):
        names, side = list(group), -1 if bits % 0.5 == 0.25 else 1
        for turn, name in enumerate(names):
            rise = 6 * turn - 3 * len(names)
            figures.note(plot, name, named[name], (7 * side, rise), ha="left" if side > 0 else "right")
    figures.logarithmic(plot, "y")
    plot.margins(x=0.08)
    plot.set(xlabel="bits per weight", ylabel="NMSE of the weights")
    if len(handles) > 1:
        figures.legend(figure, handles)
    return figure


def _samples(entries: Sequence[Entry], styles: Mapping[str, Mapping[str, str]]) -> Figure:
    figure, plots = figures.panels([""], 1, 0.3 + 0.24 * len(entries))
    plot = plots[""]
    for row, (entry, median) in enumerate(plot_data.timed(entries)):
        samples = [each for each in entry.timing.samples[:200] if each > 0]  # type: ignore[union-attr]
        plot.plot(
            samples, [row] * len(samples), ".", alpha=0.4, color=styles[plot_data.label(entry)]["color"]
        )
        plot.plot([median], [row], "|", color="black", markersize=11)
    names = [export.printable(entry.name) for entry in entries]
    plot.set_yticks(
        range(len(names)), [f"{n[:24]}...{n[-33:]}" if len(n) > 60 else n for n in names], fontsize=8
    )
    plot.set_ylim(len(names) - 0.4, -0.6)
    figures.logarithmic(plot, "x")
    low, high = plot.get_xlim()
    plot.set_xlim(low / 1.6, high * 1.6)  # wide enough for a tick
    plot.xaxis.set_major_formatter(ticker.FuncFormatter(lambda seconds, _: export.duration(seconds)))
    return figure
