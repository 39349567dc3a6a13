"""A text's chunks, and how well a model predicts them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from qbench.nn._text import check_finite

SHORTEST_CHUNK = 4  # whose second half has a token to predict
_SCORED_AT_ONCE = 32  # tokens, since each has a whole vocabulary of float64
_WINDOW = 1 << 16  # characters that are tokenized at a time, since each takes the tokenizer some 250 bytes


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error, or NaN if there are too few tokens for one


@dataclass
class Scores:
    """A value for each scored token. The last three are there only with a base model."""

    losses: torch.Tensor
    base_losses: torch.Tensor | None = None
    divergences: torch.Tensor | None = None
    agreements: torch.Tensor | None = None

    def estimates(self) -> dict[str, Estimate]:
        """By their names in a record."""
        found = {"perplexity": _geometric_mean(self.losses)}
        if self.base_losses is None or self.divergences is None or self.agreements is None:
            return found
        return found | {
            "base_perplexity": _geometric_mean(self.base_losses),
            "perplexity_ratio": _geometric_mean(self.losses - self.base_losses),
            "kl": _mean(self.divergences),
            "kl_p99": _quantile(self.divergences, 0.99),
            "same_top_token": _mean(self.agreements),
        }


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
    if not getattr(tokenizer, "is_fast", False):  # one in Python does not say where its tokens lie
        yield tokenizer.encode(text, split_special_tokens=True, verbose=False)
        return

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
def predict(model: Any, chunk: torch.Tensor) -> torch.Tensor:
    """The logits for the second half of a chunk, so that every token has half a chunk of context or more."""
    count = len(targets_in(chunk))
    logits = model(chunk[None, :-1].to(model.device), logits_to_keep=count, use_cache=False).logits
    return check_finite(logits[0, -count:])


def targets_in(chunk: torch.Tensor) -> torch.Tensor:
    return chunk[len(chunk) // 2 + 1 :]


@torch.inference_mode()
def score(chunk: torch.Tensor, logits: torch.Tensor, base: torch.Tensor | None = None) -> torch.Tensor:
    """A row for each field of `Scores` that there is, and a column for each token."""
    tensors = [targets_in(chunk)[:, None], logits, *([] if base is None else [base])]
    parts = zip(*(each.split(_SCORED_AT_ONCE) for each in tensors), strict=True)
    return torch.cat([_compare(*(each.to(logits.device) for each in part)) for part in parts], 1)


def _compare(targets: torch.Tensor, logits: torch.Tensor, base: torch.Tensor | None = None) -> torch.Tensor:
    if base is not None:  # a converter may pad the vocabulary
        shared = min(logits.shape[1], base.shape[1])
        logits, base = logits[:, :shared], base[:, :shared]
    ours = logits.double().log_softmax(-1)
    values = [-ours.gather(1, targets)[:, 0]]
    if base is not None:
        theirs = base.double().log_softmax(-1)
        divergences = (theirs.exp() * (theirs - ours)).sum(-1)
        values += [-theirs.gather(1, targets)[:, 0], divergences, ours.argmax(-1) == theirs.argmax(-1)]
    return torch.stack(values).cpu()


def _mean(values: torch.Tensor) -> Estimate:
    error = float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return Estimate(float(values.mean()), error)


def _geometric_mean(logarithms: torch.Tensor) -> Estimate:
    value = float(logarithms.mean().exp())
    return Estimate(value, value * _mean(logarithms).error)


def _quantile(values: torch.Tensor, share: float) -> Estimate:
    """The count below it is binomial, so its error is half the span of one deviation to either side."""
    step = math.sqrt(share * (1 - share) / len(values))
    low, middle, high = np.quantile(
        values.numpy(), np.clip([share - step, share, share + step], 0, 1)
    ).tolist()
    return Estimate(middle, (high - low) / 2 if share + step <= 1 else math.nan)
