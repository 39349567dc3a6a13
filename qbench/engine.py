"""`Engine`, which generates from a GGUF file. It never imports torch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qbench._capturing import load_graph
from qbench._checks import check_precision
from qbench._decoding import options
from qbench._decoding.answer import Answer, Completion, Rules
from qbench._decoding.loop import decode
from qbench._decoding.prefixes import Prefixes
from qbench._decoding.runner import Feed, Runner
from qbench._errors import blaming
from qbench._families.tokens.codec import Codec
from qbench._families.tokens.special import PREFIX, SpecialTokens
from qbench._families.weights import FileWeights
from qbench._heap import without_collections
from qbench._hub import gguf_path
from qbench.gguf import open_gguf

__all__ = ["Completion", "Engine"]

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
_MOST_RUNNING = 64  # answers in one step; more are no faster
_OPENING_TOKENS = 32  # at most, with which a chat template opens an answer


class Engine:
    """A language model on the CPU, from a GGUF file or a Hub name such as `org/repo:Q4_K_M`.

    `context` limits the tokens of a prompt and its answer together, and is the model's own by default.
    `adapter` is a PEFT folder or a llama.cpp LoRA file.
    Threads may share an engine, and a forked child may go on using it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        context: int | None = None,
        precision: str = "int8",
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        check_precision(precision)
        context = None if context is None else options.count("context", context, 1)
        path = gguf_path(model)
        with without_collections(), open_gguf(path) as file, blaming(f"cannot load {os.fsdecode(model)}"):
            weights = FileWeights.of(file)
            if weights.family.is_embedder:
                raise ValueError("it is an embedding model, which predicts no tokens")
            special = SpecialTokens(file.metadata, weights.config["vocab_size"])
            graph, named = load_graph(path, weights, precision, adapter)
            self._codec, self._no_text = _codec_of(file.metadata)
            if context and context > graph.context:
                raise ValueError(f"a context of {context:,} is past the model's own, {graph.context:,}")
            self._runner = Runner(graph, named)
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

        `max_tokens` and `seed` are one value, or one for each prompt. With the default precision, an answer
        is the same, bit for bit, whatever other prompts are beside it.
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
        self._codec_for("there is no text to stream")
        rules = self._rules((temperature, top_k, top_p, min_p), stop, ignore_eos, logprobs)
        requests, answers = self._requests([prompt], max_tokens, seed), list[Answer]()

        def pieces() -> Generator[str, None, Completion]:
            yield from self._answer(requests, rules, answers, is_streamed=True)
            return answers[0].completion()

        return pieces()

    def _codec_for(self, consequence: str) -> Codec:
        if self._codec is None:
            raise ValueError(f"{self._no_text}, so {consequence}")
        return self._codec

    def _rules(self, sampling: tuple[Any, ...], stop: Any, ignore_eos: bool, logprobs: bool) -> Rules:
        ends = set() if options.flag("ignore_eos", ignore_eos) else set(self._ends)
        if stops := options.stops(stop):  # a special token is not part of any text
            controls = self._codec_for("no stop string can be found").controls
            ends |= {token for token, text in controls.items() if text in stops}
        return Rules(
            options.sampler(*sampling), stops, ends, self._banned, options.flag("logprobs", logprobs)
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
            codec = self._codec_for("a prompt must be a list of token ids")
            ids = codec.encode(prompt) if isinstance(prompt, str) else codec.encode_chat(prompt)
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
                # A window cannot go back to its prompt. A recurrent state has its checkpoint there already.
                if answer.is_done or (len(answer.tokens) == 1 and not self._runner.cache.recurrent):
                    self._prefixes.store(answer.context)
                if answer.is_done:
                    answer.context = self._runner.cache.empty
                if text:
                    yield text
        self._runner.shrink()

    def _start(self, request: _Request, rules: Rules) -> Answer:
        (ids, room, seed), runner = request, self._runner
        context = self._prefixes.longest(ids[:-1] if room else (), runner.takes_long_rope(len(ids)))
        cached, codec = context.length, self._codec
        for length in self._checkpoints(ids) if runner.cache.recurrent and room else ():
            if length > context.length:
                (context,), _ = runner.run(
                    [Feed(context, ids[context.length : length], 0, furthest=len(ids) - 1)]
                )
                self._prefixes.store(context)
        return Answer(ids, context, cached, room, seed, rules, codec.stream(ids) if codec else None)

    def _checkpoints(self, ids: list[int]) -> list[int]:
        """A recurrent state cannot go back, so it is kept where later prompts are likely to go on.

        That is before the last token, for the same prompt again. And it is before the last special token,
        since a chat template may open an answer otherwise once that is a past turn.
        """
        controls = self._codec.controls if self._codec else {}
        openings = [at for at in range(len(ids))[-_OPENING_TOKENS:] if ids[at] in controls]
        return [*openings[-1:], len(ids) - 1]


class _Request(NamedTuple):
    ids: list[int]
    room: int  # for the answer
    seed: int | None


def _codec_of(metadata: Mapping[str, Any]) -> tuple[Codec | None, str]:
    """Or the reason why there is none. Prompts of ids need none."""
    if f"{PREFIX}tokens" not in metadata:
        return None, "this file has no vocabulary"
    try:
        return Codec(metadata), ""
    except ValueError as error:
        return None, str(error)
