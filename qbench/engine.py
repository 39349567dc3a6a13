"""`Engine`, which generates from a GGUF file. It imports torch only to capture a model that is new to it."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qbench._checks import check_precision
from qbench._decoding import options
from qbench._decoding.answer import Answer, Completion, Rules
from qbench._decoding.loop import decode
from qbench._decoding.prefixes import Prefixes
from qbench._decoding.runner import Feed, Runner
from qbench._errors import blaming
from qbench._families.tokens.codec import Codec, TextStream
from qbench._families.tokens.special import PREFIX, SpecialTokens
from qbench._families.weights import FileWeights
from qbench._graph import stored
from qbench._graph.step import StepGraph
from qbench._heap import without_collections
from qbench._hub import gguf_path
from qbench.gguf import GGUFFile, open_gguf

__all__ = ["Completion", "Engine"]

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
_MOST_RUNNING = 64  # answers in one step; more are no faster


class Engine:
    """A language model on the CPU, from a GGUF file or a Hub name such as `org/repo:Q4_K_M`.

    `context` limits the tokens of a prompt and its answer together, and is the model's own by default.
    Threads may share an engine, and a forked child may go on using it.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, context: int | None = None, precision: str = "int8"
    ) -> None:
        check_precision(precision)
        context = None if context is None else options.count("context", context, 1)
        path = gguf_path(model)
        with without_collections(), open_gguf(path) as file, blaming(f"cannot load {os.fsdecode(model)}"):
            weights = FileWeights.of(file)
            if weights.family.is_embedder:
                raise ValueError("it is an embedding model, which predicts no tokens")
            special = SpecialTokens(file.metadata, weights.config["vocab_size"])
            self._codec = Codec(file.metadata) if f"{PREFIX}tokens" in file.metadata else None
            graph = _graph_of(file, weights, precision)
            if context and context > graph.context:
                raise ValueError(f"a context of {context:,} is past the model's own, {graph.context:,}")
            self._runner = Runner(
                graph, {name: weights.named(name, kind) for name, kind in graph.weights.items()}
            )
        self._context, self._prefixes = context or graph.context, Prefixes(self._runner.cache)
        self._ends, self._banned = frozenset(special.ends), weights.banned_tokens()

    @property
    def context(self) -> int:
        return self._context

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int | Sequence[int | None] | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | Sequence[int | None] | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        logprobs: bool = False,
    ) -> list[Completion]:
        """An answer for each prompt: a text, a list of token ids, or a list of chat messages.

        `max_tokens` and `seed` are one value, or one for each prompt. An answer is the same, bit for bit,
        whatever other prompts are beside it.
        """
        rules = self._rules((temperature, top_k, top_p, min_p), stop, ignore_eos, logprobs)
        answers = list[Answer]()
        for _ in self._answer(
            self._requests(options.prompts(prompts), max_tokens, seed), rules, answers, is_streamed=False
        ):
            pass
        return [answer.completion() for answer in answers]

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        logprobs: bool = False,
    ) -> Generator[str, None, Completion]:
        """One prompt's answer in pieces, as they become certain. The generator returns its `Completion`."""
        if self._codec is None:
            raise ValueError("this file has no vocabulary, so there is no text to stream; use generate")
        rules = self._rules((temperature, top_k, top_p, min_p), stop, ignore_eos, logprobs)
        requests, answers = self._requests([prompt], max_tokens, seed), list[Answer]()

        def pieces() -> Generator[str, None, Completion]:
            yield from self._answer(requests, rules, answers, is_streamed=True)
            return answers[0].completion()

        return pieces()

    def _rules(self, sampling: tuple[Any, ...], stop: Any, ignore_eos: bool, logprobs: bool) -> Rules:
        if (stops := options.stops(stop)) and self._codec is None:
            raise ValueError(
                "this file has no vocabulary, so there is no text in which to find a stop string"
            )
        return Rules(
            options.sampler(*sampling), stops, () if ignore_eos else self._ends, self._banned, logprobs
        )

    def _requests(self, prompts: list[Any], max_tokens: Any, seed: Any) -> list[_Request]:
        """All are checked before any work starts."""
        limits = options.for_each("max_tokens", max_tokens, len(prompts))
        seeds, requests = options.for_each("seed", seed, len(prompts)), []
        for number, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
            with blaming(f"prompts[{number}]") if len(prompts) > 1 else contextlib.nullcontext():
                room = self._context - len(ids := self._encode(options.prompt(prompt)))
            requests.append(_Request(ids, room if limit is None else min(room, limit), seeds[number]))
        return requests

    def _encode(self, prompt: Any) -> list[int]:
        ids = prompt
        if isinstance(prompt, str) or (prompt and isinstance(prompt[0], Mapping)):
            if self._codec is None:
                raise ValueError("this file has no vocabulary, so a prompt must be a list of token ids")
            ids = self._codec.encode(prompt) if isinstance(prompt, str) else self._codec.encode_chat(prompt)
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) > self._context:
            raise ValueError(f"the prompt's {len(ids):,} tokens are past the context of {self._context:,}")
        self._runner.check_ids(ids)
        return ids

    def _answer(
        self, requests: list[_Request], rules: Rules, answers: list[Answer], *, is_streamed: bool
    ) -> Iterator[str]:
        """It appends to `answers` as each starts, and yields their texts."""

        def admitted() -> Iterator[Answer]:
            for request in requests:
                answers.append(answer := self._start(request, rules))
                if not answer.is_done:
                    yield answer

        for running, logits in decode(self._runner, admitted(), _MOST_RUNNING):
            for answer, row in zip(running, logits, strict=True):
                answer.advance(row)
                text = answer.new_text() if is_streamed or rules.stops or answer.is_done else ""
                if answer.is_done or len(answer.tokens) == 1:  # a window cannot go back to its prompt
                    self._prefixes.store(answer.context)
                if answer.is_done:
                    answer.context = self._runner.cache.empty
                if text:
                    yield text

    def _start(self, request: _Request, rules: Rules) -> Answer:
        (ids, room, seed), runner = request, self._runner
        context = self._prefixes.longest(ids[:-1] if room else (), runner.takes_long_rope(len(ids)))
        stream, cached = TextStream(self._codec.decode, ids) if self._codec else None, context.length
        if runner.cache.recurrent and room and cached < len(ids) - 1:
            # A state cannot go back, so it is kept where the same prompt, or a longer one, can go on.
            (context,), _ = runner.run([Feed(context, ids[cached:-1], 0, furthest=len(ids) - 1)])
            self._prefixes.store(context)
        return Answer(ids, context, cached, room, seed, rules, stream)


class _Request(NamedTuple):
    ids: list[int]
    room: int  # for the answer
    seed: int | None


def _graph_of(file: GGUFFile, weights: FileWeights, precision: str) -> StepGraph:
    def capture() -> StepGraph:
        from qbench.nn._gguf.capture import capture_file

        graph = capture_file(weights, precision)
        gc.collect()  # the captured model refers to itself, and has its own copy of float weights
        return graph

    tensors = sorted((name, info.type_id, info.shape) for name, info in file.tensors.infos.items())
    return stored.graph_for((weights.config, tensors, precision), capture)
