"""Where a long run keeps what it has computed, so that the same command can go on from there."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np

from qbench._terminal import printable
from qbench_kernels.files import atomic_write

VERSION = 1  # of the files, and of the method that fills them
_LONGEST_NAME = 58  # characters, which at four bytes each leave room for the suffix
_ENTRY_COUNT_AT = -12  # from the end of a zip file

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class ResumeCache:
    """Arrays by name, for one set of inputs. Those of other inputs, and damaged ones, count as missing."""

    folder: Path
    inputs: str = f"version {VERSION}"

    def keyed_by(self, *inputs: object) -> ResumeCache:
        """The cache for results that depend on these inputs too. Inputs are compared by their reprs."""
        return ResumeCache(self.folder, _digest(repr((self.inputs, inputs))))

    def load(self, name: str) -> Arrays | None:
        try:
            with self._path(name).open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
                arrays = dict(stored) if stored.zip and _is_whole(file, stored.zip) else {}
        except MemoryError:
            raise
        except Exception:  # what zipfile and NumPy raise depends on which byte is damaged
            return None
        is_ours = str(arrays.pop("inputs", "")) == self.inputs and str(arrays.pop("name", name)) == name
        return arrays if is_ours else None

    def save(self, name: str, arrays: Arrays) -> None:
        with atomic_write(self._path(name)) as file:
            np.savez(file, inputs=self.inputs, name=name, **arrays)  # type: ignore[arg-type]

    def discard(self, name: str) -> None:
        self._path(name).unlink()

    def get_or_compute(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        if (arrays := self.load(name)) is None:
            self.save(name, arrays := compute())
        return arrays

    def _path(self, name: str) -> Path:
        return self.folder / f"{_digest(name)[:16]}.npz"


def _is_whole(file: BinaryIO, archive: zipfile.ZipFile) -> bool:
    """NumPy may stop reading before a checksum, and zipfile skips entries that a damaged length hides."""
    file.seek(_ENTRY_COUNT_AT, os.SEEK_END)
    return int.from_bytes(file.read(2), "little") == len(archive.infolist()) and archive.testzip() is None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


@contextlib.contextmanager
def folder_beside(target: Path, resumes: bool) -> Iterator[Path]:
    """It is removed at the end, unless a run that `resumes` was cut short after it had stored something.

    The system's temporary folder may be too small for a model. The next run removes what a killed one leaves.
    """
    folder = target.with_name(f"{target.name[-_LONGEST_NAME:]}.qbench-{'resume' if resumes else 'scratch'}")
    folder.mkdir(exist_ok=True)
    try:
        held = filelock.FileLock(folder / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is working in {folder}") from None
    try:
        with held:
            yield folder
        resumes = False
    finally:
        if resumes and any(folder.glob("*.npz")):
            print(printable(f"The same command goes on from what is in {folder}."), file=sys.stderr)
        else:
            shutil.rmtree(folder, ignore_errors=True)
