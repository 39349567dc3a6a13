"""Continuous batching: which answers are in the next step, and with how many tokens each."""

from __future__ import annotations

import itertools
import operator
import time
from collections.abc import Collection, Sequence

import numpy as np

from qbench._decoding.answer import Answer
from qbench._decoding.budget import Budget
from qbench._decoding.call import Call
from qbench._decoding.drafts import Drafter
from qbench._decoding.loop import Part, read
from qbench._decoding.runner import MOST_TOKENS, Runner
from qbench._decoding.sharing import Sharing

_MOST_RUNNING = 64  # answers in one step; more are no faster
_TOKENS_BESIDE_A_STREAM = 128  # in a step, since somebody waits for each
_HEADROOM = 64  # tokens of an answer for which there must be memory before it starts
_DECODED = 12  # up to so many unread tokens, an answer that has begun still counts as decoding


class Batch:
    """One thread at a time may use it. The answers themselves are kept by their calls."""

    def __init__(self, runner: Runner, drafter: Drafter | None, controls: Collection[int]) -> None:
        self.runner, self._drafter, self.sharing = runner, drafter, Sharing(runner, controls)
        self._model = drafter.model if drafter else None
        self.budget = Budget([each.prefixes for each in (self.sharing, self._model) if each])
        self._serials, self._logits = itertools.count(1), np.empty((0, 0), np.float32)

    def step(self, calls: Sequence[Call]) -> None:
        """Schedule, run, update."""
        owners = {answer: call for call in calls for answer in call.started.values()}
        running = sorted((each for each in owners if each.serial), key=operator.attrgetter("serial"))
        self._admit(calls, running, owners)
        while (parts := self._fill(running)) and not self._fits(parts) and len(running) > 1:
            running.pop().pause(self.runner.cache.empty)
        if parts:
            self._run(self._with_drafts(parts), owners)
        for call in calls:
            for answer in call.collect():
                self.release(answer)

    def release(self, answer: Answer) -> None:
        """Keep what it has read for later prompts, as long as there is room."""
        self.sharing.remember(answer)
        if self._model:
            self._model.remember(answer)
        answer.pause(self.runner.cache.empty)

    def rest(self) -> None:
        """Give memory back to the system."""
        self._logits = self._logits[:0].copy()
        for each in (self, self._model):
            if each:
                each.runner.shrink()

    def _admit(self, calls: Sequence[Call], running: list[Answer], owners: dict[Answer, Call]) -> None:
        """The call with the fewest answers goes first, and one with none need not wait for a place."""
        empty = self.runner.cache.empty
        while waiting := [call for call in calls if call.has_waiting]:
            call = min(waiting, key=lambda each: sum(bool(one.serial) for one in each.started.values()))
            is_idle = not any(each.serial for each in call.started.values())
            if len(running) >= _MOST_RUNNING * (2 if is_idle else 1):
                return
            owners[answer := call.first_waiting(empty)] = call
            if answer.is_done:
                call.collect()
                continue
            self.sharing.attach(answer, running)
            if running and not self.budget.make_room(sum(map(self._claim, [*running, answer])), spared=1):
                return answer.pause(empty)
            answer.serial = next(self._serials)
            running.append(answer)

    def _claim(self, answer: Answer) -> int:
        unread = len(answer.ids) - answer.leader[1] if answer.leader else answer.unread
        return self.budget.nbytes_for(unread + min(_HEADROOM, answer.request.room - answer.count - 1))

    def _fill(self, running: Sequence[Answer]) -> list[Part[Answer]]:
        """A token for each answer that decodes, and then chunks of prompts, the oldest first."""
        is_watched = any(each.rules.is_streamed and each.count for each in running)
        room = max(_TOKENS_BESIDE_A_STREAM if is_watched else MOST_TOKENS, 2 * len(running))
        parts = []
        for answer in sorted(running, key=lambda each: not _is_decoding(each)):
            if count := min(room, self.sharing.readable(answer, running)):
                parts.append(Part(answer, count))
                room -= count
        return parts

    def _fits(self, parts: Sequence[Part[Answer]]) -> bool:
        return self.budget.make_room(sum(self.budget.nbytes_for(part.tokens) for part in parts))

    def _with_drafts(self, parts: list[Part[Answer]]) -> list[Part[Answer]]:
        """A step that has a prompt's chunk is bound by arithmetic already."""
        if not (
            self._drafter and all(_is_decoding(text) and count == text.unread for text, count, _ in parts)
        ):
            return parts
        drafts = self._drafter.propose([part.text for part in parts], sum(part.tokens for part in parts))
        return [Part(text, count, draft) for (text, count, _), draft in zip(parts, drafts, strict=True)]

    def _run(self, parts: Sequence[Part[Answer]], owners: dict[Answer, Call]) -> None:
        befores, start = [part.text.context for part in parts], time.perf_counter()
        rows = [1 + len(draft) if count == text.unread else 0 for text, count, draft in parts]
        try:
            logits = read(self.runner, parts, self._room_for_logits(sum(rows)))
        except (ValueError, MemoryError) as error:
            if len(parts) == 1 and not parts[0].draft:
                return owners[parts[0].text].fail(parts[0].text, error)
            for answer, count, _ in parts:  # the fault is one answer's, or only a wrong guess's
                self._run([Part(answer, count)], owners)
            return
        if self._drafter and all(rows) and all(part.text.count for part in parts):
            self._drafter.costs.record(
                sum(n + len(draft) for _, n, draft in parts), time.perf_counter() - start
            )
        for (answer, _, draft), before, end in zip(parts, befores, itertools.accumulate(rows), strict=True):
            self.sharing.note_read(answer, is_guessed=bool(draft))
            try:
                if answer.unread <= 0:
                    answer.advance(logits[end - 1 - len(draft) : end], draft)
            except ValueError as error:
                owners[answer].fail(answer, error)
            if answer.unread <= 0:  # it has read guesses that it did not take
                cache = self.runner.cache
                kept = cache.trimmed(answer.context, len(answer.ids) - 1) or before
                answer.context = cache.rewound(answer.context, kept)

    def _room_for_logits(self, rows: int) -> np.ndarray:
        """New memory for each step would cost a page fault for every 1,024 logits."""
        if rows > len(self._logits) or not self._logits.size:
            self._logits = np.empty((rows, self.runner.graph.vocabulary), np.float32)
        return self._logits[:rows]


def _is_decoding(answer: Answer) -> bool:
    return bool(answer.count) and answer.unread <= _DECODED
