"""What transformers' `generate` has prepared, as a caller of the decoding loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from qbench._decoding.loop import Text, in_lockstep
from qbench._decoding.sampling import Sampler
from qbench._graph import throttle
from qbench.nn import _private
from qbench.nn._native import lending
from qbench.nn._native.calls import Batch
from qbench.nn._native.step import Step
from qbench_kernels.codegen import threads

_LEAST_ROOM = 256  # tokens; a longer text grows by half
# transformers applies these last, in this order. Each is known by the attribute that has its setting.
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}


def sampler_for(processors: Sequence[Any]) -> tuple[Sampler, list[Any]]:
    """A sampler that takes over the last of some logits processors, and those that still have to run."""
    left, settings = list(processors), {"temperature": 1.0}
    for name, setting in reversed(_WARPERS.items()):
        if left and _kind(left[-1]) == name and _is_plain(left[-1]):
            settings[setting] = getattr(left.pop(), setting)
    return Sampler(**settings), left  # type: ignore[arg-type]


def processed(processors: Sequence[Any], ids: np.ndarray, logits: np.ndarray) -> torch.Tensor:
    text, scores = torch.from_numpy(ids), torch.from_numpy(logits)
    torch.get_num_threads()  # a thread's first use of torch sets OpenMP's count, and so must not come later
    with threads.torch_on(throttle.shared(threads.get_num_threads()).threads):  # the count of the steps
        for processor in processors:
            scores = processor(text, scores)
    return scores


def _kind(value: Any) -> str:
    return type(value).__name__ if type(value).__module__.startswith("transformers.") else ""


def _is_plain(warper: Any) -> bool:
    return (
        getattr(warper, "min_tokens_to_keep", 1) == 1 and getattr(warper, "filter_value", -np.inf) == -np.inf
    )


class Decoding:
    """`cache` is None if the caller will never see it. Lists of `scores` and `logits` get each step's."""

    def __init__(
        self, step: Step, config: Any, processors: Any, criteria: Any, streamer: Any, cache: Any
    ) -> None:
        self._step, self._streamer, self._cache = step, streamer, cache
        self.scores: Any = [] if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = [] if config.return_dict_in_generate and config.output_logits else None
        self._sampler, self._processors = Sampler(float(bool(config.do_sample))), list(processors)
        if config.do_sample and self.scores is None:
            self._sampler, self._processors = sampler_for(processors)
        self._ends, self._most, self._criteria = set[int](), np.inf, []
        for criterion in criteria:
            if _kind(criterion) == "MaxLengthCriteria":
                self._most = min(self._most, criterion.max_length)
            elif _kind(criterion) == "EosTokenCriteria":
                self._ends.update(criterion.eos_token_id.flatten().tolist())
            else:
                self._criteria.append(criterion)
        # As in transformers, a sequence that has stopped goes on if there is no end token.
        self._pad = (
            _private.pad_token(config) if any(hasattr(each, "eos_token_id") for each in criteria) else None
        )

    def run(self, prompt: np.ndarray, batch: Batch) -> torch.Tensor:
        """The whole sequences. `batch` has the tokens of `prompt` that the cache lacks."""
        (count, length), self._rows = prompt.shape, batch.rows
        ids, is_live = np.pad(prompt.astype(np.int64), ((0, 0), (0, _LEAST_ROOM))), [True] * count
        texts = [Text(each.context, each.ids, each.positions, each.anchor) for each in batch.feeds.values()]
        # The length at which each sequence reaches the end of the context.
        ends = [length + self._step.graph.context - 1 - text.last_position for text in texts]
        # Unless somebody sees its logits or its cache, a sequence that has stopped takes no more steps.
        can_leave = self._pad is not None and self._cache is None
        most, steps = min(self._most, max(ends) if can_leave else min(ends)), 0
        is_watched = self._processors or self._criteria or self._streamer is not None
        for steps, logits in enumerate(in_lockstep(self._step, texts), 1):
            if is_watched or steps == 1:  # an interrupted call keeps at least its prompt
                self._publish(texts, batch, steps)
            if len(logits) < count:
                running, logits = logits, np.zeros((count, logits.shape[1]), np.float32)
                logits[is_live] = running
            tokens = self._choose(ids[:, :length], logits, is_live)
            if length == ids.shape[1]:
                ids = np.pad(ids, ((0, 0), (0, length // 2)))
            ids[:, length], length = tokens, length + 1
            for criterion in self._criteria:
                is_done = criterion(
                    torch.tensor(ids[:, :length]), None if self.scores is None else tuple(self.scores)
                )
                is_live = (np.array(is_live) & ~np.asarray(is_done, bool)).tolist()
            if self._streamer is not None:
                self._streamer.put(torch.tensor(tokens, device="cpu"))
            for number, text in enumerate(texts):
                text.append(tokens[number])
                if tokens[number] in self._ends or length >= ends[number]:
                    is_live[number] = False
                text.is_done = can_leave and not is_live[number]
            if length >= most or not any(is_live):
                break
        self._publish(texts, batch, steps)
        return torch.from_numpy(ids[:, :length].copy())

    def _publish(self, texts: list[Text], batch: Batch, steps: int) -> None:
        """Give the caller's cache what so many steps have read."""
        if self._cache is not None:
            read = np.concatenate([batch.is_real, np.ones((len(texts), steps - 1), bool)], 1)
            new = read[:, self._rows.columns - batch.rows.columns :]
            self._rows = lending.advance(
                self._step, self._cache, self._rows, [text.context for text in texts], new
            )

    def _choose(self, ids: np.ndarray, logits: np.ndarray, is_live: list[bool]) -> list[int]:
        if self.logits is not None:
            self.logits.append(torch.from_numpy(logits.copy()))
        if self._processors or self.scores is not None:
            scores = processed(self._processors, ids.copy(), logits)  # which they may keep
            if self.scores is not None:
                self.scores.append(scores)
            logits = scores.detach().float().numpy()
        draws = [0.0] * len(ids)
        if self._sampler.temperature:
            draws = torch.rand(len(ids), dtype=torch.float64, device="cpu").tolist()
        return [
            self._sampler.choose(row, draw) if live or self._pad is None else self._pad
            for row, draw, live in zip(logits, draws, is_live, strict=True)
        ]
