"""What `qbench perplexity` does with a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch

from qbench.nn._text import check_finite

SHORTEST_CHUNK = 4  # whose second half has a token to predict
_SCORED_AT_ONCE = 32  # tokens, since each has a whole vocabulary of float64
_WINDOW = 1 << 16  # characters that are tokenized at a time, since each takes the tokenizer some 250 bytes


@dataclass
class Scores:
    """A value for each scored token. The last three are there only with a base model."""

    losses: torch.Tensor
    base_losses: torch.Tensor | None = None
    divergences: torch.Tensor | None = None
    agreements: torch.Tensor | None = None


def chunks_of(tokenizer: Any, text: str, context: int, most: int | None) -> torch.Tensor:
    """The text as rows of `context` tokens, cut as llama.cpp cuts it. A shorter text is one shorter row."""
    ids = list(islice(chain.from_iterable(_tokens(tokenizer, text)), most and most * context))
    if len(ids) < SHORTEST_CHUNK:
        raise ValueError(f"the text has {len(ids)} tokens, and at least {SHORTEST_CHUNK} are needed")
    length = min(context, len(ids))
    chunks = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)[:most]
    if ids[0] == tokenizer.bos_token_id:
        chunks[:, 0] = ids[0]
    return chunks


def _tokens(tokenizer: Any, text: str) -> Iterator[list[int]]:
    """The ids of the whole text, from windows that overlap.

    A window's ends are tokenized as if the text ended there. So one hands over to the next in the middle of
    their overlap, if they agree on all the tokens around that place, and otherwise it grows.
    """

    def window(start: int, size: int) -> list[tuple[int, int]]:
        """Each token's place in the text, and its id."""
        found = tokenizer(
            text[start : start + size], split_special_tokens=True, verbose=False, return_offsets_mapping=True
        )
        spans = zip(found["offset_mapping"], found["input_ids"], strict=True)
        # The token that closes a text has no span.
        return [
            (start + (first if last or not index else size), id_)
            for index, ((first, last), id_) in enumerate(spans)
        ]

    start, size, done, overlap = 0, _WINDOW, -1, _WINDOW // 8
    current = window(start, size)
    while start + size < len(text):
        following = window(start + size - overlap, _WINDOW)
        middle = start + size - overlap // 2
        near = [
            [token for token in each if abs(token[0] - middle) < overlap // 4]
            for each in (current, following)
        ]
        if near[0] and near[0] == near[1]:
            yield [id_ for place, id_ in current if done <= place < middle]
            start, size, done, current = start + size - overlap, _WINDOW, middle, following
        else:
            current = window(start, size := 2 * size)
    yield [id_ for place, id_ in current if place >= done]


@torch.inference_mode()
def score(model: Any, base: Any, chunks: torch.Tensor, progress: Callable[[int], object]) -> Scores:
    """Score the second half of each chunk, so that every token has half a chunk of context or more."""
    first = chunks.shape[1] // 2
    results: list[torch.Tensor] = []
    for index, chunk in enumerate(chunks):
        progress(index)
        targets = chunk[first + 1 :, None].to(model.device)
        logits = [
            each(chunk[None, :-1].to(each.device), logits_to_keep=len(targets), use_cache=False)
            .logits[0, -len(targets) :]
            .split(_SCORED_AT_ONCE)
            for each in (model, base)
            if each is not None
        ]
        results += map(_compare, targets.split(_SCORED_AT_ONCE), *logits)
    return Scores(*torch.cat(results, 1))


def _compare(targets: torch.Tensor, logits: torch.Tensor, base: torch.Tensor | None = None) -> torch.Tensor:
    if base is not None:  # a converter may pad the vocabulary
        shared = min(logits.shape[1], base.shape[1])
        logits, base = logits[:, :shared], base[:, :shared]
    ours = check_finite(logits).double().log_softmax(-1)
    values = [-ours.gather(1, targets)[:, 0]]
    if base is not None:
        theirs = check_finite(base).double().log_softmax(-1)
        divergences = (theirs.exp() * (theirs - ours)).sum(-1)
        values += [-theirs.gather(1, targets)[:, 0], divergences, ours.argmax(-1) == theirs.argmax(-1)]
    return torch.stack(values).cpu()
