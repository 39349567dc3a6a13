"""Many requests of mixed lengths: how fast each engine gets through them, and how long each waits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from qbench.bench import grid
from qbench.bench.definition import Benchmark, Skip
from qbench.bench.lineup import Kept, Lineup, Variant
from qbench.peers.serving import Request
from qbench.suites import throughput
from qbench.suites.model_work import Model
from qbench.suites.throughput_case import Process, Reference, Setting, skipping

MOST_REQUESTS = 100_000
_PROMPTS, _ANSWERS = (4, 60), (8, 112)  # the fewest and the most tokens
_ONE_AT_A_TIME = f"{throughput.OURS} one at a time"
_SAMPLE = 8  # requests, to warm up with and to serve one at a time


def benchmark(
    models: Mapping[str, Model], counts: Sequence[int], threads: Sequence[int], ik_library: Path | None
) -> Benchmark:
    def lineup(model: str, test: str, requests: int, threads: int) -> Lineup:
        found = models[model]
        engines: dict[str, Callable[[], list[Setting]]] = {
            throughput.OURS: lambda: [Setting("serving:Qbench", is_peer=False)],
            _ONE_AT_A_TIME: lambda: [Setting("serving:QbenchOneAtATime", is_peer=False)],
            "llama.cpp": functools.partial(throughput.llama_cpp, found, with_unified=True),
            "ik_llama.cpp": functools.partial(throughput.ik_llama, found, ik_library),
        }
        case = _Case(found, threads, mixed_requests(requests, found.vocabulary))
        return throughput.lineup(model, f"{test}:{requests}", threads, engines, case.variants)

    rows = (
        {"model": model, "test": "requests", "requests": count, "threads": each}
        for model, each, count in itertools.product(models, threads, counts)
    )
    return Benchmark("throughput", lineup, tuple(grid.configs(*rows)))


def mixed_requests(count: int, vocabulary: int) -> list[Request]:
    """Every second one mirrors the lengths of the one before, so that the first few have the mix of all."""
    rng, requests = np.random.default_rng(0), list[Request]()
    while len(requests) < count:
        prompt, answer = (int(rng.integers(*bounds, endpoint=True)) for bounds in (_PROMPTS, _ANSWERS))
        for length, new_tokens in ((prompt, answer), (sum(_PROMPTS) - prompt, sum(_ANSWERS) - answer)):
            requests.append(Request(rng.integers(vocabulary, size=length).tolist(), new_tokens))
    return requests[:count]


class _Case:
    def __init__(self, model: Model, threads: int, requests: list[Request]) -> None:
        self._model, self._threads, self._requests, self._reference = model, threads, requests, Reference()

    def variants(self, name: str, settings: Callable[[], Sequence[Setting]], kept: Kept) -> list[Variant]:
        model, longest = self._model, max(len(prompt) + new_tokens for prompt, new_tokens in self._requests)
        if not model.generates:
            raise Skip("an embedder generates nothing; time it with --text")
        if longest > model.context:
            raise Skip(f"{longest} tokens are past the model's context length of {model.context:,}")
        with skipping():
            return [self._variant(name, setting, kept) for setting in settings()]

    def _variant(self, name: str, setting: Setting, kept: Kept) -> Variant:
        process = Process.of(kept, (name, setting.name), setting, self._model, self._threads)
        requests = self._requests[:_SAMPLE] if name == _ONE_AT_A_TIME else self._requests
        counters: dict[str, float] = {}
        waits: list[float] = []

        def check() -> float:
            process.perform("reserve_for", requests)
            logits = [process.perform("last_logits", each.prompt).result for each in requests[:3]]
            error = self._reference.compared(name, np.stack(logits))
            short = [Request(each.prompt[:2], n) for n, each in enumerate(requests[:_SAMPLE], 1)]
            process.perform("serve", short)  # a step of each small size, to warm up
            return error

        def seconds() -> float:
            answers, taken, counters["peak_bytes"] = process.perform("serve", requests)
            waits.extend(answer.first_token_seconds for answer in answers)
            counters["first_token_median"], counters["first_token_p99"] = np.percentile(waits, [50, 99])
            return taken

        tokens = sum(len(prompt) + new_tokens for prompt, new_tokens in requests)
        return Variant(
            seconds,
            times_itself=True,
            check=check,
            layout=setting.name,
            counters=counters,
            work={"tokens": tokens},
            is_cold=False,
        )
