"""`qbench.Engine` as the benchmarks drive it: on equal sequences, and on requests of mixed lengths."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import qbench.engine
from qbench._decoding import answer
from qbench._decoding.batch import MOST_RUNNING
from qbench._decoding.cache import Context
from qbench._decoding.runner import Feed
from qbench._embedding.inputs import Inputs
from qbench._embedding.reader import Text
from qbench.peers.engine import Engine
from qbench_kernels.codegen.threads import set_num_threads


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int  # chosen greedily, past any end token


class Answer(NamedTuple):
    tokens: list[int]
    first_token_seconds: float


class Qbench(Engine):
    """Random models repeat themselves, so drafts are off, and no call finds an earlier one's prefixes."""

    def __init__(self, path: Path, threads: int) -> None:
        set_num_threads(threads)
        self._engine = engine = qbench.engine.Engine(path, draft=None)
        self.runner = engine._embedder._reader if engine._embedder else engine._runner

    def fill(self, context: np.ndarray, room: int) -> None:
        self._context: list[list[int]] = context.tolist()
        self._read: dict[bool, list[Context]] = {}  # by whether it has LongRoPE's long factors

    def rewind(self) -> None:
        """A context never changes."""

    def run(self, ids: np.ndarray, steps: int) -> np.ndarray:
        """It gives the new tokens, or an embedder's vectors."""
        texts = [past + own for past, own in zip(self._context, ids.tolist(), strict=True)]
        if embedder := self._engine._embedder:  # past the tokenizer, as a reranker takes no ids
            embedder._reader.check(Text(0, texts[0]))
            return embedder._rows(Inputs("texts", texts, list, ""), (), False)
        prefixes, tokens = self._prefixes(len(texts[0])), []
        # Sequences that had to wait for a slot would find their prefixes forgotten.
        for start in range(0, len(texts), MOST_RUNNING):
            requests = [answer.Request(text, steps, 0) for text in texts[start : start + MOST_RUNNING]]
            call = self._engine._benchmark(requests, prefixes[start : start + MOST_RUNNING])
            tokens += [call.completions[number].tokens for number in range(len(requests))]
        return np.array(tokens)

    def outputs(self, ids: np.ndarray, length: int) -> np.ndarray:
        if embedder := self._engine._embedder:
            return embedder._reader.read([Text(0, text) for text in ids.tolist()], "lasttoken")
        contexts = self._prefixes(len(self._context[0]) + ids.shape[1])
        for part in (ids[:, :-length], ids[:, -length:]):
            if part.size:
                contexts, logits = self.runner.run(list(map(Feed, contexts, part.tolist())))
        return logits

    def _prefixes(self, length: int) -> list[Context]:
        """The context, as the start of texts of this length."""
        runner = self.runner
        if (is_long := runner.takes_long_rope(length)) not in self._read:
            feeds = [Feed(runner.cache.empty, ids, 0, furthest=length - 1) for ids in self._context if ids]
            self._read[is_long] = runner.run(feeds)[0] if feeds else [runner.cache.empty] * len(self._context)
        return self._read[is_long]

    def reserve_for(self, requests: Sequence[Request]) -> None:
        """The cache grows by itself."""

    def last_logits(self, prompt: list[int]) -> np.ndarray:
        return self.runner.run([Feed(self.runner.cache.empty, prompt)])[1][0]

    def serve(self, requests: Sequence[Request]) -> list[Answer]:
        start = time.perf_counter()
        call = self._engine._benchmark([answer.Request(*each, seed=0) for each in requests])
        return [
            Answer(call.completions[n].tokens, call.first_token_times[n] - start)
            for n in range(len(requests))
        ]


class QbenchOneAtATime(Qbench):
    def serve(self, requests: Sequence[Request]) -> list[Answer]:
        return [Qbench.serve(self, [request])[0] for request in requests]
