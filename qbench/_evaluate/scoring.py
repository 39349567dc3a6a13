"""How well a model predicts the chunks of a text."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

_SCORED_AT_ONCE = 32  # tokens, since each has a whole vocabulary of float64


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
        """Each statistic, under the name that a stored run gives it."""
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


def check_finite(logits: torch.Tensor) -> torch.Tensor:
    """Minus infinity may rule out some tokens, but not all."""
    if not logits.amax(-1).isfinite().all():
        raise ValueError("the model's logits are NaN or infinite; its weights or its metadata are damaged")
    return logits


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
