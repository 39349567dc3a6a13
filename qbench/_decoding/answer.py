"""One prompt's answer as it grows: its tokens, its text, and the reason why it ends."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from qbench._decoding.cache import Context
from qbench._decoding.loop import Text
from qbench._decoding.sampling import NO_TOKEN, Sampler, log_probability
from qbench._families.tokens.codec import TextStream


@dataclass(frozen=True)
class Completion:
    """What `Engine.generate` gives for one prompt."""

    text: str  # without the stop string or the end token; empty if the file has no vocabulary
    tokens: list[int]  # the new ones, with the one that ended them
    logprobs: list[float] | None  # of each token, before temperature, if they were asked for
    finish_reason: str  # "stop" or "length"
    cached_tokens: int  # of the prompt, which were not read again


@dataclass(frozen=True)
class Rules:
    """What all answers of one call share."""

    sampler: Sampler
    stops: Sequence[str]
    ends: Collection[int]
    banned: np.ndarray
    wants_logprobs: bool


class Answer(Text):
    def __init__(
        self,
        prompt: Sequence[int],
        context: Context,
        cached: int,
        room: int,
        seed: int | None,
        rules: Rules,
        stream: TextStream | None,
    ) -> None:
        """`context` has the start of the prompt, of which `cached` tokens were found stored."""
        super().__init__(
            context, prompt[context.length :], range(context.length, len(prompt)), is_done=not room
        )
        self.tokens: list[int] = []
        self.cached_tokens, self._room, self._rules, self._stream = cached, room, rules, stream
        self._random = random.Random(seed)  # so the n-th token's number depends only on the seed and n
        self._logprobs: list[float] = []
        self._pieces: list[str] = []
        self._decoded = 0  # tokens
        self._held, self._has_stopped = "", False  # text that may be the start of a stop string

    def advance(self, logits: np.ndarray) -> None:
        """Choose the next token."""
        rules, allowed = self._rules, logits
        if len(rules.banned):
            (allowed := logits.copy())[rules.banned] = -np.inf
        token = rules.sampler.choose(allowed, self._random.random())
        if not math.isfinite(logits[token]):
            raise ValueError(NO_TOKEN)
        self.append(token)
        self.tokens.append(token)
        if rules.wants_logprobs:
            self._logprobs.append(log_probability(logits, token))
        self._has_stopped = token in rules.ends
        self.is_done = self._has_stopped or len(self.tokens) == self._room

    def new_text(self) -> str:
        """What has become certain since the last call. A stop string in it ends the answer."""
        if self._stream is None:
            return ""
        end = len(self.tokens) - self._has_stopped  # an end token is not part of the text
        new, self._decoded = "".join(map(self._stream.add, self.tokens[self._decoded : end])), end
        self._pieces.append(self._before_stops(new + self._stream.finish() if self.is_done else new))
        return self._pieces[-1]

    def _before_stops(self, new: str) -> str:
        text, stops = self._held + new, self._rules.stops
        if not stops:
            return text
        if starts := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self.is_done = self._has_stopped = True
            return text[: min(starts)]
        unsure = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        cut = len(text) if self.is_done else next(unsure, len(text))
        self._held = text[cut:]
        return text[:cut]

    def completion(self) -> Completion:
        logprobs = self._logprobs if self._rules.wants_logprobs else None
        reason = "stop" if self._has_stopped else "length"
        return Completion("".join(self._pieces), self.tokens, logprobs, reason, self.cached_tokens)
