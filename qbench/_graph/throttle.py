"""Fewer threads for a model's steps, while other processes hold some of the cores.

OpenMP's idle threads spin. Two of them that have to share a core burn each other's time slices at every
step's start and end, which no scheduling within the step can avoid.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable

_WINDOW_SECONDS, _WINDOW_STEPS = 0.05, 3  # the system counts other threads' time only at its ticks
_LONGEST_HOLD = 1.5  # seconds of steps, between two trials
_MISSING_CORES = 0.4

_Steps = list[tuple[Hashable, float]]  # each one's kind and seconds


class Throttle:
    """If the process got fewer cores than it has threads, it tries that many, and keeps them if they win."""

    def __init__(self, threads: int) -> None:
        self.threads = self._all = threads
        self._window: _Steps = []
        self._seconds_with_all: dict[Hashable, float] = {}
        self._wall, self._cpu, self._held = 0.0, 0.0, 0.0
        # How long all threads, and fewer, are next kept. Each starts short, since one window may be chance.
        self._pause = self._stay = _WINDOW_SECONDS

    def record(self, kind: Hashable, seconds: float, cpu_seconds: float) -> None:
        """One step's time on the clock, and the process's on the cores. Steps of a kind do equal work."""
        self._window.append((kind, seconds))
        steps, wall, cpu = self._window, self._wall + seconds, self._cpu + cpu_seconds
        if len(steps) < _WINDOW_STEPS or wall < _WINDOW_SECONDS:
            self._wall, self._cpu = wall, cpu
            return
        self._window, self._wall, self._cpu, self._held = [], 0.0, 0.0, self._held - wall
        if self.threads < self._all:
            if self._seconds_saved(steps) <= 0:
                self.threads, self._held, self._stay = self._all, self._pause, _WINDOW_SECONDS
                self._pause = min(2 * self._pause, _LONGEST_HOLD)
            elif self._held <= 0:
                self.threads, self._pause = self._all, _WINDOW_SECONDS
        elif cpu / wall >= self._all - _MISSING_CORES:
            self._stay = _WINDOW_SECONDS
        elif self._held <= 0:
            self.threads = max(1, min(self._all - 1, round(cpu / wall)))
            self._stay = self._held = min(4 * self._stay, _LONGEST_HOLD)
            self._seconds_with_all = _means(steps)

    def _seconds_saved(self, steps: _Steps) -> float:
        return sum(self._seconds_with_all.get(kind, seconds) - seconds for kind, seconds in steps)


def _means(steps: _Steps) -> dict[Hashable, float]:
    times: dict[Hashable, list[float]] = {}
    for kind, seconds in steps:
        times.setdefault(kind, []).append(seconds)
    return {kind: sum(each) / len(each) for kind, each in times.items()}


@functools.cache
def shared(threads: int) -> Throttle:
    """One for all steps of all models. OpenMP ends threads when a team shrinks, and starts new ones when it
    grows, so steps that take turns must agree on a count."""
    return Throttle(threads)
