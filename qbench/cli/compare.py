"""`qbench compare`."""

from __future__ import annotations

import re
import statistics
import sys
from pathlib import Path
from typing import Annotated

import typer

from qbench.bench import compare as comparing
from qbench.bench import export, gate, record, store
from qbench.cli import output, recording
from qbench.cli.history import RUN_HELP


def compare(
    before: Annotated[str, typer.Argument(metavar="A", help=RUN_HELP)],
    after: Annotated[str, typer.Argument(metavar="B", help="The same, for the run to judge.")],
    fail_above: Annotated[
        str | None,
        typer.Option(metavar="5%", help="Exit with 1 unless every case is no slower than this, noise aside."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also exit with 1 if B lacks a case of A.")
    ] = False,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Markdown table.")] = None,
) -> None:
    """Compare two runs: is B faster or slower than A, and is that more than noise?"""
    threshold = None if fail_above is None else _parse_share(fail_above)
    records = store.load(before), store.load(after)
    if markdown:
        record.check_writable(markdown, records)
    found = comparing.compare(*records)
    verdict = gate.judge(*records, found, threshold=threshold, strict=strict)
    header, rows = comparing.table(found, verdict.marks)
    if rows:
        print(output.table(header, [[export.printable(cell) for cell in row] for row in rows]))
        print("\nB/A: ratio of times. p: Mann-Whitney, with Holm's correction for the number of cases.")
    if len(rows) > 1:
        print(f"Geometric mean of B/A: {statistics.geometric_mean(c.ratio for c in found.changes):.3f}")
    if round(verdict.scatter, 3):
        print(f"The ratios scatter, so the gate allows a case {verdict.scatter:.1%} beyond its limit.")
    failures = [f"{entry.name}: {entry.message}" for entry in found.broken]
    lists = {
        "Timed only in A": found.only_before,
        "Timed only in B": found.only_after,
        "Failed in B": failures,
    }
    for title, names in lists.items():
        if names:
            print(f"\n{title}:", *map(export.printable, names), sep="\n  ")
    sys.stdout.flush()
    for warning in found.warnings:
        recording.warn(warning)
    if markdown:
        record.write_text(markdown, export.markdown_table(header, rows))
    if not rows and not failures:
        raise ValueError(f"{before} and {after} have no timed case in common")
    if verdict.reasons:
        print("The gate fails:", *map(export.printable, verdict.reasons), sep="\n  ", file=sys.stderr)
        raise typer.Exit(1)


def _parse_share(text: str) -> float:
    # A bare 0.05 or 5 could each mean either, and a gate that is off by a hundred times is no gate.
    if not (number := re.fullmatch(r"\s*([0-9]{1,9}\.?[0-9]*|\.[0-9]+)\s*%\s*|0", text)):
        raise ValueError(f"--fail-above takes a percentage with its sign, as in 5%; got {text!r}")
    return float(number[1] or 0) / 100


COMMANDS = (compare,)
GROUP = "Results"
