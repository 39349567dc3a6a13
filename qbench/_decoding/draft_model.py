"""A small model that guesses at a large one's next tokens."""

from __future__ import annotations

import bisect
import time
from collections.abc import Sequence

import numpy as np

from qbench._decoding.answer import Answer, Shadow
from qbench._decoding.costs import StepCosts
from qbench._decoding.lookup import Acceptance
from qbench._decoding.loop import Part, read
from qbench._decoding.prefixes import Prefixes
from qbench._decoding.runner import Runner
from qbench._graph.step import StepGraph

_LEADS = (0.3, 0.7, 1.2, 2.0, 3.0, 4.5)  # of a guess's logit over the next best, by which guesses are sorted
_CHANCES = (0.35, 0.45, 0.55, 0.7, 0.8, 0.9, 0.97)  # of each sort, at first
_FIRST_COST = 0.1  # of a step, over the large model's, until it is measured


class DraftModel:
    def __init__(self, runner: Runner, target: StepGraph, is_timed: bool) -> None:
        self.runner, self.prefixes, self.costs = runner, Prefixes(runner.cache), StepCosts(is_timed)
        self._is_timed, self._acceptance = is_timed, Acceptance(_CHANCES)
        self._overall = Acceptance([0.7])
        self._shared = min(runner.graph.embeddings, target.embeddings)  # either may have padding

    @property
    def chance(self) -> float:
        """Of a guess that is not made yet."""
        return self._overall.chances[0]

    def cost(self, tokens: int, large_step: float) -> float:
        if self._is_timed and self.costs.is_known:
            return self.costs(tokens)
        return _FIRST_COST * large_step * self.costs(tokens)

    def can_catch_up(self, answer: Answer, ahead: int, seconds: float, large_step: float) -> bool:
        """Whether it has room for so many guesses, and in this time reads what it has not seen."""
        shadow = self._settled(answer)
        has_room = not shadow.is_done and len(answer.ids) + ahead <= self.runner.graph.context
        return has_room and (shadow.unread <= 2 or self.cost(shadow.unread, large_step) <= seconds)

    def guess(self, answers: Sequence[Answer]) -> list[tuple[int, float] | None]:
        """One more token for each, with its chance. It draws the answer's own random number for it."""
        shadows, start = [answer.shadow for answer in answers if answer.shadow], time.perf_counter()
        parts = [Part(shadow, shadow.unread) for shadow in shadows]
        try:
            logits = read(self.runner, parts)[:, : self._shared]
            guesses = list(map(self._choose, answers, shadows, logits))
        except (ValueError, MemoryError):  # the large model may well do without it
            for shadow in shadows:
                shadow.is_done = True
            return [None] * len(answers)
        self.costs.record(sum(part.tokens for part in parts), time.perf_counter() - start)
        return list(guesses)

    def remember(self, answer: Answer) -> None:
        """For a conversation's next turn."""
        if answer.shadow:
            self.prefixes.store(self._settled(answer).context)

    def _choose(self, answer: Answer, shadow: Shadow, logits: np.ndarray) -> tuple[int, float]:
        token = answer.rules.sampler.choose(logits, answer.draw(len(shadow.guesses)))
        own, logits[token] = logits[token], -np.inf
        sort = bisect.bisect(_LEADS, own - logits.max())
        shadow.guesses.append((shadow.context, sort))
        shadow.append(token)
        return token, self._acceptance.chances[sort]

    def _settled(self, answer: Answer) -> Shadow:
        """Its shadow, with the tokens that the answer took in the place of the guesses."""
        if (shadow := answer.shadow) is None:
            start = self.prefixes.longest(answer.ids[:-1], self.runner.takes_long_rope(len(answer.ids)))
            shadow = answer.shadow = Shadow(start, answer.ids[start.length :])
        kept = shadow.context
        for context, sort in shadow.guesses[: len(answer.ids) - len(shadow.ids) + len(shadow.guesses)]:
            kept, is_right = context, shadow.ids[context.length] == answer.ids[context.length]
            self._acceptance.record(sort, is_right)
            self._overall.record(0, is_right)
            if not is_right:
                break
        shadow.context = self.runner.cache.rewound(shadow.context, kept)
        shadow.ids, shadow.guesses = answer.ids[:], []
        return shadow
