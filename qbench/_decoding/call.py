"""One caller's requests, on their way to completions.

Ctrl-C may strike between any two lines, in a thread that works for other callers too. So each change here
either happens whole, or can happen again.
"""

from __future__ import annotations

import contextlib
import queue
import time
from array import array
from collections.abc import Sequence

from qbench._decoding.answer import Answer, Completion, Request, Rules
from qbench._decoding.cache import Context

_NAP_SECONDS = 0.5  # at most, in case Ctrl-C kept another thread from waking the caller
_BLOCK = 32  # tokens, by which prompts are compared to put them in order


class Call:
    def __init__(self, requests: Sequence[Request], rules: Rules) -> None:
        self.requests, self.rules = requests, rules
        self.started: dict[int, Answer] = {}  # by number, and not yet complete
        self.completions: dict[int, Completion] = {}
        self.first_token_times: dict[int, float] = {}  # on the clock of `time.perf_counter`
        self.waiting_since = time.perf_counter()  # for one of its prompts to be read to the end
        self.pieces: list[str] = []  # of the text of the last answer that has started
        self.error: Exception | None = None
        self.is_closed = False
        self._bell = queue.SimpleQueue[None]()  # unlike an Event, it has no lock for a fork to catch held
        self._order = _grouped_by_start(requests)

    @property
    def is_over(self) -> bool:
        return self.is_closed or self.error is not None or len(self.completions) == len(self.requests)

    @property
    def has_waiting(self) -> bool:
        return self._begun < len(self.requests) or not all(each.serial for each in self.started.values())

    @property
    def running(self) -> int:
        return sum(bool(each.serial) for each in self.started.values())

    @property
    def _begun(self) -> int:
        return len(self.started) + len(self.completions)

    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def sleep(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=_NAP_SECONDS)

    def first_waiting(self, empty: Context) -> Answer:
        for answer in self.started.values():
            if not answer.serial:
                return answer
        number = self._order[self._begun]
        return self._keep(number, Answer(self.requests[number], self.rules, empty))

    def collect(self) -> list[Answer]:
        """Takes out the answers that are done, and gives them."""
        done = []
        for number, answer in list(self.started.items()):
            if answer.count and number not in self.first_token_times:
                self.waiting_since = self.first_token_times[number] = time.perf_counter()
            if answer.is_done:
                self.completions[number] = answer.completion()
                done.append(self.started.pop(number))
        return done

    def mend(self, empty: Context) -> None:
        """After an interrupt, or in a forked child. Its answers then wait to start again."""
        for number, answer in list(self.started.items()):
            self._keep(number, answer.replayed(empty))

    def fail(self, answer: Answer, error: Exception) -> None:
        if type(error) is ValueError and len(self.requests) > 1:
            number = next(number for number, each in self.started.items() if each is answer)
            error = ValueError(f"prompts[{number}]: {error}")
        self.error = error

    def _keep(self, number: int, answer: Answer) -> Answer:
        self.started[number], self.pieces = answer, answer.pieces
        return answer


def _grouped_by_start(requests: Sequence[Request]) -> list[int]:
    """Their numbers. Each moves up to the first that starts like it, so that it runs while that is cached."""
    firsts: dict[int, int] = {}  # by the hash of a start, the first request that has it

    def place(number: int) -> list[int]:
        ids, start, found = array("i", requests[number].ids), 0, []
        for end in range(_BLOCK, len(ids) + 1, _BLOCK):
            start = hash((start, ids[end - _BLOCK : end].tobytes()))
            found.append(firsts.setdefault(start, number))
        return [*found, number]

    return sorted(range(len(requests)), key=place)
