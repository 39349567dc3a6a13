"""A model's `generate`: transformers prepares the call, and greedy or sampled decoding runs in our loop."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from qbench._arrays import as_numpy
from qbench._errors import import_for_models
from qbench._torch import private
from qbench.nn import _pickles, _private
from qbench.nn._native import calls, kv_cache, lending
from qbench.nn._native.decoding import Decoding
from qbench.nn._native.encoder import NativeEncoder
from qbench.nn._native.forward import Method, NativeForward, log
from qbench.nn._native.step import Step
from qbench.nn._native.traceable import is_unpatched

_OTHER_LOOPS = ("assistant_model", "custom_generate")
_OTHER_MODES = (
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "use_mtp",
    "penalty_alpha",
    "dola_layers",
    "constraints",
    "force_words_ids",
    "token_healing",  # which gets no tokenizer from transformers when the loop is not its own
)


def attach(model: Any, precision: str) -> None:
    """As attributes of the instance, so that its class stays transformers' own."""
    generates = hasattr(type(model), "generate")
    forward = (NativeForward if generates else NativeEncoder)(model, precision)
    ours: dict[str, Any] = {"forward": forward}
    if generates:
        ours["generate"] = NativeGenerate(forward)
        ours["init_continuous_batching"] = functools.partial(_init_continuous_batching, forward)

    def reduce(protocol: int) -> tuple[Any, ...]:
        """So that even a shallow copy gets methods of its own."""
        state = {
            key: value for key, value in model.__getstate__().items() if value is not ours.get(key, ours)
        }
        return _pickles.call, ("new_model", type(model), precision), state

    ours["__reduce_ex__"] = reduce
    vars(model).update(ours)


def new_model(kind: Any, precision: str) -> Any:
    attach(model := object.__new__(kind), precision)
    return model


@torch.no_grad()
def _init_continuous_batching(
    forward: NativeForward,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> Any:
    """Where `generate_batch` gets its manager from."""
    from qbench.nn._native.batching import NativeManager  # which needs transformers

    model, configs = forward.model.eval(), (generation_config, continuous_batching_config)
    if _private.has_kept_manager(model) or (step := forward.step_for_ids()) is None:
        return type(model).init_continuous_batching(model, *configs, workload_hints)
    return NativeManager(forward, step, *configs)


class NativeGenerate(Method):
    name = "generate"

    def __init__(self, forward: NativeForward) -> None:
        self._forward = forward

    @property
    def model(self) -> Any:
        return self._forward.model

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.call, ("NativeGenerate", self._forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # transformers passes a function of ours no streamer, and checks no options that it would get.
        def decode(*given: Any, **prepared: Any) -> Any:
            return self._decode(kwargs.get("streamer"), *given, **prepared)

        with self._forward.checked_once() as step:
            ids: Any = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
            mask = kwargs.get("attention_mask")
            takes_our_loop = isinstance(step, Step) and len(args) < 2 and self._is_plain(kwargs)
            if _is_matrix(ids) and (mask is None or _is_matrix(mask)) and kwargs.get("inputs_embeds") is None:
                if isinstance(step, Step) and len(args) < 4 and kwargs.get("custom_generate") is None:
                    longest = ids.shape[1] if mask is None else int((as_numpy(mask) != 0).sum(1).max())
                    _add_criterion(
                        kwargs, _ContextEnd(self._forward, ids.shape[1] + step.graph.context - longest)
                    )
                if not takes_our_loop:  # which does this once transformers has accepted the call
                    _forget_other_text(calls.cache_in(kwargs), ids, mask)
            if takes_our_loop:
                kwargs["custom_generate"] = decode
                self._take_stop_strings(kwargs)
            return self.__wrapped__(*args, **kwargs)

    def _setting(self, kwargs: dict[str, Any], name: str) -> Any:
        configs = (kwargs.get("generation_config"), self.model.generation_config)
        return kwargs.get(name, next(filter(None, (getattr(each, name, None) for each in configs)), None))

    def _is_plain(self, kwargs: dict[str, Any]) -> bool:
        """Whether the call asks for greedy or sampled decoding, of a model whose calls nobody watches."""
        model = self.model
        is_watched = vars(model).get("forward") is not self._forward or private.forward_hooks(model)
        methods = (getattr(model, name) for name in _private.LOOP_METHODS if hasattr(model, name))
        if (
            is_watched
            or not all(map(is_unpatched, methods))
            or kwargs.get("synced_gpus")
            or any(kwargs.get(name) is not None for name in _OTHER_LOOPS)
        ):
            return False
        has_other_mode = any(self._setting(kwargs, name) for name in _OTHER_MODES)
        return (self._setting(kwargs, "num_beams") or 1) == 1 and not has_other_mode

    def _take_stop_strings(self, kwargs: dict[str, Any]) -> None:
        """As a criterion, since transformers would drop the tokenizer on the way to a loop of ours."""
        stops, tokenizer = self._setting(kwargs, "stop_strings"), kwargs.get("tokenizer")
        if stops is None or tokenizer is None:
            return
        _add_criterion(kwargs, import_for_models("transformers").StopStringCriteria(tokenizer, stops))
        if getattr(kwargs.get("generation_config"), "stop_strings", None) is not None:
            kwargs["generation_config"] = copy.copy(kwargs["generation_config"])
            kwargs["generation_config"].stop_strings = None
        if "stop_strings" in kwargs or self.model.generation_config.stop_strings is not None:
            kwargs["stop_strings"] = None

    def _decode(self, streamer: Any, model: Any, input_ids: Any, **prepared: Any) -> Any:
        given = dict(prepared)
        config, processors, criteria = map(
            given.pop, ("generation_config", "logits_processor", "stopping_criteria")
        )
        given |= {name: True for name in calls.EXTRA_OUTPUTS if getattr(config, name, None)}
        cache, step, batch = calls.cache_in(given), None, None
        if config.use_cache and cache is not None and given.get("inputs_embeds") is None:
            if (
                given.get("attention_mask") is not None
                or _private.dropped_mask_length(config) == input_ids.shape[1]
            ):
                _forget_other_text(cache, input_ids, given.get("attention_mask"))
            given |= _uncached(input_ids, kv_cache.length_of(cache), given, config)
            step = self._forward.step_for(given, more := max(1, config.max_length - input_ids.shape[1]))
            batch = step and calls.batch_of(step, cache, given, 1)
        if not (step and batch and _suits_our_loop(step, batch, more)):
            log.debug("decoding in transformers' loop")
            return _private.sample(model, input_ids, streamer=streamer, **prepared)
        log.debug("decoding in qbench's loop")
        is_seen = config.return_dict_in_generate or _private.is_from_caller(cache)
        criteria = [each for each in criteria if not isinstance(each, _ContextEnd)]  # it knows each row's end
        decoding = Decoding(step, config, processors, criteria, streamer, cache if is_seen else None)
        sequences = decoding.run(as_numpy(input_ids), batch)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return sequences
        kind = import_for_models("transformers.generation").GenerateDecoderOnlyOutput
        scores, logits = (each and tuple(each) for each in (decoding.scores, decoding.logits))
        return kind(sequences=sequences, scores=scores, logits=logits, **{calls.cache_field(kind): cache})


@dataclass
class _ContextEnd:
    """For transformers' loops on the native step: all stop when one reaches the context's end."""

    forward: NativeForward
    columns: int

    def __call__(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        is_full = ids.shape[1] >= self.columns and self.forward.ran_natively
        return torch.full((len(ids),), is_full, device=ids.device)


def _is_matrix(value: Any) -> bool:
    return calls.is_matrix(value) and value.numel() > 0


def _forget_other_text(cache: Any, ids: Any, mask: Any) -> None:
    """Ids as long as their mask are the whole text. Otherwise they are only what the cache lacks."""
    if calls.is_dynamic(cache) and _is_matrix(ids) and (mask is None or mask.shape == ids.shape):
        is_real = np.ones(ids.shape, bool) if mask is None else as_numpy(mask, "attention_mask") != 0
        lending.forget_other_text(cache, as_numpy(ids, "input_ids"), is_real)


def _add_criterion(kwargs: dict[str, Any], criterion: Any) -> None:
    criteria = [*(kwargs.get("stopping_criteria") or ()), criterion]
    kwargs["stopping_criteria"] = import_for_models("transformers").StoppingCriteriaList(criteria)


def _suits_our_loop(step: Step, batch: calls.Batch, more: int) -> bool:
    """It needs a token in each row, and cannot read a caller's cache again for LongRoPE."""
    for feed in batch.feeds.values():
        assert feed.positions is not None
        lengths = (feed.positions[-1] + 1, feed.positions[-1] + more)
        if feed.context.length and set(map(step.takes_long_rope, lengths)) != {feed.context.has_long_rope}:
            return False
    return len(batch.feeds) == len(batch.is_real)


def _uncached(ids: Any, past: int, given: dict[str, Any], config: Any) -> dict[str, Any]:
    """The ids that the cache lacks, and their positions."""
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if (_private.dropped_mask_length(config) if mask is None else mask.shape[1]) == ids.shape[1]:
        ids = ids[:, past:]
    return {"input_ids": ids, "position_ids": None if positions is None else positions[..., -ids.shape[1] :]}
