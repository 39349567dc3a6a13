"""Fewer threads for a step that repeats, while other processes hold some of the cores.

OpenMP's idle threads spin. Two of them that have to share a core burn each other's time slices at every
step's start and end, which no scheduling within the step can avoid.
"""

from __future__ import annotations

_WINDOW_SECONDS, _WINDOW_STEPS = 0.05, 3  # the system counts other threads' time only at its ticks
_HELD_WINDOWS = 30  # at most, between two trials
_MISSING_CORES = 0.4


class Throttle:
    """If the process got fewer cores than it has threads, it tries that many, and keeps them if they win."""

    def __init__(self, threads: int) -> None:
        self.threads = self._all = threads
        self._window = 0, 0.0, 0.0
        self._seconds_with_all, self._held, self._pause = 0.0, 0, 1

    def record(self, seconds: float, cpu_seconds: float) -> None:
        """One step's time on the clock, and the whole process's on the cores."""
        steps, wall, cpu = self._window
        steps, wall, cpu = self._window = steps + 1, wall + seconds, cpu + cpu_seconds
        if steps < _WINDOW_STEPS or wall < _WINDOW_SECONDS:
            return
        self._window, self._held = (0, 0.0, 0.0), self._held - 1
        if self.threads < self._all:
            if wall / steps > self._seconds_with_all:  # which may be chance, so the pause starts short
                self.threads, self._held = self._all, self._pause
                self._pause = min(2 * self._pause, _HELD_WINDOWS)
            elif self._held <= 0:
                self.threads, self._pause = self._all, 1
        elif self._held <= 0 and cpu / wall < self._all - _MISSING_CORES:
            self.threads = max(1, min(self._all - 1, round(cpu / wall)))
            self._seconds_with_all, self._held = wall / steps, _HELD_WINDOWS
