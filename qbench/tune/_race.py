"""Checking candidates against a reference, and timing those that pass."""

from __future__ import annotations

import copy
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from qbench import _arrays, timing
from qbench.tune._key import Shape, largest, smallest
from qbench.tune._tuner import TuningError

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
                fault = _difference(_outcome(self.candidates[name], arguments), expected, self.tolerance)
            except Exception as error:
                fault = _describe(error)
            if fault:
                self.skipped.setdefault(name, f"at the shape {shape}: {fault}")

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
    return f"{type(error).__name__}: {error}"


def _outcome(function: Callable[..., Any], arguments: tuple) -> Any:
    """What a function returns, or else what it made of its arguments. Nobody sees another's output."""
    scratch = copy.deepcopy(arguments)
    result = function(*scratch)
    if result is None:
        result = [item for item in scratch if _is_array(item) or isinstance(item, list | dict)]
    return _snapshot(result)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or _arrays.is_torch(value)


def _snapshot(value: Any) -> Any:
    """Nested lists of NumPy copies, since candidates may share a buffer for their results."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = [getattr(value, each.name) for each in dataclasses.fields(value)]
    elif hasattr(value, "dequantize") and not _arrays.is_torch(value):  # a QTensor
        value = value.dequantize()
    if isinstance(value, Mapping):
        return [[np.array(repr(key)), _snapshot(value[key])] for key in sorted(value, key=repr)]
    if isinstance(value, tuple | list):
        is_flat = all(isinstance(item, int | float) for item in value)
        return np.array(value) if is_flat else [_snapshot(item) for item in value]
    return np.array(_arrays.as_numpy(value.cpu()) if _arrays.is_torch(value) else value)


def _difference(found: Any, expected: Any, tolerance: float) -> str:
    """How two snapshots differ; empty if they agree."""
    if isinstance(found, list) or isinstance(expected, list):
        if type(found) is not type(expected) or len(found) != len(expected):
            return "its result has other parts than the reference's"
        faults = (_difference(*pair, tolerance) for pair in zip(found, expected, strict=True))
        return next(filter(None, faults), "")
    if found.shape != expected.shape:
        return f"its result has the shape {found.shape}, and the reference's {expected.shape}"
    differs = (found != expected) & ((found == found) | (expected == expected))  # NaN matches NaN
    if not differs.any():
        return ""
    if expected.dtype.kind in "OSU":
        return "its result differs from the reference's"
    wide = np.complex128 if "c" in (found.dtype.kind, expected.dtype.kind) else np.float64
    exact = expected.astype(wide)
    error = np.abs(found[differs].astype(wide) - exact[differs]).max()
    allowed = tolerance * np.abs(exact[np.isfinite(exact)]).max(initial=0)
    if tolerance and error <= allowed:
        return ""
    return f"its result is off the reference's by {error:.3g}, and {allowed:.3g} is allowed"
