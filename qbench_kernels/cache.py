"""The disk cache of compiled code. An entry that is damaged, foreign or stale reads as absent."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import sys
from pathlib import Path

import llvmlite
import platformdirs

from qbench_kernels import host
from qbench_kernels.files import atomic_write

_FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parent
_CHECKSUM_BYTES = 32


def cache_dir() -> Path:
    return _expanded(os.environ.get("QBENCH_CACHE_DIR") or platformdirs.user_cache_dir("qbench"))


@functools.cache  # each new plan asks
def _expanded(folder: str) -> Path:
    return Path(folder).expanduser()


@functools.cache
def source_digest(folder: Path) -> str:
    """A checksum of the code that can shape a kernel in `folder`: its own, and the shared modules."""
    if folder == _PACKAGE:
        shared, files = "", folder.glob("*.py")
    else:
        shared, files = source_digest(_PACKAGE), folder.rglob("*.py")
    return hashlib.sha256(b"\0".join([shared.encode(), *map(Path.read_bytes, sorted(files))])).hexdigest()


def load(key: str) -> bytes | None:
    path = _path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_CHECKSUM_BYTES:]
    return payload if stored[:_CHECKSUM_BYTES] == _checksum(path, payload) else None


def save(key: str, payload: bytes) -> None:
    path = _path(key)
    # A cache that cannot be written only costs the next process its compile time.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(_checksum(path, payload) + payload)


def _path(key: str) -> Path:
    machine = (platform.machine(), host.cpu_name(), sorted(host.cpu_features()))
    identity = repr((key, machine, llvmlite.__version__, sys.implementation.cache_tag))
    return cache_dir() / f"kernels-v{_FORMAT_VERSION}" / hashlib.sha256(identity.encode()).hexdigest()[:40]


def _checksum(path: Path, payload: bytes) -> bytes:
    # The name is in the checksum, so that an entry copied over another one is refused too.
    return hashlib.sha256(path.name.encode() + payload).digest()
