"""`qbench report`."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from qbench.bench import record, store
from qbench.bench import report as reporting
from qbench.cli import options, recording
from qbench.cli.history import RUN_HELP
from qbench_kernels.files import atomic_write

_NO_MATPLOTLIB = 'plots need matplotlib: pip install ".[plot]" in qbench\'s folder'
_FILE_TYPES = ("png", "svg")


def report(
    references: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help=f"{RUN_HELP} Default: latest.")
    ] = None,
    page: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path(
        "report.html"
    ),
    folder: Annotated[
        Path | None, typer.Option("--plots", metavar="FOLDER", help="Also write each plot there.")
    ] = None,
    plot_format: Annotated[str, typer.Option(metavar="TYPES", help="png, svg or both.")] = "png",
) -> None:
    """Write runs as one self-contained HTML page, with plots."""
    file_types = options.parse_choices(plot_format, "--plot-format", _FILE_TYPES)
    records = [store.load(each) for each in references or ["latest"]]
    record.check_writable(page, records)
    if folder and folder.exists() and not folder.is_dir():
        raise ValueError(f"--plots takes a folder, and {folder} is a file")
    if importlib.util.find_spec("matplotlib"):
        from qbench.bench import plots

        drawn = [plots.draw(each, {"svg", *(file_types if folder else ())}) for each in records]
    elif folder:
        raise ValueError(_NO_MATPLOTLIB)
    else:
        recording.warn(f"the page has only tables, since {_NO_MATPLOTLIB}")
        drawn = [[] for _ in records]
    record.write_text(page, reporting.page(list(zip(records, drawn, strict=True))))
    print(page)
    if not folder:
        return
    folder.mkdir(parents=True, exist_ok=True)
    for number, figures in enumerate(drawn, 1):
        for plot, kind in ((plot, kind) for plot in figures for kind in file_types):
            path = folder / f"{f'{number}-' * (len(drawn) > 1)}{plot.name}.{kind}"
            with atomic_write(path) as file:
                file.write(plot.images[kind])
            print(path)


def check_plot_file(path: Path, inputs: Iterable[record.Record]) -> None:
    """Fail now, rather than after the measuring."""
    if path.suffix[1:].lower() not in _FILE_TYPES:
        raise ValueError(f"--plot takes a name that ends in .png or .svg, unlike {path}")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError(_NO_MATPLOTLIB)
    record.check_writable(path, inputs)


def write_plot_file(path: Path, results: record.Record) -> None:
    """For a kind of run that has a single plot."""
    from qbench.bench import plots

    (plot,) = plots.draw(results, [kind := path.suffix[1:].lower()])
    with atomic_write(path.resolve()) as file:
        file.write(plot.images[kind])


COMMANDS = (report,)
GROUP = "Results"
