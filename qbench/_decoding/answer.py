"""One prompt's answer as it grows: its tokens, its text, and the reason why it ends."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qbench._decoding.cache import Context
from qbench._decoding.grammar import Grammar
from qbench._decoding.lookup import Lookup
from qbench._decoding.loop import Text
from qbench._decoding.sampling import NO_TOKEN, Sampler, log_probability
from qbench._families.tokens.codec import Codec


@dataclass(frozen=True)
class Completion:
    """What `Engine.generate` gives for one prompt."""

    text: str  # without the stop string or the end token; empty if the file has no vocabulary
    tokens: list[int]  # the new ones, with the one that ended them
    logprobs: list[float] | None  # of each token, before temperature, if they were asked for
    finish_reason: str  # "stop" or "length"
    cached_tokens: int  # of the prompt, which were not read again


class Request(NamedTuple):
    ids: Sequence[int]
    room: int  # for the answer, in tokens
    seed: int


@dataclass(frozen=True)
class Rules:
    """What all answers of one call share."""

    sampler: Sampler
    ends: Collection[int] = ()
    banned: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    wants_logprobs: bool = False
    codec: Codec | None = None  # without one, answers have no text
    stops: Sequence[str] = ()
    grammar: Grammar | None = None
    is_streamed: bool = False


class Shadow(Text):
    """An answer as a draft model has read it, followed by that model's guesses."""

    def __init__(self, context: Context, unread: Sequence[int]) -> None:
        super().__init__(context, unread)
        self.guesses: list[tuple[Context, int]] = []  # what each was made from, and how sure it was


class Answer(Text):
    def __init__(self, request: Request, rules: Rules, context: Context) -> None:
        super().__init__(context, request.ids)
        self.request, self.rules, self.is_done = request, rules, not request.room
        self.cached_tokens = 0
        self.serial = 0  # which counts up from 1 as answers start, and is 0 while it waits
        self.origin = context  # the prefix from which it started
        self.checkpoints = set[int]()  # the lengths at which its context is stored
        self.leader: tuple[Answer, int] | None = None  # which is about to have read so many of its tokens
        self.pieces: list[str] = []  # of its text, each of which is certain
        self.lookup, self.constraint = Lookup(), rules.grammar.start() if rules.grammar else None
        self.shadow: Shadow | None = None
        self._chosen: list[tuple[int, float]] = []  # each token, with its log-probability
        self._random, self._draws = random.Random(request.seed), list[float]()
        self._stream = rules.codec.stream(list(request.ids)) if rules.codec else None
        self._undecoded: list[int] = []
        self._held, self._has_stopped = "", False  # text that may be the start of a stop string

    @property
    def count(self) -> int:
        """Of its new tokens."""
        return len(self._chosen)

    def draw(self, ahead: int = 0) -> float:
        """The random number for a coming token. That of the n-th depends only on the seed and n."""
        while len(self._draws) <= self.count + ahead:
            self._draws.append(self._random.random())
        return self._draws[self.count + ahead]

    def advance(self, logits: np.ndarray, draft: Sequence[int]) -> None:
        """Choose a token from each row, just as without a draft, until one is not the draft's."""
        rules = self.rules
        for row, guess in zip(logits, (*draft, None), strict=True):
            allowed = row.copy() if self.constraint or len(rules.banned) else row
            if len(rules.banned):
                allowed[rules.banned] = -np.inf
            if self.constraint:
                self.constraint.mask(allowed)
            token = rules.sampler.choose(allowed, self.draw() if rules.sampler.temperature else 0.0)
            if not math.isfinite(row[token]):
                raise ValueError(NO_TOKEN)
            self._take(token, log_probability(row, token) if rules.wants_logprobs else 0.0)
            if self.is_done or token != guess:
                return

    def pause(self, empty: Context) -> None:
        """Give up its pages. It reads its text again when it goes on."""
        self.context, self.origin, self.shadow, self.leader, self.serial = empty, empty, None, None, 0

    def replayed(self, empty: Context) -> Answer:
        """A sound copy of one that was interrupted anywhere."""
        copy = Answer(self.request, self.rules, empty)
        for chosen in self._chosen:
            copy._take(*chosen)
        copy.cached_tokens = self.cached_tokens
        if copy.ids[:-1].tobytes().startswith(self.context.packed_ids):
            copy.context = self.context
        return copy

    def completion(self) -> Completion:
        return Completion(
            "".join(self.pieces),
            [token for token, _ in self._chosen],
            [logprob for _, logprob in self._chosen] if self.rules.wants_logprobs else None,
            "stop" if self._has_stopped else "length",
            self.cached_tokens,
        )

    def _take(self, token: int, logprob: float) -> None:
        rules = self.rules
        self._chosen.append((token, logprob))
        self.anchor = None  # only a prompt's windows are worth keeping
        if self.constraint:
            self.constraint.advance(token)
        self.append(token)
        is_end = token in rules.ends
        self._has_stopped = is_end or bool(self.constraint and self.constraint.is_complete)
        self.is_done = self._has_stopped or self.count == self.request.room
        # A special token has no text, and the stream would decode a run of them again for each.
        if rules.codec and not is_end and token not in rules.codec.controls:
            self._undecoded.append(token)
        if self._stream and (rules.is_streamed or rules.stops or self.is_done):
            new, self._undecoded = "".join(map(self._stream.add, self._undecoded)), []
            if piece := self._before_stops(new + self._stream.finish() if self.is_done else new):
                self.pieces.append(piece)

    def _before_stops(self, new: str) -> str:
        text, stops = self._held + new, self.rules.stops
        if not stops:
            return text
        if starts := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self.is_done = self._has_stopped = True
            return text[: min(starts)]
        unsure = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        cut = len(text) if self.is_done else next(unsure, len(text))
        self._held = text[cut:]
        return text[:cut]
