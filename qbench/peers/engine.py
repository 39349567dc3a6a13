"""What an implementation of whole models must offer to be timed beside the others."""

from __future__ import annotations

import abc
import tempfile
from typing import Any, BinaryIO, NamedTuple

import numpy as np


class Failure(Exception):
    """An engine has raised an error, or its process has ended."""


class Outcome(NamedTuple):
    result: Any
    seconds: float
    peak_bytes: int


class Engine(abc.ABC):
    """One model on so many threads. Token ids are (sequences, tokens). Anything may raise Unavailable."""

    @abc.abstractmethod
    def fill(self, context: np.ndarray, room: int) -> None:
        """Read the tokens that `rewind` goes back to, and make room for so many more in each sequence."""

    @abc.abstractmethod
    def rewind(self) -> None: ...

    @abc.abstractmethod
    def run(self, ids: np.ndarray, steps: int) -> object:
        """Read `ids` in the first step, and in each further step the likeliest next token."""

    @abc.abstractmethod
    def outputs(self, ids: np.ndarray, length: int) -> np.ndarray:
        """Each sequence's last logits after `ids`, or an embedder's last hidden state.

        The last `length` tokens get a step of their own, so that it is of the kind that is timed.
        """


class SnapshotEngine(Engine):
    """Its cache changes in place. `run` gives the outputs if it takes a single step."""

    def __init__(self) -> None:
        self._context = np.empty((1, 0), np.int64)
        self._snapshot = tempfile.TemporaryFile()  # noqa: SIM115  (in memory, it would count as the engine's)

    def fill(self, context: np.ndarray, room: int) -> None:
        self._context = context
        self._reserve(len(context), context.shape[1] + room)
        self._snapshot.seek(0)
        self._snapshot.truncate()
        if context.shape[1] > 1:
            self._clear()
            self.run(context[:, :-1], 1)
            self._save(self._snapshot)

    def rewind(self) -> None:
        """From a snapshot, since neither a recurrent state nor a sliding window can be cropped.

        The last token is read anew, so that what an engine does once for a restored cache is not timed.
        """
        self._clear()
        if self._context.shape[1] > 1:
            self._snapshot.seek(0)
            self._restore(self._snapshot)
        if self._context.shape[1]:
            self.run(self._context[:, -1:], 1)

    def outputs(self, ids: np.ndarray, length: int) -> np.ndarray:
        if ids.shape[1] > length:
            self.run(ids[:, :-length], 1)
        return np.asarray(self.run(ids[:, -length:], 1))

    @abc.abstractmethod
    def _reserve(self, sequences: int, length: int) -> None: ...

    @abc.abstractmethod
    def _clear(self) -> None: ...

    @abc.abstractmethod
    def _save(self, file: BinaryIO) -> None: ...

    @abc.abstractmethod
    def _restore(self, file: BinaryIO) -> None: ...
