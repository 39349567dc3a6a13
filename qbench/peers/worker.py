"""An engine in a process of its own, which this file also runs.

There its memory can be measured, its crash ends nothing else, and two forks of one library do not meet.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
import psutil

from qbench._measure import timing
from qbench.bench import memory
from qbench.bench.failures import explain
from qbench.peers.engine import Engine, Failure, Outcome
from qbench.peers.interface import Unavailable

_COMPLAINT = re.compile(r"^.*(error|assert|fatal).*", re.IGNORECASE | re.MULTILINE)  # in a library's log


class Session:
    """The worker's side."""

    def __init__(self) -> None:
        self._baseline = _resident()
        self._filled: object = None

    def load(self, engine: str, *arguments: Any, **options: Any) -> str:
        """`engine` names a class as `module:Name`, which only this process imports.

        Gives its `remark` on how it runs, if it has one.
        """
        self._engine: Engine = pkgutil.resolve_name(engine)(*arguments, **options)
        return getattr(self._engine, "remark", "")

    def examine(
        self, context: np.ndarray, room: int, texts: list[np.ndarray], length: int, steps: int
    ) -> tuple[Any, int]:
        """Set up the test on the first `length` tokens of the last of `texts`, and warm it up.

        Gives the outputs for each text, and the test's peak of memory.
        """
        engine, wanted = self._engine, (context.shape, context.tobytes(), room)
        if wanted != self._filled:
            self._filled = None
            engine.fill(context, room)
            self._filled = wanted
        self._test, outputs, held = (texts[-1][:, :length].copy(), steps), [], []
        for ids in texts:
            engine.rewind()
            outputs.append(engine.outputs(ids, length))

        def warm_up() -> None:
            held.append(_resident())
            engine.run(*self._test)

        engine.rewind()
        growth = memory.resident_growth(warm_up)
        return outputs, max(held[0] + growth, _resident()) - self._baseline

    def seconds(self) -> float:
        """Time one run of the test that was examined last."""
        self._engine.rewind()
        start = time.perf_counter()
        self._engine.run(*self._test)
        return time.perf_counter() - start

    def perform(self, method: str, *arguments: Any) -> Outcome:
        """Time one call of the engine's own method."""
        found: list[Any] = []

        def timed() -> None:
            held, start = _resident(), time.perf_counter()
            found.extend([held, getattr(self._engine, method)(*arguments), time.perf_counter() - start])

        growth = memory.resident_growth(timed)
        held, result, seconds = found
        return Outcome(result, seconds, max(held + growth, _resident()) - self._baseline)


def _resident() -> int:
    return psutil.Process().memory_info().rss


class Worker:
    """Calls a Session's methods by name. Their errors come back as Unavailable or Failure."""

    def __init__(self, *, huge_pages: bool = False) -> None:
        """qbench asks for huge pages itself. With `huge_pages`, glibc's malloc does so for any library."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if huge_pages:
            tunables = "glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")
            environment["GLIBC_TUNABLES"] = ":".join(filter(None, tunables))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        logged = self._log.seek(0, os.SEEK_END)
        try:
            pickle.dump((method, arguments, options), requests)
            requests.flush()
            error, result = pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            ending = signal.strsignal(-status) if status < 0 else f"status {status}"
            error, result = Failure, f"its process ended ({ending})"
        if error:
            self._log.seek(logged)
            complaint = _COMPLAINT.search(self._log.read().decode(errors="replace"))
            raise error(result + (f": {complaint[0].strip()[:200]}" if complaint else ""))
        return result

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._log, self._process:  # a request may be left in the pipe
            pass


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends this process
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # C libraries print as they like
    session = Session()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        method, arguments, options = pickle.load(sys.stdin.buffer)
        answer: tuple[type[Exception] | None, Any]
        try:
            answer = None, getattr(session, method)(*arguments, **options)
        except Unavailable as error:
            answer = Unavailable, str(error)
        except Exception as error:
            answer = Failure, explain(error)
        timing.wait_for_idle_threads()  # the next engine needs the cores
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
