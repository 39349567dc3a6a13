"""Choosing the next token as transformers would, without sorting or drawing for a whole vocabulary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_BLOCK = 128  # logits that share a maximum, in the search for the largest few
# transformers applies these last, in this order. Each is known by the attribute that has its setting.
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_NO_TOKEN = (
    "there is no token to choose, as the logits are NaN or infinite; "
    'if keys or values have overflowed the float16 cache, precision="float" avoids that'
)


class Sampler:
    """It takes over the last of some logits processors, and `processors` are those that still have to run."""

    def __init__(
        self,
        processors: Sequence[Any],
        *,
        samples: bool,
        keeps_scores: bool,
        random: torch.Generator | None = None,
    ) -> None:
        self.processors, self._samples = list(processors), samples
        self._random = random  # without one, torch's seed decides
        self._settings = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        for name, setting in reversed(_WARPERS.items()) if samples and not keeps_scores else ():
            if self.processors and _is_plain(last := self.processors[-1], name):
                self._settings[setting] = getattr(last, setting)
                self.processors.pop()

    def choose(self, scores: np.ndarray) -> list[int]:
        """A token for each row."""
        if not self._samples:
            tokens: list[int] = scores.argmax(1).tolist()  # which finds a NaN first
            if any(math.isnan(scores[place]) for place in enumerate(tokens)):
                raise ValueError(_NO_TOKEN)
            return tokens
        draws = torch.rand(len(scores), dtype=torch.float64, device="cpu", generator=self._random).tolist()
        return [self._draw(row, draw, **self._settings) for row, draw in zip(scores, draws, strict=True)]

    @staticmethod
    def _draw(
        row: np.ndarray, draw: float, temperature: float, top_k: Any, top_p: float, min_p: float
    ) -> int:
        tokens = _largest(row, top_k) if 0 < top_k < len(row) else None
        scores = row if tokens is None else row[tokens]
        if not len(scores) or not np.isfinite(peak := scores.max()):
            raise ValueError(_NO_TOKEN)
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((scores - peak) / np.float32(temperature))
        least = max(min_p, _least_in_nucleus(weights, top_p) if top_p < 1 else 0)
        if least:
            (kept,) = (weights >= least).nonzero()
            weights, tokens = weights[kept], kept if tokens is None else tokens[kept]
        place = _pick(weights, draw)
        return place if tokens is None else int(tokens[place])


def _is_plain(processor: Any, name: str) -> bool:
    kind = type(processor)
    is_own = kind.__name__ == name and kind.__module__.startswith("transformers.")
    return (
        is_own
        and getattr(processor, "min_tokens_to_keep", 1) == 1
        and getattr(processor, "filter_value", -np.inf) == -np.inf
    )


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
