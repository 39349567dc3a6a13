"""Choosing the next token as transformers would, without sorting or drawing for a whole vocabulary."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

_BLOCK = 128  # logits that share a maximum, in the search for the largest few
NO_TOKEN = "the model's logits are NaN or infinite; its weights or its metadata may be damaged"


@dataclass(frozen=True)
class Sampler:
    """The settings apply in this order. A temperature of zero takes the likeliest token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def choose(self, logits: np.ndarray, draw: float) -> int:
        """`draw` is the token's one random number, from 0 to 1."""
        if not self.temperature:
            if math.isnan(logits[token := int(logits.argmax())]):  # which finds a NaN first
                raise ValueError(NO_TOKEN)
            return token
        tokens = _largest(logits, self.top_k) if 0 < self.top_k < len(logits) else None
        scores = logits if tokens is None else logits[tokens]
        if not len(scores) or not np.isfinite(peak := scores.max()):
            raise ValueError(NO_TOKEN)
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((scores - peak) / np.float32(min(max(self.temperature, 1e-30), 1e30)))
        least = max(self.min_p, _least_in_nucleus(weights, self.top_p) if self.top_p < 1 else 0)
        if least:
            (kept,) = (weights >= least).nonzero()
            weights, tokens = weights[kept], kept if tokens is None else tokens[kept]
        place = _pick(weights, draw)
        return place if tokens is None else int(tokens[place])


def log_probability(logits: np.ndarray, token: int) -> float:
    with np.errstate(under="ignore"):
        shifted = logits - logits.max()
        return float(shifted[token]) - math.log(np.exp(shifted).sum(dtype=np.float64))


def _largest(row: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest, and of any that tie with them. A NaN leaves none."""
    whole = len(row) - len(row) % _BLOCK
    peaks = np.append(row[:whole].reshape(_BLOCK, -1).max(0), row[whole:])
    if np.isnan(peaks).any():
        return np.empty(0, np.intp)
    # So many are at least as large as that block's maximum, and few more.
    (places,) = (row >= (np.partition(peaks, -count)[-count] if count <= len(peaks) else -np.inf)).nonzero()
    return places[row[places] >= np.partition(row[places], -count)[-count]]


def _least_in_nucleus(weights: np.ndarray, top_p: float) -> float:
    """The smallest weight among the largest that together reach `top_p` of the total."""
    total = float(weights.sum())
    # All that are below this bound together fall short of what is left out, so they need no sorting.
    likely = np.sort(weights[weights >= min(1.0, (1 - top_p) * total / len(weights))])[::-1]
    last = int(np.searchsorted(likely.cumsum(dtype=np.float64), top_p * total))
    return float(likely[min(last, len(likely) - 1)])


def _pick(weights: np.ndarray, draw: float) -> int:
    """The place at which the running sum passes `draw` of the total: first its block, then within that."""
    sums = weights
    if len(weights) > _BLOCK:
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    running = sums.cumsum(dtype=np.float64)
    place = int(np.searchsorted(running, min(draw * running[-1], np.nextafter(running[-1], 0)), "right"))
    if sums is weights:
        return place
    start = place * _BLOCK
    within = max(0.0, 1 - (running[place] - draw * running[-1]) / float(sums[place]))
    return start + _pick(weights[start : start + _BLOCK], within)
