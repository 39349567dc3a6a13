"""Varied text from a model itself, at temperature 1.

Left alone, a model opens most texts alike, and one tuned for chat soon stops. So each document opens with a
random word, and an end token starts the next. With a chat template, every other window holds conversations,
in which the model writes both turns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import torch

from qbench._decoding.cache import Cache
from qbench._decoding.loop import Text, in_lockstep
from qbench._decoding.sampling import Sampler
from qbench.nn._native.step import Step
from qbench_kernels.attention.pages import PAGE

_CACHE_BYTES = 800 << 20
_MOST_SEQUENCES = 64  # more are no faster
_REPORTED_EVERY = 64  # steps
_SHORTEST = 16  # tokens that the model writes after an opening before it may stop
_WORD_TRIES = 64
_QUESTION = "QUESTION-0"  # marks its place in a chat template's output

# Is sent the token that the model has drawn, and yields the one that the window gets.
_Script = Generator[int, int, None]


@torch.no_grad()
def sample_windows(
    model: Any, tokenizer: Any, shape: tuple[int, int], seed: int, progress: Callable[[str], object]
) -> torch.Tensor:
    try:
        step = Step(model, "int8")
    except ValueError as error:
        raise ValueError(f"cannot sample from the model, since {error}; give a text with --text") from None
    (count, length), random = shape, np.random.default_rng(seed % 2**64)
    generator = torch.Generator().manual_seed(int(random.integers(2**63)))
    sampler = Sampler(temperature=1.0)
    ends = [id_ for id_ in np.ravel(model.generation_config.eos_token_id).tolist() if id_ is not None]
    banned = model.generation_config.suppress_tokens or []
    scripts = _Scripts(tokenizer, min(len(tokenizer), step.graph.vocabulary), set(ends), random)
    windows, done = np.empty(shape, np.int64), 0
    for batch in np.array_split(windows, math.ceil(count / _sequences(step.cache, length))):
        writers = [scripts.for_window(done + row) for row in range(len(batch))]
        batch[:, 0], unaided = list(map(next, writers)), np.zeros(len(batch), int)
        texts = [Text(step.cache.empty, [first]) for first in batch[:, 0].tolist()]
        for position, logits in zip(range(length - 1), in_lockstep(step, texts), strict=False):
            if position % _REPORTED_EVERY == 0:
                progress(
                    f"sampling text: {done * length + position * len(batch):,} of {windows.size:,} tokens"
                )
            logits[:, banned] = -np.inf
            logits[np.flatnonzero(unaided < _SHORTEST)[:, None], ends] = -np.inf
            draws = torch.rand(len(batch), dtype=torch.float64, device="cpu", generator=generator).tolist()
            drawn = list(map(sampler.choose, logits, draws))
            for row, text, writer, id_ in zip(batch, texts, writers, drawn, strict=True):
                row[position + 1] = token = writer.send(id_)
                text.append(token)
            unaided = np.where(batch[:, position + 1] == drawn, unaided + 1, 0)
        done += len(batch)
    return torch.from_numpy(windows)


def _sequences(cache: Cache, length: int) -> int:
    """How many windows are written at once."""
    nbytes = sum(pool.page_bytes for pool in cache.pools) * -(-length // PAGE) + 2 * cache.states.page_bytes
    return max(1, min(_MOST_SEQUENCES, _CACHE_BYTES // nbytes))


class _Scripts:
    """What is put into the windows, around what the model writes."""

    def __init__(self, tokenizer: Any, size: int, ends: set[int], random: np.random.Generator) -> None:
        self._tokenizer, self._size, self._ends, self._random = tokenizer, size, ends, random
        self._first = tokenizer.encode("")[:1] if tokenizer.add_bos_token else []
        self._turns = self._around_question() if tokenizer.chat_template else None

    def for_window(self, index: int) -> _Script:
        return self._conversations(*self._turns) if self._turns and index % 2 else self._documents()

    def _documents(self) -> _Script:
        while True:
            end = yield from self._continued([*self._first, *self._word()])
            yield end

    def _conversations(self, before: list[int], after: list[int]) -> _Script:
        while True:
            yield from self._continued([*before, *self._word()])  # `after` has the question's end token
            end = yield from self._continued(after)
            yield end

    def _continued(self, opening: list[int]) -> Generator[int, int, int]:
        """The opening, and what the model makes of it. Returns the end token at which that stops."""
        for token in opening:
            drawn = yield token
        while drawn not in self._ends:
            drawn = yield drawn
        return drawn

    def _word(self) -> list[int]:
        """A whole word from the vocabulary, spelled as at the start of a text."""
        for id_ in self._random.integers(self._size, size=_WORD_TRIES).tolist():
            word = self._tokenizer.decode([id_]).strip()
            if word.isalpha() and id_ in self._encode(f"a {word}"):
                return self._encode(word[0].upper() + word[1:]) or [id_]
        return [id_]

    def _around_question(self) -> tuple[list[int], list[int]] | None:
        """What the chat template puts before a user's words, and between them and the answer."""
        turn = [{"role": "user", "content": _QUESTION}]
        try:
            text = self._tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        except Exception:  # a template is a program, which can fail in any way; documents will do
            return None
        before, _, after = map(self._encode, text.partition(_QUESTION))
        if before[:1] != self._first[:1]:
            before = self._first + before
        return (before, after) if after else None

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
