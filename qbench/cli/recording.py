"""What every measuring command does with its results: store, export and upload them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from qbench.bench import export, record, store
from qbench.bench import upload as uploading
from qbench.bench.record import Record
from qbench.cli import options

TOKEN_VARIABLE = "QBENCH_UPLOAD_TOKEN"

NoSave = Annotated[bool, typer.Option("--no-save", help="Keep this run out of the history.")]


@dataclass
class Conditions:
    cold: Annotated[bool, typer.Option("--cold", help="Flush the caches before every call.")] = False
    callers: Annotated[
        int, typer.Option(min=1, metavar="N", help="Threads that call at once, each with its own inputs.")
    ] = 1
    memory: Annotated[bool, typer.Option("--memory", help="Also measure a call's peak memory.")] = False
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Time only implementations with this in their name."),
    ] = None

    def settings(self) -> dict[str, Any]:
        only = options.parse_list(self.only)
        return {"cold": self.cold, "callers": self.callers, "memory": self.memory, "only": only}


@dataclass
class Outputs:
    """Checked as it is made, before any measuring."""

    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the raw samples, in Google Benchmark's format.")
    ] = None
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results as CSV.")] = None
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Markdown table.")] = None
    upload: Annotated[str | None, typer.Option(metavar="URL", help="Post the record there.")] = None
    token: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help=f"The upload's bearer token. Default: ${TOKEN_VARIABLE}."),
    ] = None
    upload_timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For each attempt.")] = 10.0

    def __post_init__(self) -> None:
        writers = ((self.json, record.dumps), (self.csv, export.csv_text), (self.markdown, export.markdown))
        # Absolute, since a benchmark may change the working directory.
        self._files = [(path.absolute(), render) for path, render in writers if path]
        self.check()
        if len({path.resolve() for path, _ in self._files}) < len(self._files):
            raise ValueError("--json, --csv and --markdown need different files")
        self._target = None
        if self.upload is not None:
            token = os.environ.get(TOKEN_VARIABLE, "") if self.token is None else self.token
            self._target = uploading.Target(self.upload, token.strip(), self.upload_timeout)

    def check(self, *inputs: Record) -> None:
        for path, _ in self._files:
            record.check_writable(path, inputs)

    def write(self, results: Record) -> None:
        for path, render in self._files:
            record.write_text(path, render(results))

    def send(self, results: Record) -> None:
        if self._target:
            uploading.post(self._target, record.dumps(results))
            print(f"Uploaded to {self._target.server}", file=sys.stderr)


@contextlib.contextmanager
def recorded(title: str, outputs: Outputs, *, save: bool, code: Path | None = None) -> Iterator[store.Run]:
    """A run to add entries to. However it ends, the finished ones are saved; only a whole one is uploaded."""
    # A failed upload must leave a local copy.
    keep = save or (outputs.upload is not None and not outputs.json)
    run, complete = store.Run({"title": title}, code, save=keep), False
    try:
        yield run
        complete = True
    finally:
        run.finish(complete=complete)
        if run.problem:
            warn(run.problem)
        elif run.path and run.record.entries:
            state = "Saved" if complete else "Interrupted. The finished cases are saved"
            print(f"{state} as run {run.id}", file=sys.stderr)
        if run.record.entries:
            outputs.write(run.record)
    outputs.send(run.record)


def warn(message: str) -> None:
    print(f"Warning: {export.printable(message)}", file=sys.stderr)
