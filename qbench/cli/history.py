"""`qbench history` and `qbench show`."""

from __future__ import annotations

from typing import Annotated

import typer

from qbench.bench import export, reading, store
from qbench.cli import options, output, recording, run

RUN_HELP = "A results file, a stored run's id, latest, or latest~N."


def history(
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="The newest N runs; 0 for all.")] = 20,
) -> None:
    """List the stored runs, the newest first."""
    paths = store.stored()[::-1]
    lines = [("run", "date", "commit", "results", "benchmarks")]
    for path in paths[: limit or None]:
        try:
            found = reading.read(path)
        except ValueError as error:
            recording.warn(str(error))
            continue
        context, failed = found.context, sum(entry.failed for entry in found.entries)
        commit = str(context.get("git_commit", "-"))[:7] + "+" * bool(context.get("git_dirty"))
        count = f"{sum(bool(entry.timing) for entry in found.entries)}" + f", {failed} failed" * bool(failed)
        title = str(context.get("title", "")) + " (interrupted)" * (context.get("complete") is False)
        date = str(context.get("date", ""))[:19].replace("T", " ")
        lines.append((store.run_id(path), date, commit, count, title))
    if lines[1:]:
        print(output.columns([[export.printable(cell) for cell in line] for line in lines]), end="\n\n")
    print(f"{len(paths)} run(s) in {store.folder()}")


@options.with_groups
def show(
    outputs: recording.Outputs,
    reference: Annotated[str, typer.Argument(metavar="[RUN]", help=RUN_HELP)] = "latest",
) -> None:
    """Show a run again, export it, or upload it."""
    found = store.load(reference)
    outputs.check(found)
    print(run.render(found.entries), flush=True)
    outputs.write(found)
    outputs.send(found)


COMMANDS = (history, show)
GROUP = "Results"
