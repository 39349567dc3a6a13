"""lm-eval's model for transformers, which scores its requests in ragged steps.

The harness itself pads a batch without a mask, reads a context again for each choice, and asks for the logits
of every position.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lm_eval.models.huggingface import HFLM

from qbench._decoding.prefixes import Prefixes
from qbench._decoding.runner import MOST_TOKENS, Feed, Runner
from qbench._decoding.sampling import log_probability
from qbench._terminal import progress_bar
from qbench._torch import private
from qbench.nn._native.forward import NativeForward

_Score = tuple[float, bool]  # the log-likelihood, and whether greedy decoding gives that very text
_Start = tuple[
    bool, tuple[int, ...]
]  # whether it takes LongRoPE's long factors, and the tokens that need no logits


class RaggedLM(HFLM):
    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[_Score]:
        forward = vars(self.model).get("forward")
        is_plain = self.mixed_precision_dtype is None and not private.forward_hooks(self.model)
        with torch.no_grad():
            step = forward.step_for_ids() if is_plain and isinstance(forward, NativeForward) else None
        if step is None:
            return super()._loglikelihood_tokens(requests, disable_tqdm, override_bs)
        texts = []
        for _, context, ending in requests:
            if not (context and 0 < len(ending) <= self.max_length):
                raise ValueError(f"a request needs a context, and 1 to {self.max_length:,} tokens to score")
            texts.append(((context + ending)[-self.max_length - 1 :], len(ending)))  # cut as the harness does
        scores: dict[int, _Score] = {}
        with progress_bar(len(texts), " requests") as show:
            for number, score in _scores(step, texts):
                scores[number] = score
                if (key := requests[number][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", key, score)
                if not disable_tqdm:
                    show(len(scores))
        step.shrink()
        return [scores[number] for number in range(len(texts))]


def _scores(runner: Runner, texts: Sequence[tuple[list[int], int]]) -> Iterator[tuple[int, _Score]]:
    """Each text has the number of its last tokens that are scored. Yields the texts' numbers in any order."""
    sharers: dict[_Start, list[int]] = {}
    for number, (ids, count) in enumerate(texts):
        sharers.setdefault((runner.takes_long_rope(len(ids) - 1), tuple(ids[: -count - 1])), []).append(
            number
        )
    prefixes, waiting = Prefixes(runner.cache), sorted(sharers, reverse=True)  # like starts are neighbours
    while waiting:
        starts, room = {}, MOST_TOKENS
        while waiting and room > 0:
            is_long, shared = start = waiting.pop()
            starts[start] = context = prefixes.longest(shared, is_long)
            room -= len(shared) - context.length + sum(texts[number][1] for number in sharers[start])
        unread = {
            start: Feed(context, start[1][context.length :], 0, furthest=len(texts[sharers[start][0]][0]) - 2)
            for start, context in starts.items()
            if context.length < len(start[1])
        }
        starts |= zip(unread, runner.run(list(unread.values()))[0], strict=True)
        for context in starts.values():
            prefixes.store(context)
        endings = {
            number: Feed(context, texts[number][0][context.length : -1], texts[number][1])
            for start, context in starts.items()
            for number in sharers[start]
        }
        yield from _scored_endings(runner, endings, texts)


def _scored_endings(
    runner: Runner, endings: dict[int, Feed], texts: Sequence[tuple[list[int], int]]
) -> Iterator[tuple[int, _Score]]:
    """About a step's worth at a time, which bounds the logits."""
    totals = itertools.accumulate(feed.kept for feed in endings.values())
    for _, group in itertools.groupby(zip(endings, totals, strict=True), lambda each: each[1] // MOST_TOKENS):
        numbers = [number for number, _ in group]
        _, logits = runner.run([endings[number] for number in numbers])
        for number in numbers:
            ids, count = texts[number]
            (rows, logits), targets = np.split(logits, [count]), ids[-count:]
            yield number, (sum(map(log_probability, rows, targets)), rows.argmax(1).tolist() == targets)
