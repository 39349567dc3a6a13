"""The folder of saved runs. A run is saved as it goes, so one that is killed keeps its finished cases."""

from __future__ import annotations

import datetime
import os
import re
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from qbench._measure import machine
from qbench.bench import reading, record
from qbench.bench.record import Entry, Record
from qbench.bench.suggest import unknown

_LATEST = re.compile(r"latest(?:~([0-9]{1,9}))?")
_SAVING_SHARE = 0.2  # of the run's time at most, however large the record grows


def folder() -> Path:
    chosen = os.environ.get("QBENCH_RESULTS_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_data_path("qbench") / "results"


def stored() -> list[Path]:
    """The oldest first: a name starts with the run's time in UTC."""
    return sorted(folder().glob("[0-9]*.json"))


def run_id(path: Path) -> str:
    return path.stem.rpartition("-")[2]


def find(reference: str) -> Path:
    """A file; `latest`, or `latest~1` for the run before; or a stored run's id, or its start."""
    if os.path.exists(reference):  # noqa: PTH110  (Path.exists raises on a name that is too long)
        return Path(reference)
    runs = stored()
    if back := _LATEST.fullmatch(reference):
        if (index := int(back[1] or 0)) >= len(runs):
            raise ValueError(f"there is no {reference}: {folder()} holds {len(runs)} run(s)")
        return runs[-1 - index]
    matches = [path for path in runs if reference and run_id(path).startswith(reference)]
    if len(matches) > 1:
        raise ValueError(f"{reference!r} could be any of the runs {', '.join(map(run_id, matches))}")
    if not matches:
        if re.search(r"[./\\]", reference):
            raise ValueError(f"there is no file {reference}")
        raise ValueError(unknown("file or run", reference, ["latest", *map(run_id, runs)]))
    return matches[0]


def load(reference: str) -> Record:
    return reading.read(find(reference))


class Run:
    """A record that grows. If it cannot be saved, `problem` says why, and the run goes on."""

    def __init__(self, context: Mapping[str, Any], code: Path | None = None, *, save: bool = True) -> None:
        self.id = uuid.uuid4().hex[:8]
        stamp = datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%S.%f")
        self.path = folder().absolute() / f"{stamp}-{self.id}.json" if save else None
        self.problem = ""
        self._context = record.new_context(code) | {"run_id": self.id, "complete": False, **context}
        self._entries: dict[str, Entry] = {}
        self._next_save = 0.0

    @property
    def record(self) -> Record:
        return Record(self._context, list(self._entries.values()), self.id)

    def add(self, entries: Iterable[Entry]) -> None:
        self._entries |= {entry.name: entry for entry in entries}
        if time.monotonic() >= self._next_save:
            self._save()

    def finish(self, *, complete: bool) -> None:
        self._context |= {"complete": complete, "blas": machine.blas()}  # the cases may have loaded more
        self._save()

    def _save(self) -> None:
        if not self.path or not self._entries:
            return
        start, self.problem = time.monotonic(), ""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            text = record.dumps(self.record)
            self._next_save = start + (time.monotonic() - start) / _SAVING_SHARE
            record.write_text(self.path, text)
        except OSError as error:
            self.problem = f"cannot save the run in {self.path.parent}: {error.strerror}"
