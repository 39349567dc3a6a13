"""Calls that advance side by side and meet at common points, so that none needs to know the others' code.

Each has a thread, since only a stack can pause a model's forward, and since torch keeps its modes by thread.
Only one runs at a time, and in a fixed order.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any


class _Cancelled(BaseException):
    """Unwinds a call that is needed no further. No `except Exception` in it stops that."""


class Runner(threading.Thread):
    """`waits_at` is None unless it is paused, and `brings` is what it gave to `pause`."""

    def __init__(self, call: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self.waits_at: int | None = None
        self.brings: Any = None
        self._call, self._cancelled = call, False
        self._error: BaseException | None = None
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)

    def run(self) -> None:
        try:
            self._wait()
            self._call()
        except _Cancelled:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._paused.release()

    def pause(self, point: int, brings: Any) -> None:
        self.waits_at, self.brings = point, brings
        self._paused.release()
        self._wait()

    def _wait(self) -> None:
        if not self._cancelled:
            self._go.acquire()
        self.waits_at = self.brings = None
        if self._cancelled:
            raise _Cancelled

    def advance(self) -> None:
        self._go.release()
        self._paused.acquire()
        if self._error:
            raise self._error

    def cancel(self) -> None:
        self._cancelled = True
        self._go.release()
        if self.ident:
            self.join()


def meetings(runners: Sequence[Runner]) -> Generator[int, None, None]:
    """Yields the lowest point that any waits at, whenever all have paused or ended. Those there then go on.

    Closing the iterator unwinds them all.
    """
    try:
        for runner in runners:
            runner.start()
            runner.advance()
        while points := [runner.waits_at for runner in runners if runner.waits_at is not None]:
            yield (point := min(points))
            for runner in runners:
                if runner.waits_at == point:
                    runner.advance()
    finally:
        for runner in runners:
            runner.cancel()
