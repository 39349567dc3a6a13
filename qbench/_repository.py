"""One repository of the Hugging Face Hub: what the Hub lists now, and what was downloaded before."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from qbench._errors import import_for_models

_PATIENCE = 6  # times as long for the Hub's answer, if there is no download to fall back on


class Repository:
    """Asks the Hub once. If that fails or takes too long, `files` is empty, and `check` raises the cause."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self._hub, self._name, self._revision = import_for_models("huggingface_hub"), name, revision
        constants = import_for_models("huggingface_hub.constants")
        self._folder = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
        seconds = constants.HF_HUB_ETAG_TIMEOUT * (1 if self.snapshots() else _PATIENCE)
        self._error: Exception | None = None
        self.files: list[str] = []
        # The client has no timeout for these requests, and an executor would wait for them at exit.
        answer = Future[tuple[Any, list[str]]]()
        threading.Thread(target=self._ask, args=(answer,), name="qbench-hub", daemon=True).start()
        try:
            self._commit, self.files = answer.result(seconds)
        except Exception as error:  # the client lets its HTTP library's own errors through
            self._error = error if answer.done() else TimeoutError(f"no answer in {seconds} s")

    def _ask(self, answer: Future[tuple[Any, list[str]]]) -> None:
        try:
            commit = self._hub.resolve_revision(self._name, revision=self._revision)
            answer.set_result((commit, sorted(self._hub.list_repo_files(self._name, revision=commit))))
        except Exception as error:
            answer.set_exception(error)

    def check(self) -> None:
        if self._error:
            raise self._error

    def download(self, patterns: list[str]) -> Path:
        self.check()
        return Path(self._hub.snapshot_download(self._name, allow_patterns=patterns, revision=self._commit))

    def snapshots(self) -> list[Path]:
        """The cache's folder for each commit, the latest first. Other branches and tags are other models."""
        found = sorted(self._folder.glob("snapshots/*/"), key=lambda each: -each.stat().st_mtime_ns)
        if self._revision:
            return [each for each in found if each.name == self._revision]
        refs = {ref: ref.read_text().strip() for ref in self._folder.glob("refs/**/*") if ref.is_file()}
        main = refs.get(self._folder / "refs/main")
        older = [each for each in found if each.name not in refs.values()]
        return [each for each in found if each.name == main] + older

    def files_once_listed(self, snapshot: Path) -> list[str]:
        """All that the Hub had at that commit; empty if the client has not kept the list."""
        with contextlib.suppress(import_for_models("huggingface_hub.errors").CachedRepoTreeNotFoundError):
            return [file.path for file in self._hub.get_cached_repo_tree(self._name, revision=snapshot.name)]
        return []


def files_in(snapshot: Path) -> list[str]:
    return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
