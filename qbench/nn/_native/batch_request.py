"""One request of transformers' continuous batching, as a call for the scheduler."""

from __future__ import annotations

import copy
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers.generation.continuous_batching import RequestStatus

from qbench._decoding import options
from qbench._decoding.answer import Request, Rules
from qbench._decoding.call import Call
from qbench._decoding.runner import Runner
from qbench._decoding.sampling import NO_TOKEN, Sampler, log_probability
from qbench.nn import _private
from qbench.nn._native.decoding import processed, sampler_for

OWN_SETTINGS = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}


@dataclass(frozen=True)
class _Delegating(Sampler):
    chooser: Callable[[np.ndarray, float], int] = field(kw_only=True)

    def choose(self, logits: np.ndarray, draw: float) -> int:
        return self.chooser(logits, draw)


class BatchRequest:
    """The scheduler asks it for each token in turn, also within a draft, and it hands each on at once."""

    def __init__(self, manager: Any, runner: Runner, state: Any, fork: int) -> None:
        """`state` is transformers' `RequestState`. `fork` tells the answers to one prompt apart."""
        self.name, self._state, self._router = state.request_id, state, manager.output_router
        ids: Any = options.prompt(state.initial_tokens)
        context = runner.graph.context
        if not 0 < len(ids) <= context:
            raise ValueError(f"a prompt must have from 1 to {context:,} tokens, not {len(ids):,}")
        self._ids = array("q", ids)
        runner.check_ids(self._ids)
        self._room = context - len(ids)
        if state.max_new_tokens is not None:
            self._room = min(self._room, options.count("max_new_tokens", state.max_new_tokens))
        own = dict(state.logit_processor_kwargs)
        seed = options.count("seed", own.pop("seed")) + (fork << 64)
        config = _config_for(manager, state, own)
        self._wants_logprobs = manager.continuous_batching_config.return_logprobs
        self._sampler = Sampler(float(config.do_sample))
        self._processors = _private.logits_processors(manager.model, config, len(ids))
        if config.do_sample and not self._wants_logprobs:  # which are those after the filters
            self._sampler, self._processors = sampler_for(self._processors)
        self._ends = frozenset(config.eos_token_id or ())
        rules = Rules(
            _Delegating(self._sampler.temperature, chooser=self._choose),
            self._ends,
            is_streamed=state.streaming,
        )
        self.call = Call([Request(array("i", self._ids), self._room, seed)], rules)
        state.status = RequestStatus.DECODING

    def conclude(self) -> None:
        if self.call.error:
            self.fail(self.call.error)
        elif not self._room:
            self._deliver(RequestStatus.FINISHED)

    def fail(self, error: Exception) -> None:
        if self._state.status < RequestStatus.FINISHED:
            self._router.fail_and_deliver(self._state, error)

    def _choose(self, logits: np.ndarray, draw: float) -> int:
        state, scores = self._state, logits
        if self._processors:
            scores = (
                processed(self._processors, np.array([self._ids]), logits[None].copy())[0].float().numpy()
            )
        if not math.isfinite(logits[token := self._sampler.choose(scores, draw)]):
            raise ValueError(NO_TOKEN)
        self._ids.append(token)
        state.update_and_check_completion(
            token, log_probability(scores, token) if self._wants_logprobs else None
        )
        if token in self._ends or len(state.generated_tokens) == self._room:
            self._deliver(RequestStatus.FINISHED)
        elif state.streaming:
            self._deliver(RequestStatus.DECODING)
        return token

    def _deliver(self, status: Any) -> None:
        self._state.status = status
        self._router.deliver(self._state.to_generation_output())


def _config_for(manager: Any, state: Any, own: dict[str, Any]) -> Any:
    """The manager's settings with the request's on top. End tokens and banned ones default to the model's."""
    if unknown := own.keys() - OWN_SETTINGS:
        raise TypeError(f"a request can set {', '.join(OWN_SETTINGS)} and seed, but not {min(unknown)}")
    config, model = copy.copy(manager.generation_config), manager.model.generation_config
    vars(config).update(own)
    is_greedy = config.temperature == 0 or config.top_k == 1
    config.do_sample = bool(config.do_sample or "temperature" in own) and not is_greedy
    ends = model.eos_token_id if state.eos_token_id is None else state.eos_token_id
    config.eos_token_id = [int(each) for each in np.ravel(-1 if ends is None else ends) if each >= 0] or None
    config.pad_token_id = 0  # nothing is padded, but transformers warns of a missing one
    if config.suppress_tokens is None:
        config.suppress_tokens = model.suppress_tokens
    return config
