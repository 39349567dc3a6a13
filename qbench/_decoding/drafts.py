"""Drafts: guesses at an answer's next tokens, which the next step checks as further rows.

A step of a few tokens costs little more than a step of one. A draft is as long as gives the most tokens a
second, by the chance of each guess and the cost of each size of step. So drafts fade as a batch fills.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from qbench._decoding.answer import Answer
from qbench._decoding.costs import StepCosts
from qbench._decoding.draft_model import DraftModel
from qbench._decoding.runner import MOST_TOKENS, Runner

_LONGEST = 23  # tokens in a draft
_LEAST_CHANCE = 0.05  # below which a guess is not worth weighing
_SURE = 0.8  # a looked-up guess with this chance needs no model
_MARGIN = 1.03  # by which drafts have to beat a plain step, since costs are estimates
_SAVED_BY_A_MODEL = 0.3  # of the time of an answer, roughly


@dataclass
class _Draft:
    answer: Answer
    most: int
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a token is right, and so are all before it

    def add(self, token: int, chance: float) -> bool:
        """Whether it took the guess."""
        if (chance := chance * self.chance) >= _LEAST_CHANCE:
            self.tokens.append(token)
            self.chances.append(chance)
        return chance >= _LEAST_CHANCE

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    @property
    def savings(self) -> float:
        """The tokens' worth of time that a model would save. An answer is taken to be about half done."""
        return _SAVED_BY_A_MODEL * min(self.answer.request.room - self.answer.count, 32 + self.answer.count)

    def hoping(self, chance: float) -> _Draft:
        """With the chance of one more guess."""
        return _Draft(self.answer, self.most, self.tokens, [*self.chances, self.chance * chance])


class Drafter:
    def __init__(self, runner: Runner, small: Runner | None = None, *, is_timed: bool = True) -> None:
        """`small` is a draft model's. Untimed drafts depend only on the texts."""
        self._graph, self.costs = runner.graph, StepCosts(is_timed)
        self.model = DraftModel(small, runner.graph, is_timed) if small else None
        # A recurrent state goes back to the start of a step, so a wrong draft is also read a second time.
        self._rows_per_guess = 2 if runner.cache.recurrent else 1
        self._refusals = 0

    def propose(self, answers: Sequence[Answer], rows: int) -> list[list[int]]:
        """For a step that reads these answers to their ends, with so many tokens."""
        drafts = [self._looked_up(answer) for answer in answers]
        if self.model:
            self._ask(self.model, drafts, rows)
        if not any(draft.tokens for draft in drafts):
            return [[]] * len(drafts)
        lengths, _ = self._choose(drafts, rows)
        return [draft.tokens[:length] for draft, length in zip(drafts, lengths, strict=True)]

    def _looked_up(self, answer: Answer) -> _Draft:
        most, length = min(_LONGEST, answer.request.room - answer.count - 1), len(answer.ids)
        if (short := self._graph.short_context) and length <= short:  # LongRoPE changes its factors there
            most = min(most, short - length)
        draft = _Draft(answer, most)
        if answer.constraint and (forced := answer.constraint.forced[:most]):
            draft.tokens, draft.chances = forced, [1.0] * len(forced)
        else:
            answer.lookup.follow(answer.ids, len(answer.request.ids))
            all(draft.add(*guess) for guess in answer.lookup.guesses(most))
        return draft

    def _choose(self, drafts: Sequence[_Draft], rows: int, spent: float = 0.0) -> tuple[list[int], float]:
        """The length for each draft, and the seconds that a token then takes."""
        guesses = [(chance, number) for number, draft in enumerate(drafts) for chance in draft.chances]
        guesses = sorted(guesses, reverse=True)[: MOST_TOKENS - rows]
        expected, best, taken = float(len(drafts)), (spent + self.costs(rows)) / len(drafts), 0
        for count, (chance, _) in enumerate(guesses, 1):
            expected += chance
            seconds = _MARGIN * (spent + self.costs(rows + count * self._rows_per_guess)) / expected
            if seconds < best:
                best, taken = seconds, count
        lengths = [0] * len(drafts)
        for _, number in guesses[:taken]:
            lengths[number] += 1
        return lengths, best

    def _ask(self, model: DraftModel, drafts: list[_Draft], rows: int) -> None:
        """Replace the unsure drafts by the model's, a token at a time, while that is likely to pay."""
        if not self.costs.is_known:
            return
        (_, to_beat), step, spent = self._choose(drafts, rows), self.costs(1), 0.0
        growing = {
            number: _Draft(draft.answer, draft.most)
            for number, draft in enumerate(drafts)
            if draft.most and max(draft.chances, default=0) < _SURE
        }

        def may_pay() -> bool:
            hoped = [
                growing[n].hoping(model.chance) if n in growing else each for n, each in enumerate(drafts)
            ]
            return self._choose(hoped, rows, spent + model.cost(len(growing), step))[1] < to_beat

        if not growing or not (may_pay() or (len(drafts) == 1 and self._is_trial_due())):
            return
        growing = {
            number: draft
            for number, draft in growing.items()
            if model.can_catch_up(draft.answer, draft.most, to_beat * draft.savings, step)
        }
        while growing:
            spent += model.cost(len(growing), step)
            guesses = model.guess([draft.answer for draft in growing.values()])
            for (number, draft), guess in zip(list(growing.items()), guesses, strict=True):
                if not (guess and draft.add(*guess)) or len(draft.tokens) == draft.most:
                    del growing[number]
                drafts[number] = draft if draft.tokens else drafts[number]
            _, to_beat = self._choose(drafts, rows, spent)
            if growing and not may_pay():
                return

    def _is_trial_due(self) -> bool:
        """Ever more rarely. An estimate of a model that is too poor would otherwise never be put right."""
        self._refusals += 1
        return self._refusals > 1 and math.isqrt(self._refusals) ** 2 == self._refusals
