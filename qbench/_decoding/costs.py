"""What a step of so many tokens costs on this machine, learned from the steps that run anyway.

A Kalman filter follows the logarithms of the times of some sizes. They drift together, as a text grows or the
machine gets busy, so the ratios between them stay right even for sizes that have not run for a while.
"""

from __future__ import annotations

import collections
import math

import numpy as np

from qbench._decoding.runner import MOST_TOKENS

_SIZES = np.array([*range(1, 17), 20, 24, 32, 48, 64, 96, 128, 192, 256, MOST_TOKENS])
_LOGS, _EVERY = np.log(_SIZES), np.log(np.arange(1, MOST_TOKENS + 1))
# Each row gives one size's log-time from those of `_SIZES`.
_BLENDS = np.stack([np.interp(_EVERY, _LOGS, unit) for unit in np.eye(len(_SIZES))], 1)
# Neighbouring sizes err alike, but for the jumps where a matmul takes another tile.
_DOUBT = 0.05 * np.exp(-np.abs(_LOGS - _LOGS[:, None]) / 2) + 0.002 * np.eye(len(_SIZES))
_DRIFT = 0.03**2 + 1e-3 * _DOUBT
_NOISE, _OUTLIER = 0.08**2, 2.0  # a step's variance, and the standard deviations past which it is cut
_ALWAYS_SEEN, _LOOKING_SECONDS = 4, 0.025  # past a size's first few steps, quick ones are only sampled


class StepCosts:
    def __init__(self, is_timed: bool = True) -> None:
        """One that is not timed keeps its first guess, in which reading the weights costs seven tokens."""
        self._logs, self._covariance = np.log((_SIZES + 7) / 8), _DOUBT + 100
        self._is_timed, self._counts, self._unseen = is_timed, collections.Counter[int](), 0.0
        self._seconds = np.exp(np.interp(_EVERY, _LOGS, self._logs))
        self.is_known = not is_timed

    def __call__(self, tokens: int) -> float:
        return self._seconds.item(min(tokens, MOST_TOKENS) - 1) * max(1, tokens / MOST_TOKENS)

    def record(self, tokens: int, seconds: float) -> None:
        self._counts[tokens] = count = self._counts[tokens] + 1
        self._unseen += seconds
        # A size's first step also takes the time to prepare it.
        if count == 1 or not self._is_timed or tokens > MOST_TOKENS:
            return
        if count > _ALWAYS_SEEN and self._unseen < _LOOKING_SECONDS:
            return
        blend, covariance = _BLENDS[tokens - 1], self._covariance + _DRIFT
        shared = covariance @ blend
        variance = shared @ blend + _NOISE
        limit = _OUTLIER * math.sqrt(variance)
        surprise = min(max(math.log(max(seconds, 1e-9)) - blend @ self._logs, -limit), limit)
        self._logs = self._logs + shared * (surprise / variance)
        self._covariance = covariance - np.outer(shared, shared / variance)
        self._seconds, self._unseen, self.is_known = np.exp(np.interp(_EVERY, _LOGS, self._logs)), 0.0, True
