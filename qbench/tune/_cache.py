"""The winners: in memory, and on disk as one JSON file for each device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qbench.tune._key import Key, Shape
from qbench_kernels.cache import cache_dir
from qbench_kernels.files import atomic_write

_VERSION = 1
_LOCK_SECONDS = 10

log = logging.getLogger("qbench.tune")

# Whoever remembers a choice files it under this number, which changes whenever the choice might.
generation = 0
_generations = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Winner:
    """The fastest candidate for one key."""

    device: str
    operation: str
    layout: str
    threads: int
    bucket: Shape  # its largest shape
    checksum: str
    name: str
    seconds: dict[str, float]  # the median of each candidate that was timed, the default first
    skipped: dict[str, str]  # why each of the others could not win


Entries = dict[Key, Winner]

_saved: dict[Path, Entries] = {}  # each file, as it was last read
_unsaved: dict[Path, Entries] = {}  # what a file could not take


class _NewerCacheError(OSError):
    """The file is sound, and neither ours to read nor to replace."""


def winners() -> list[Winner]:
    """Every cached winner, of every device."""
    found: Entries = {}
    for path in _paths():
        found |= _load(path) | _unsaved.get(path, {})
    return [found[key] for key in sorted(found)]


def clear() -> int:
    """Forget every winner and probe, in memory and on disk, and return how many winners there were."""
    count = len(winners())
    try:
        for path in _paths():
            if path.exists():
                with _locked(path):
                    path.unlink(missing_ok=True)
        for path in (*_folder().glob("*.corrupt"), *probe_folder().glob("*.json")):
            path.unlink(missing_ok=True)
    finally:
        _saved.clear()
        _unsaved.clear()
        forget_choices()
    return count


def forget_choices() -> None:
    global generation
    generation = next(_generations)


def is_empty() -> bool:
    """A quick answer, which needs no device's name."""
    return not _paths()


def find(key: Key, *, reread: bool = False) -> Winner | None:
    path = _path(key.device)
    entries = None if reread else _saved.get(path)
    return _unsaved.get(path, {}).get(key) or (_load(path) if entries is None else entries).get(key)


def save(winner: Winner) -> None:
    key, path = _key_of(winner), _path(winner.device)
    try:
        # Reading under the lock keeps what other processes have added since our last look.
        with _locked(path):
            entries = _read_or_set_aside(path) | {key: winner}
            document = {"version": _VERSION, "winners": list(map(dataclasses.asdict, entries.values()))}
            with atomic_write(path) as file:
                file.write(json.dumps(document, indent=1).encode())
        _saved[path] = entries
        _unsaved.get(path, {}).pop(key, None)
    except OSError as error:
        log.warning("the tuning cache cannot be written, so this winner lasts for this process: %s", error)
        _unsaved.setdefault(path, {})[key] = winner
    forget_choices()


def probe_folder() -> Path:
    return _within(_folder(), "probes")


def _folder() -> Path:
    return _within(cache_dir(), "tuning")


_within = functools.cache(Path.joinpath)  # each new plan asks, and a path takes microseconds to make


def _path(device: str) -> Path:
    readable = "-".join(re.findall("[a-z0-9]+", device.lower()))[:60]
    return _folder() / f"{readable}-{hashlib.sha256(ascii(device).encode()).hexdigest()[:8]}.json"


def _paths() -> set[Path]:
    folder = _folder()
    paths = {path for path in tuple(_unsaved) if path.parent == folder}
    with contextlib.suppress(OSError):
        paths.update(folder / name for name in os.listdir(folder) if name.endswith(".json"))  # noqa: PTH208
    return paths


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
        yield


def _load(path: Path) -> Entries:
    """A cache that cannot be read never stops a call: it only has no winners."""
    entries: Entries = {}
    try:
        try:
            entries = _read(path)
        except ValueError:
            with _locked(path):  # or we might set aside the sound file that has just replaced it
                entries = _read_or_set_aside(path)
    except OSError as error:
        if path not in _saved:
            log.warning("the tuning cache is not used: %s", error)
    previous, _saved[path] = _saved.get(path, entries), entries
    if previous != entries:
        forget_choices()
    return entries


def _read_or_set_aside(path: Path) -> Entries:
    try:
        return _read(path)
    except ValueError as error:
        aside = path.replace(path.with_suffix(".corrupt"))
        log.warning("the tuning cache is corrupt (%s), and was set aside as %s", error, aside)
        return {}


def _read(path: Path) -> Entries:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > _VERSION:
            raise _NewerCacheError(f"{path} has version {document['version']}, which needs a newer qbench")
        return {_key_of(winner): winner for winner in map(_parse, document["winners"])}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None


def _parse(entry: dict[str, Any]) -> Winner:
    found = dataclasses.replace(Winner(**entry), bucket=tuple(entry["bucket"]))
    texts = (found.device, found.operation, found.layout, found.checksum, *found.skipped.values())
    if not (
        all(isinstance(text, str) for text in texts)
        and all(isinstance(count, int) and count >= 0 for count in (found.threads, *found.bucket))
        and all(math.isfinite(seconds) and seconds >= 0 for seconds in found.seconds.values())
        and found.name in found.seconds
    ):
        raise ValueError("an entry has a value of the wrong kind")
    return found


def _key_of(winner: Winner) -> Key:
    return Key(winner.device, winner.operation, winner.layout, winner.threads, winner.bucket)
