"""Continuous batching: which answers are in the next step, and with how many tokens each."""

from __future__ import annotations

import itertools
import operator
import time
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from qbench._decoding.answer import Answer
from qbench._decoding.budget import Budget
from qbench._decoding.cache import Context
from qbench._decoding.call import Call
from qbench._decoding.drafts import Drafter
from qbench._decoding.loop import Part, read
from qbench._decoding.runner import MOST_TOKENS, Runner
from qbench._decoding.sharing import Sharing

MOST_RUNNING = 64  # answers in one step; more are no faster
_TOKENS_BESIDE_A_STREAM = 128  # in a step, since somebody waits for each
_HEADROOM = 64  # tokens of an answer for which there must be memory before it starts
_STEADY_TOKENS = 32  # that answers may grow by before memory is looked at again, which a spare page covers
_DECODED = 12  # up to so many unread tokens, an answer that has begun still counts as decoding


class Batch:
    """One thread at a time may use it. The answers themselves are kept by their calls."""

    def __init__(self, runner: Runner, drafter: Drafter | None, controls: Collection[int]) -> None:
        self.runner, self._drafter, self.sharing = runner, drafter, Sharing(runner, controls)
        self._model = drafter.model if drafter else None
        self.budget = Budget([each.prefixes for each in (self.sharing, self._model) if each])
        self._serials, self._logits = itertools.count(1), np.empty((0, 0), np.float32)
        # While all answers decode, the last schedule holds, until a call or an answer comes or goes.
        self._steady_tokens, self._calls, self._running = 0, list[Call](), list[Answer]()
        self._owners: dict[Answer, Call] = {}

    def step(self, calls: list[Call]) -> None:
        """Schedule, run, update."""
        if self._steady_tokens > 0 and calls == self._calls:
            parts = [Part(answer, answer.unread) for answer in self._running]
        else:
            parts = self._schedule(calls)
        if parts:
            self._run(self._with_drafts(parts))
        if self._steady_tokens <= 0:
            for call in calls:
                for answer in call.collect():
                    self.release(answer)

    def mend(self, calls: Iterable[Call]) -> None:
        """After a step that did not end."""
        self._steady_tokens = 0
        for call in calls:
            call.mend(self.runner.cache.empty)

    def release(self, answer: Answer) -> None:
        """Keep what it has read for later prompts, as long as there is room."""
        self._steady_tokens = 0
        self.sharing.remember(answer)
        if self._model:
            self._model.remember(answer)
        answer.pause(self.runner.cache.empty)

    def rest(self) -> None:
        """Give memory back to the system."""
        self._logits, self._calls, self._running, self._owners = self._logits[:0].copy(), [], [], {}
        for each in (self, self._model):
            if each:
                each.runner.shrink()

    def _schedule(self, calls: list[Call]) -> list[Part[Answer]]:
        self._calls, self._owners = calls, {each: call for call in calls for each in call.started.values()}
        running = sorted((each for each in self._owners if each.serial), key=operator.attrgetter("serial"))
        self._admit(calls, running)
        while (parts := self._fill(running)) and not self._fits(parts) and len(running) > 1:
            running.pop().pause(self.runner.cache.empty)
        is_steady = parts and len(parts) == len(running) and all(map(_is_decoding, parts))
        self._running, self._steady_tokens = running, _STEADY_TOKENS if is_steady else 0
        return parts

    def _admit(self, calls: Sequence[Call], running: list[Answer]) -> None:
        """The call with the fewest answers goes first, and one with none need not wait for a place."""
        empty = self.runner.cache.empty
        while waiting := [call for call in calls if call.has_waiting]:
            call = min(waiting, key=operator.attrgetter("running", "waiting_since"))
            if len(running) >= MOST_RUNNING * (1 if call.running else 2):
                return
            self._owners[answer := call.first_waiting(empty)] = call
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
        """A token for each answer that decodes, and then chunks of prompts, at which calls take turns."""
        is_watched = any(each.rules.is_streamed and each.count for each in running)
        room = max(_TOKENS_BESIDE_A_STREAM if is_watched else MOST_TOKENS, 2 * len(running))
        parts = []
        in_turn = sorted(running, key=lambda each: self._owners[each].waiting_since)
        for answer in sorted(in_turn, key=lambda each: each.unread > _DECODED or not each.count):
            if count := min(room, self.sharing.readable(answer, running)):
                parts.append(Part(answer, count))
                room -= count
        return parts

    def _fits(self, parts: Sequence[Part[Answer]]) -> bool:
        return self.budget.make_room(sum(self.budget.nbytes_for(part.tokens) for part in parts))

    def _with_drafts(self, parts: list[Part[Answer]]) -> list[Part[Answer]]:
        """A step that has a prompt's chunk is bound by arithmetic already."""
        if not (self._drafter and all(map(_is_decoding, parts))):
            return parts
        drafts = self._drafter.propose([part.text for part in parts], sum(part.tokens for part in parts))
        return [Part(text, count, draft) for (text, count, _), draft in zip(parts, drafts, strict=True)]

    def _run(self, parts: Sequence[Part[Answer]]) -> None:
        befores, tokens, ends, rows = [], 0, [], 0
        for answer, count, draft in parts:
            befores.append(answer.context)
            tokens += count + len(draft)
            ends.append(rows := rows + (1 + len(draft) if count == answer.unread else 0))
        start = time.perf_counter()
        try:
            logits = read(self.runner, parts, self._room_for_logits(rows))
        except (ValueError, MemoryError) as error:
            if len(parts) == 1 and not parts[0].draft:
                return self._fail(parts[0].text, error)
            for answer, count, _ in parts:  # the fault is one answer's, or only a wrong guess's
                self._run([Part(answer, count)])
            return
        if self._drafter and self._steady_tokens > 0:
            self._drafter.costs.record(tokens, time.perf_counter() - start)
        for (answer, _, draft), before, end in zip(parts, befores, ends, strict=True):
            if not draft and answer.context.length in answer.checkpoints:
                self.sharing.prefixes.store(answer.context)
            if answer.unread <= 0:
                self._update(answer, before, logits[end - 1 - len(draft) : end], draft)
        self._steady_tokens -= 1 + max(0, rows - len(parts))

    def _update(self, answer: Answer, before: Context, logits: np.ndarray, draft: Sequence[int]) -> None:
        try:
            answer.advance(logits, draft)
        except Exception as error:  # which is its own caller's, and not that of the thread that runs the step
            self._fail(answer, error)
        if answer.is_done:
            self._steady_tokens = 0
        if draft and answer.unread <= 0:  # it has read guesses that it did not take
            cache = self.runner.cache
            kept = cache.trimmed(answer.context, len(answer.ids) - 1) or before
            answer.context = cache.rewound(answer.context, kept)
        if answer.context.has_long_rope != self.runner.takes_long_rope(len(answer.ids)):
            self.release(answer)  # it is read again with the long factors, shared and budgeted like a prompt

    def _fail(self, answer: Answer, error: Exception) -> None:
        self._owners[answer].fail(answer, error)
        self._steady_tokens = 0

    def _room_for_logits(self, rows: int) -> np.ndarray:
        """New memory for each step would cost a page fault for every 1,024 logits."""
        if rows > len(self._logits) or not self._logits.size:
            self._logits = np.empty((rows, self.runner.graph.vocabulary), np.float32)
        return self._logits[:rows]


def _is_decoding(part: Part[Answer]) -> bool:
    return part.tokens == part.text.unread <= _DECODED and part.text.count > 0
