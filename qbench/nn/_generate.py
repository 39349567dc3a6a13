"""A model's `generate`: transformers prepares the call, and greedy or sampled decoding runs in our loop.

Saved models name `NativeGenerate` here.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from qbench._arrays import as_numpy
from qbench._errors import import_for_models
from qbench._torch import private
from qbench.nn import _calls
from qbench.nn._decoding import Decoding
from qbench.nn._forward import NativeForward, log
from qbench.nn._sampling import Sampler
from qbench.nn._step import Step

_OTHER_LOOPS = ("assistant_model", "custom_generate", "synced_gpus")
_OTHER_MODES = (
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "use_mtp",
    "penalty_alpha",
    "dola_layers",
    "constraints",
    "force_words_ids",
)


def attach(model: Any, precision: str) -> None:
    """As attributes of the instance, so that its class stays transformers' own."""
    model.forward = NativeForward(model, precision)
    model.generate = NativeGenerate(model.forward)


class NativeGenerate:
    def __init__(self, forward: NativeForward) -> None:
        self._forward = forward

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeGenerate, (self._forward,)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(type(self._forward.model).generate, self._forward.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # transformers passes a function of ours no streamer, and checks no options that it would get.
        def decode(*given: Any, **prepared: Any) -> Any:
            return self._decode(kwargs.get("streamer"), *given, **prepared)

        with self._forward.checked_once() as step:
            if isinstance(step, Step) and len(args) < 2 and self._is_plain(kwargs):
                kwargs["custom_generate"] = decode
            return self.__wrapped__(*args, **kwargs)

    def _is_plain(self, kwargs: dict[str, Any]) -> bool:
        """Whether the call asks for greedy or sampled decoding, of a model whose calls nobody watches."""
        model = self._forward.model
        is_watched = vars(model).get("forward") is not self._forward or private.forward_hooks(model)
        configs = (kwargs.get("generation_config"), model.generation_config)

        def setting(name: str) -> Any:
            return kwargs.get(name, next(filter(None, (getattr(each, name, None) for each in configs)), None))

        if is_watched or any(map(kwargs.get, _OTHER_LOOPS)):
            return False
        return (setting("num_beams") or 1) == 1 and not any(map(setting, _OTHER_MODES))

    def _decode(self, streamer: Any, model: Any, input_ids: Any, **prepared: Any) -> Any:
        given = dict(prepared)
        config, processors, criteria = map(
            given.pop, ("generation_config", "logits_processor", "stopping_criteria")
        )
        given |= {name: True for name in _calls.EXTRA_OUTPUTS if getattr(config, name, None)}
        cache, step = _calls.cache_in(given), None
        if config.use_cache and cache is not None and given.get("inputs_embeds") is None:
            given |= _uncached(input_ids, cache.get_seq_length(), given, config)
            step = self._forward.step_for(given)
        if step is None:
            log.debug("decoding in transformers' loop")
            return model._sample(input_ids, streamer=streamer, **prepared)
        log.debug("decoding in qbench's loop")
        ids, is_dict = as_numpy(given["input_ids"], "input_ids"), config.return_dict_in_generate
        buffer, positions = _calls.prepare(step, cache, ids, given)
        decoding = Decoding(
            Sampler(processors, samples=config.do_sample, keeps_scores=is_dict and config.output_scores),
            criteria,
            None if config._pad_token_tensor is None else int(config._pad_token_tensor),
            streamer,
            [] if is_dict and config.output_scores else None,
            [] if is_dict and config.output_logits else None,
        )
        try:
            sequences = decoding.run(step, buffer, as_numpy(input_ids), ids, positions)
        finally:
            buffer.publish(cache)
        if streamer is not None:
            streamer.end()
        if not is_dict:
            return sequences
        kind = import_for_models("transformers.generation").GenerateDecoderOnlyOutput
        scores, logits = (each and tuple(each) for each in (decoding.scores, decoding.logits))
        return kind(sequences=sequences, scores=scores, logits=logits, **{_calls.cache_field(kind): cache})


def _uncached(ids: Any, past: int, given: dict[str, Any], config: Any) -> dict[str, Any]:
    """The ids that the cache lacks, and their positions."""
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    # Ids as long as their mask are the whole text. Otherwise they are only what the cache lacks.
    if (getattr(config, "_mask_length", -1) if mask is None else mask.shape[1]) == ids.shape[1]:
        ids = ids[:, past:]
    return {"input_ids": ids, "position_ids": None if positions is None else positions[..., -ids.shape[1] :]}
