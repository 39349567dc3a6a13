"""Calls from any threads, in shared steps.

There is no thread of its own. A caller that waits runs the steps for everyone, unless another does already,
and hands that over once it has what it waited for.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Generator

from qbench._decoding.answer import Completion
from qbench._decoding.batch import Batch
from qbench._decoding.call import Call
from qbench._decoding.drafts import Drafter
from qbench._decoding.runner import Runner
from qbench._terminal import progress_bar
from qbench_kernels.locks import lock_of


class Scheduler:
    def __init__(
        self, runner: Runner, drafter: Drafter | None = None, controls: Collection[int] = ()
    ) -> None:
        """`controls` are the special tokens."""
        self.batch = Batch(runner, drafter, controls)
        self._calls: dict[Call, int] = {}  # each with the process that waits for it
        self._torn: list[Call] = []  # whose answers a step is changing, or was interrupted in changing
        self._stepper: tuple[int, int] | None = None  # the process and the thread that are within a step

    def complete(self, call: Call) -> list[Completion]:
        with self._open(call), progress_bar(len(call.requests), " prompts") as show:

            def is_ready() -> bool:
                show(len(call.completions))
                return False

            self._wait(call, is_ready)
        return [call.completions[number] for number in range(len(call.requests))]

    def stream(self, call: Call) -> Generator[str, None, Completion]:
        """For a call with one request."""
        given = 0
        with self._open(call):
            while True:
                self._wait(call, lambda: len(call.pieces) > given)  # noqa: B023
                if len(call.pieces) == given:
                    return call.completions[0]
                yield call.pieces[given]
                given += 1

    @contextlib.contextmanager
    def _open(self, call: Call) -> Generator[None, None, None]:
        longest = max((len(each.ids) for each in call.requests), default=0)
        self.batch.runner.cache.check_room([longest], self.batch.budget.used)
        try:
            yield
        finally:
            call.is_closed = True
            # The garbage collector may close a stream in the middle of a step, whose next one then sweeps.
            if self._stepper != (os.getpid(), threading.get_ident()):
                self._in_turn(self._sweep)

    def _wait(self, call: Call, is_ready: Callable[[], bool]) -> None:
        def steps() -> None:
            while not (is_ready() or call.is_over):
                self._step(call)

        while not (is_ready() or call.is_over):
            self._calls[call] = os.getpid()
            if not self._in_turn(steps):
                call.sleep()
        if call.error and not is_ready():
            raise call.error

    def _in_turn(self, work: Callable[[], object]) -> bool:
        """Do it, unless another thread has the turn."""
        lock = lock_of(self)
        try:
            if not lock.acquire(blocking=False):
                return False
            self._stepper = os.getpid(), threading.get_ident()
            work()
        finally:
            if self._stepper == (os.getpid(), threading.get_ident()):
                self._stepper = None
            with contextlib.suppress(RuntimeError):  # if it is not this thread's
                lock.release()
                for call in list(self._calls):
                    call.wake()
        return True

    def _step(self, own: Call) -> None:
        calls = self._sweep()
        self._torn = calls
        self.batch.step(calls)
        self._torn = []
        for call in calls:
            if call is not own and (call.is_over or call.rules.is_streamed or len(call.requests) > 1):
                call.wake()

    def _sweep(self) -> list[Call]:
        """The calls that go on."""
        if self._torn:
            self.batch.mend(self._torn)
            self._torn = []
        process = os.getpid()
        for call, waiter in list(self._calls.items()):
            if call.is_over or waiter != process:  # a forked child lacks its parent's other threads
                for answer in call.started.values():
                    self.batch.release(answer)
                del self._calls[call]
        if not self._calls:
            self.batch.rest()
        return list(self._calls)
