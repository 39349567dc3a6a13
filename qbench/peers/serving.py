"""Requests of mixed lengths, and how `qbench.Engine` serves them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qbench._decoding.call import Call
from qbench._decoding.runner import Feed
from qbench.engine import Engine
from qbench_kernels.codegen.threads import set_num_threads


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int  # chosen greedily, past any end token


class Answer(NamedTuple):
    tokens: list[int]
    first_token_seconds: float


class Qbench:
    """Random models repeat themselves, so drafts are off, and no call finds an earlier one's prefixes."""

    remark = ""

    def __init__(self, path: Path, threads: int) -> None:
        set_num_threads(threads)
        self._engine = Engine(path, draft=None)

    def reserve_for(self, requests: Sequence[Request]) -> None:
        """The cache grows by itself."""

    def last_logits(self, prompt: list[int]) -> np.ndarray:
        runner = self._engine._runner
        return runner.run([Feed(runner.cache.empty, prompt)])[1][0]

    def serve(self, requests: Sequence[Request]) -> list[Answer]:
        """As `Engine.generate`, which does not give out the call that has the times."""
        start, engine = time.perf_counter(), self._engine
        engine._scheduler.batch.sharing.prefixes.stored = []
        prompts, limits = [each.prompt for each in requests], [each.new_tokens for each in requests]
        rules = engine._rules((0.0, 0, 1.0, 0.0), stop=(), ignore_eos=True, logprobs=False, schema=None)
        call = Call(engine._requests(prompts, limits, seed=0, tools=None), rules)
        completions = engine._scheduler.complete(call)
        return [Answer(each.tokens, call.first_token_times[n] - start) for n, each in enumerate(completions)]


class QbenchOneAtATime(Qbench):
    def serve(self, requests: Sequence[Request]) -> list[Answer]:
        return [Qbench.serve(self, [request])[0] for request in requests]
