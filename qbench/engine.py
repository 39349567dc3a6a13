"""`Engine`, which generates, embeds and reranks with a GGUF file. It never imports torch."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
import secrets
from array import array
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qbench._capturing import load_graph
from qbench._checks import check_precision
from qbench._decoding import options
from qbench._decoding.answer import Completion, Request, Rules
from qbench._decoding.cache import Context
from qbench._decoding.call import Call
from qbench._decoding.drafts import Drafter
from qbench._decoding.grammar import Grammars
from qbench._decoding.runner import Runner
from qbench._decoding.scheduler import Scheduler
from qbench._embedding.embedder import Embedder
from qbench._embedding.reader import Reader
from qbench._errors import blaming
from qbench._families import pooled
from qbench._families.tokens.codec import Codec
from qbench._families.tokens.special import PREFIX, SpecialTokens
from qbench._families.weights import FileWeights
from qbench._heap import without_collections
from qbench._hub import gguf_path, portable_name
from qbench.gguf import open_gguf

__all__ = ["Completion", "Engine"]

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
_PICKLE_VERSION = 1
_NO_TOKENS = "it is an embedding model, which predicts no tokens"


class Engine:
    """A model on the CPU, from a GGUF file or a Hub name such as `org/repo:Q4_K_M`.

    `context` limits the tokens of a prompt and its answer together, and is the model's own by default.
    An embedder cuts its texts to that length.
    `draft` guesses at coming tokens, and changes only the speed. It is "lookup", a smaller model, or None.
    `adapter` is a PEFT folder or a llama.cpp LoRA file.
    Threads may share an engine and its steps, and a forked child may go on using it.
    It pickles as the name of its file and its options.
    """

    _embedder: Embedder | None = None
    _made_grammars: Grammars | None = None

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        context: int | None = None,
        precision: str = "int8",
        draft: str | os.PathLike[str] | None = "lookup",
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        check_precision(precision)
        context = None if context is None else options.count("context", context, 1)
        if not isinstance(draft, str | os.PathLike | None):
            raise TypeError(f'draft must be "lookup", None or the name of a model, not {draft!r:.40}')
        path = gguf_path(model)
        with without_collections(), open_gguf(path) as file, blaming(f"cannot load {os.fsdecode(model)}"):
            weights = FileWeights.of(file)
            graph, named = load_graph(path, weights, precision, adapter)
            if context and context > graph.context:
                raise ValueError(f"a context of {context:,} is past the model's own, {graph.context:,}")
            self._arguments = {
                "model": portable_name(model),
                "context": context,
                "precision": precision,
                "draft": draft if draft == "lookup" else portable_name(draft),
                "adapter": portable_name(adapter),
            }
            if pooled.is_pooled(weights.config):
                if draft not in ("lookup", None):
                    raise ValueError(f"{_NO_TOKENS}, and so takes no draft")
                self._embedder = Embedder(Reader(graph, named), weights, context)
                self._context = self._embedder.context
                return
            special = SpecialTokens(file.metadata, weights.config["vocab_size"])
            self._codec, self._no_text = _codec_of(file.metadata)
            self._runner = Runner(graph, named)
            vocabulary = _vocabulary(file.metadata, graph.vocabulary)
        self._context, drafter = context or graph.context, None
        if draft is not None:
            small = None if draft == "lookup" else _draft_runner(draft, vocabulary)
            # Float sums depend on the size of a step, so there the clock must not choose it.
            drafter = Drafter(self._runner, small, is_timed=precision == "int8")
        self._scheduler = Scheduler(self._runner, drafter, self._codec.controls if self._codec else ())
        self._ends, self._banned = frozenset(special.ends), weights.banned_tokens()

    @property
    def context(self) -> int:
        return self._context

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, **self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("version")) > _PICKLE_VERSION:
            raise ValueError(f"this engine was pickled in version {version}, which needs a newer qbench")
        Engine.__init__(self, **state)

    def embed(self, texts: Iterable[str | Sequence[int]], normalize: bool | None = None) -> np.ndarray:
        """A float32 vector for each text, with the same bits whatever other texts are beside it.

        `normalize` scales each to length one. None does as the model says.
        """
        return self._embedder_for("embed").embed(texts, normalize)

    def score(self, query: str, documents: Iterable[str]) -> np.ndarray:
        """A reranker's float32 logit for each document. The higher, the better it answers the query."""
        return self._embedder_for("score").score(query, documents)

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
        schema: Mapping[str, Any] | str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[Completion]:
        """An answer for each prompt: a text, a list of token ids, or a list of chat messages.

        `max_tokens` and `seed` are one value, or one for each prompt. With the default precision, an answer
        is the same, bit for bit, whatever other prompts are beside it.
        """
        self._check_generates()
        rules = self._rules((temperature, top_k, top_p, min_p), stop, ignore_eos, logprobs, schema)
        return self._scheduler.complete(
            Call(self._requests(options.prompts(prompts), max_tokens, seed, tools), rules)
        )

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
        schema: Mapping[str, Any] | str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> Generator[str, None, Completion]:
        """One prompt's answer in pieces, as they become certain. The generator returns its `Completion`."""
        self._check_generates()
        self._codec_for("there is no text to stream")
        rules = self._rules((temperature, top_k, top_p, min_p), stop, ignore_eos, logprobs, schema)
        call = Call(
            self._requests([prompt], max_tokens, seed, tools), dataclasses.replace(rules, is_streamed=True)
        )
        return self._scheduler.stream(call)

    def _benchmark(self, requests: Sequence[Request], prefixes: Sequence[Context] = ()) -> Call:
        """Greedy answers past any end token, which find no text but `prefixes` in the cache."""
        self._scheduler.batch.sharing.prefixes.stored = list(prefixes)
        rules = self._rules((0.0, 0, 1.0, 0.0), stop=(), ignore_eos=True, logprobs=False, schema=None)
        self._scheduler.complete(call := Call(requests, rules))
        return call

    def _embedder_for(self, method: str) -> Embedder:
        if self._embedder is None:
            raise ValueError(f"{method} needs an embedder or a reranker, and this model generates text")
        return self._embedder

    def _check_generates(self) -> None:
        if self._embedder:
            raise ValueError(f"this model cannot generate: {_NO_TOKENS}")

    def _codec_for(self, consequence: str) -> Codec:
        if self._codec is None:
            raise ValueError(f"{self._no_text}, so {consequence}")
        return self._codec

    def _rules(
        self, sampling: tuple[Any, ...], stop: Any, ignore_eos: bool, logprobs: bool, schema: Any
    ) -> Rules:
        ends = set() if options.flag("ignore_eos", ignore_eos) else set(self._ends)
        if stops := options.stops(stop):  # a special token is not part of any text
            controls = self._codec_for("no stop string can be found").controls
            ends |= {token for token, text in controls.items() if text in stops}
        if schema is not None and ignore_eos:
            raise ValueError("an answer ends where its schema does, so ignore_eos cannot go with one")
        sampler, wants_logprobs = options.sampler(*sampling), options.flag("logprobs", logprobs)
        grammar = None if schema is None else self._grammars().compile(schema)
        return Rules(sampler, ends, self._banned, wants_logprobs, self._codec, stops, grammar)

    def _grammars(self) -> Grammars:
        if self._made_grammars is None:
            codec = self._codec_for("no schema can be followed")
            self._made_grammars = Grammars(codec, self._runner.graph.vocabulary, self._ends)
        return self._made_grammars

    def _requests(self, prompts: list[Any], max_tokens: Any, seed: Any, tools: Any) -> list[Request]:
        """All are checked before any work starts."""
        limits = options.for_each("max_tokens", max_tokens, len(prompts))
        seeds, requests = options.for_each("seed", seed, len(prompts)), []
        for number, (prompt, limit, own) in enumerate(zip(prompts, limits, seeds, strict=True)):
            with blaming(f"prompts[{number}]") if len(prompts) > 1 else contextlib.nullcontext():
                room = self._context - len(ids := array("i", self._encode(options.prompt(prompt), tools)))
            own = secrets.randbits(64) if own is None else own
            requests.append(Request(ids, room if limit is None else min(room, limit), own))
        return requests

    def _encode(self, prompt: Any, tools: Any = None) -> list[int]:
        self._check_generates()
        ids, is_chat = prompt, bool(prompt) and isinstance(prompt[0], Mapping)
        if tools and not is_chat:
            raise ValueError("tools go to the chat template, so the prompt must be a list of chat messages")
        if is_chat or isinstance(prompt, str):
            codec = self._codec_for("a prompt must be a list of token ids")
            ids = codec.encode_chat(prompt, tools) if is_chat else codec.encode(prompt)
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) > self._context:
            raise ValueError(f"the prompt's {len(ids):,} tokens are past the context of {self._context:,}")
        self._runner.check_ids(ids)
        return ids


def _vocabulary(metadata: Mapping[str, Any], size: int) -> Sequence[str | int]:
    return metadata.get(f"{PREFIX}tokens") or range(size)


def _draft_runner(model: str | os.PathLike[str], wanted: Sequence[str | int]) -> Runner:
    path = gguf_path(model)
    with without_collections(), open_gguf(path) as file, blaming(f"cannot draft with {os.fsdecode(model)}"):
        weights = _language_model(file)
        own = _vocabulary(file.metadata, weights.config["vocab_size"])
        # The sizes of one family may pad a vocabulary otherwise, or name a few spare tokens.
        if sum(map(operator.eq, own, wanted)) < 0.99 * max(len(own), len(wanted)):
            raise ValueError("its vocabulary is not the model's")
        return Runner(*load_graph(path, weights, "int8", None))


def _language_model(file: Any) -> FileWeights:
    if pooled.is_pooled((weights := FileWeights.of(file)).config):
        raise ValueError(_NO_TOKENS)
    return weights


def _codec_of(metadata: Mapping[str, Any]) -> tuple[Codec | None, str]:
    """Or the reason why there is none. Prompts of ids need none."""
    if f"{PREFIX}tokens" not in metadata:
        return None, "this file has no vocabulary"
    try:
        return Codec(metadata), ""
    except ValueError as error:
        return None, str(error)
