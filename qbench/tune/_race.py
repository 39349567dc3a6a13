"""Checking candidates against a reference, and timing those that pass."""

from __future__ import annotations

import copy
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from qbench import _arrays
from qbench._measure import comparison, timing
from qbench.tune._errors import TuningError
from qbench.tune._key import Shape, largest, smallest

_SAMPLE_SECONDS = 0.004
# The longer a candidate has had to show one good sample, the closer to the best it must have come.
_DROP_FACTORS = {2: 1.5, 4: 1.15}  # by rounds


class _CandidateError(Exception):
    """Its arguments are the candidate's name and the reason."""


@dataclasses.dataclass
class Race:
    candidates: Mapping[str, Callable[..., Any]]
    inputs: Callable[[Shape], tuple]
    reference: Callable[..., Any]
    tolerance: float
    seconds: float
    clock: timing.Clock
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)

    def run(self, shape: Shape) -> tuple[str, dict[str, float]] | None:
        """The winner and everyone's median, or None if all were skipped."""
        self._check(self.candidates, shape)
        while live := [name for name in self.candidates if name not in self.skipped]:
            try:
                timings = self._time(live, shape)
            except _CandidateError as error:
                self.skipped[error.args[0]] = error.args[1]
                continue
            best = min(live, key=lambda name: (-len(timings[name].samples), timings[name].median))
            for edge in sorted({smallest(shape), largest(shape)} - {shape}):
                self._check([best], edge)
            # If it fails there, the race is run again: it may have had its rivals dropped.
            if best not in self.skipped:
                return best, {name: _median_beside(found, timings[best]) for name, found in timings.items()}
        return None

    def _arguments(self, shape: Shape) -> tuple:
        try:
            arguments = self.inputs(shape)
        except Exception as error:
            error.add_note(f"The tuner asked for inputs of the shape {shape}; it tries a bucket's ends too.")
            raise
        if not isinstance(arguments, tuple):
            raise TypeError(f"inputs must return a tuple of arguments, not {type(arguments).__name__}")
        return arguments

    def _check(self, names: Iterable[str], shape: Shape) -> None:
        arguments = self._arguments(shape)
        try:
            expected = _outcome(self.reference, arguments)
        except Exception as error:
            raise TuningError(
                f"nothing can be checked, since the reference (by default the first candidate) fails "
                f"at the shape {shape}: {_describe(error)}"
            ) from error
        for name in names:
            try:
                found = _outcome(self.candidates[name], arguments)
                comparison.check(found, expected, self.tolerance, metric=comparison.PEAK_ERROR)
            except Exception as error:
                self.skipped.setdefault(name, f"at the shape {shape}: {_describe(error)}")

    def _time(self, names: list[str], shape: Shape) -> dict[str, timing.Timing]:
        arguments = copy.deepcopy(self._arguments(shape))

        def call(name: str) -> None:
            try:
                self.candidates[name](*arguments)
            except Exception as error:
                raise _CandidateError(name, f"while it was timed: {_describe(error)}") from None

        timing.wait_for_idle_threads()  # the reference may have left a pool spinning
        return timing.measure(
            {name: functools.partial(call, name) for name in names},
            seconds=self.seconds,
            sample_seconds=min(_SAMPLE_SECONDS, self.seconds / 5),
            drop=_finished,
            clock=self.clock,
        )


def _finished(timings: Mapping[str, timing.Timing]) -> list[str]:
    """The clearly slow candidates, and with them the last one, if it would go on alone."""
    # The upper median, or else one lucky sample of two could put out the real winner.
    best = min(statistics.median_high(found.samples) for found in timings.values())
    slow = [
        name
        for name, found in timings.items()
        if any(len(found.samples) >= n and min(found.samples) > f * best for n, f in _DROP_FACTORS.items())
    ]
    return list(timings) if slow and len(slow) == len(timings) - 1 else slow


def _median_beside(found: timing.Timing, winner: timing.Timing) -> float:
    """A dropped candidate missed the later rounds, so its median follows the winner's drift over those."""
    early = statistics.median(winner.samples[: len(found.samples)])
    return found.median * (winner.median / early if early else 1)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, comparison.Mismatch) else f"{type(error).__name__}: {error}"


def _outcome(function: Callable[..., Any], arguments: tuple) -> comparison.Snapshot:
    """What a function returns, or else what it made of its arguments. Nobody sees another's output."""
    scratch = copy.deepcopy(arguments)
    result = function(*scratch)
    if result is None:
        result = [item for item in scratch if _is_array(item) or isinstance(item, list | dict)]
    return comparison.snapshot(result)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or _arrays.is_torch(value)
