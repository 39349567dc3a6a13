"""The loop of greedy and sampled decoding, with microseconds between native steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from qbench.nn._native.kv_cache import Buffer
from qbench.nn._native.sampling import Sampler
from qbench.nn._native.step import Step
from qbench.runtime._decoder import Tokens

_LEAST_ROOM = 256  # tokens; a longer text grows by half


@dataclass
class Decoding:
    """What transformers' `generate` has prepared. Lists of `scores` and `logits` get each step's."""

    sampler: Sampler
    criteria: Any
    pad: int | None
    streamer: Any
    scores: list[torch.Tensor] | None = None
    logits: list[torch.Tensor] | None = None
    cache: Any = None  # if the caller holds it, where the caller's own functions may look at it
    _ends: set[int] = field(default_factory=set)
    _most: float = np.inf
    _others: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        for criterion in self.criteria:
            kind = type(criterion).__name__ if type(criterion).__module__.startswith("transformers.") else ""
            if kind == "MaxLengthCriteria":
                self._most = min(self._most, criterion.max_length)
            elif kind == "EosTokenCriteria":
                self._ends.update(criterion.eos_token_id.flatten().tolist())
            else:
                self._others.append(criterion)
        if not any(hasattr(criterion, "eos_token_id") for criterion in self.criteria):
            self.pad = None  # as in transformers, a sequence that has stopped then goes on

    def run(self, step: Step, buffer: Buffer, prompt: np.ndarray, new: Tokens) -> torch.Tensor:
        """The whole sequences. `new` are the tokens of `prompt` that the cache lacks."""
        sequences, length = prompt.shape
        text = np.pad(prompt.astype(np.int64), ((0, 0), (0, _LEAST_ROOM)))
        logits, is_live = np.empty((sequences, 1, step.vocabulary), np.float32), [True] * sequences
        step.run(new, buffer, logits)
        last = Tokens(*(each[:, -1:].astype(np.float32) for each in new))
        furthest, last.mask[:] = int(last.positions.max()), 1
        is_watched = self.cache is not None and (self.sampler.processors or self._others)
        while True:
            if is_watched:
                buffer.publish(self.cache)
            tokens = self.sampler.choose(self._processed(text[:, :length], logits[:, 0]))
            if self.pad is not None and not all(is_live):
                tokens = [token if live else self.pad for token, live in zip(tokens, is_live, strict=True)]
            if length == text.shape[1]:
                text = np.pad(text, ((0, 0), (0, length // 2)))
            text[:, length], length = tokens, length + 1
            is_live = [live and token not in self._ends for token, live in zip(tokens, is_live, strict=True)]
            for criterion in self._others:
                scores = None if self.scores is None else tuple(self.scores)
                is_done = criterion(torch.tensor(text[:, :length]), scores)
                is_live = (np.array(is_live) & ~np.asarray(is_done, bool)).tolist()
            if self.streamer is not None:
                self.streamer.put(torch.tensor(tokens, device="cpu"))
            if length >= self._most or not any(is_live):
                return torch.from_numpy(text[:, :length].copy())
            step.check_next(tokens, furthest := furthest + 1)
            last.ids[:, 0], last.furthest[:] = tokens, furthest
            last.positions[:] += 1
            step.run_chunk(last, buffer, logits)

    def _processed(self, text: np.ndarray, logits: np.ndarray) -> np.ndarray:
        if self.logits is not None:
            self.logits.append(torch.from_numpy(logits.copy()))
        if not self.sampler.processors and self.scores is None:
            return logits
        # Copies, since a processor may keep what it gets.
        ids, scores = torch.from_numpy(text.copy()), torch.from_numpy(logits.copy())
        for processor in self.sampler.processors:
            scores = processor(ids, scores)
        if self.scores is not None:
            self.scores.append(scores)
        return scores.detach().float().numpy()
