"""Plain-text tables on standard output, and progress on standard error."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

# A row is a line of its own (a string), all the cells, or two cells: a label and a note.
Row = str | Sequence[str]

_GAP = "  "
_WIDEST = 100  # a longer cell sticks out, lest every row be padded to its length


def table(header: Sequence[str], rows: Sequence[Row], width: float = math.inf) -> str:
    """Labels to the left and figures to the right, in ASCII, the same on a terminal and in a pipe.

    The columns move closer together if they would not fit in `width`.
    """
    cells = [header, *(row for row in rows if not isinstance(row, str))]
    full = [row for row in cells if len(row) == len(header)]
    label_width = _width(row[0] for row in cells)
    widths = [_width(column) for column in zip(*full, strict=True)][1:]
    gap = _GAP if label_width + sum(widths) + len(_GAP) * len(widths) <= width else " "

    def line(row: Row) -> str:
        if isinstance(row, str):
            return row
        label, *rest = row
        figures = map(str.rjust, rest, widths) if len(row) == len(header) else rest
        return gap.join([label.ljust(label_width), *figures]).rstrip()

    return "\n".join(map(line, [header, *rows]))


def columns(rows: Sequence[Sequence[str]]) -> str:
    """A table of text, all of it to the left."""
    widths = [_width(column) for column in zip(*rows, strict=True)]
    return "\n".join(_GAP.join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _width(column: Iterable[str]) -> int:
    return max((len(cell) for cell in column if len(cell) <= _WIDEST), default=0)


def figure(value: float) -> str:
    """Three significant digits, or all those before the point, and never an exponent."""
    decimals = 2 - math.floor(math.log10(float(f"{value:.3g}"))) if value > 0 else 0
    return f"{value:.{min(4, max(0, decimals))}f}"


def machine_line(threads: Sequence[int], device: str = "cpu") -> str:
    from qbench_kernels import host
    from qbench_kernels.cpu.trust import trusted_isa

    if device != "cpu":
        from qbench._measure import cuda_clock

        return f"GPU: {cuda_clock.describe(device)}"
    counts = ", ".join(map(str, threads))
    return (
        f"CPU: {host.cpu_model()} ({host.cpu_name()})\n"
        f"Instruction set: {trusted_isa().name}    Threads: {counts}"
    )


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A function that says what is going on: on one line of a terminal, or on a line each in a log.

    Nothing is animated, since a thread that draws would take a core from the benchmark.
    """
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    if not sys.stderr.isatty():
        yield lambda step: print(step, file=sys.stderr, flush=True)
        return
    with Live(
        console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as live:
        yield lambda step: live.update(Text(step, style="dim"), refresh=True)
