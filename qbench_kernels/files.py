"""Writing a file so that it is never seen half written."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only once it is complete."""
    with _partial_file(path) as file:
        partial = Path(file.name)
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            partial.replace(path)
        finally:
            with contextlib.suppress(OSError):
                file.close()
            with contextlib.suppress(OSError):
                partial.unlink()


def remove_abandoned(path: Path) -> None:
    """Delete what killed processes wrote towards `path`. A writer that is alive holds a lock on its file."""
    for partial in path.parent.glob(f"{_prefix(path)}*.partial"):
        with contextlib.suppress(OSError):
            if sys.platform == "win32":  # which cannot delete an open file
                partial.unlink()
                continue
            with partial.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


def _prefix(path: Path) -> str:
    return f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}-"  # the name itself may be too long


def _partial_file(path: Path) -> BinaryIO:
    while True:
        partial = path.with_name(f"{_prefix(path)}{uuid.uuid4().hex}.partial")
        file = partial.open("xb")
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # a file system without locks refuses the sweeper's too
                fcntl.flock(file, fcntl.LOCK_EX)
        if partial.exists():  # or it was swept away before it was locked
            return file
        file.close()
