"""A model's `generate`: transformers prepares the call, and greedy or sampled decoding runs in our loop.

Saved models name `new_model` here, and perhaps `NativeGenerate`.
"""

from __future__ import annotations

from typing import Any

from qbench._arrays import as_numpy
from qbench._errors import import_for_models
from qbench._torch import private
from qbench.nn import _pickles
from qbench.nn._native import calls as _calls
from qbench.nn._native import kv_cache as _kv_cache
from qbench.nn._native.decoding import Decoding
from qbench.nn._native.forward import Method, NativeForward, log
from qbench.nn._native.sampling import Sampler
from qbench.nn._native.step import Step
from qbench.nn._native.twin import is_unpatched

_OTHER_LOOPS = ("assistant_model", "custom_generate")
_OTHER_MODES = (
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "use_mtp",
    "penalty_alpha",
    "dola_layers",
    "constraints",
    "force_words_ids",
    # transformers gives these two no tokenizer when the loop is not its own.
    "stop_strings",
    "token_healing",
)
# What our loop stands for.
_LOOP_METHODS = (
    "_sample",
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)


def attach(model: Any, precision: str) -> None:
    """As attributes of the instance, so that its class stays transformers' own."""
    forward = NativeForward(model, precision)
    ours: dict[str, Any] = {"forward": forward, "generate": NativeGenerate(forward)}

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
            if isinstance(step, Step) and len(args) < 2 and self._is_plain(kwargs):
                kwargs["custom_generate"] = decode
            return self.__wrapped__(*args, **kwargs)

    def _is_plain(self, kwargs: dict[str, Any]) -> bool:
        """Whether the call asks for greedy or sampled decoding, of a model whose calls nobody watches."""
        model = self.model
        is_watched = vars(model).get("forward") is not self._forward or private.forward_hooks(model)
        is_patched = not all(
            is_unpatched(getattr(model, name)) for name in _LOOP_METHODS if hasattr(model, name)
        )
        configs = (kwargs.get("generation_config"), model.generation_config)

        def setting(name: str) -> Any:
            return kwargs.get(name, next(filter(None, (getattr(each, name, None) for each in configs)), None))

        if (
            is_watched
            or is_patched
            or kwargs.get("synced_gpus")
            or any(kwargs.get(name) is not None for name in _OTHER_LOOPS)
        ):
            return False
        return (setting("num_beams") or 1) == 1 and not any(map(setting, _OTHER_MODES))

    def _decode(self, streamer: Any, model: Any, input_ids: Any, **prepared: Any) -> Any:
        given = dict(prepared)
        config, processors, criteria = map(
            given.pop, ("generation_config", "logits_processor", "stopping_criteria")
        )
        given |= {name: True for name in _calls.EXTRA_OUTPUTS if getattr(config, name, None)}
        cache, step, past = _calls.cache_in(given), None, 0
        if config.use_cache and cache is not None and given.get("inputs_embeds") is None:
            given |= _uncached(input_ids, past := _kv_cache.length_of(cache), given, config)
            step = self._forward.step_for(given)
        if step is None or _outgrows(step.short_context, past or input_ids.shape[1], config.max_length):
            log.debug("decoding in transformers' loop")
            return model._sample(input_ids, streamer=streamer, **prepared)
        log.debug("decoding in qbench's loop")
        buffer, tokens = _calls.prepare(step, cache, given)
        is_dict = config.return_dict_in_generate
        decoding = Decoding(
            Sampler(processors, samples=config.do_sample, keeps_scores=is_dict and config.output_scores),
            criteria,
            None if config._pad_token_tensor is None else int(config._pad_token_tensor),
            streamer,
            [] if is_dict and config.output_scores else None,
            [] if is_dict and config.output_logits else None,
            cache if getattr(cache, "_is_user_defined", False) else None,
        )
        try:
            sequences = decoding.run(step, buffer, as_numpy(input_ids), tokens)
        finally:
            buffer.publish(cache)
        if streamer is not None:
            streamer.end()
        if not is_dict:
            return sequences
        kind = import_for_models("transformers.generation").GenerateDecoderOnlyOutput
        scores, logits = (each and tuple(each) for each in (decoding.scores, decoding.logits))
        return kind(sequences=sequences, scores=scores, logits=logits, **{_calls.cache_field(kind): cache})


def _outgrows(short_context: int | None, cached: int, longest: int) -> bool:
    """Whether keys with LongRoPE's short factors may meet long ones. Phi-3 then reads its text again."""
    return short_context is not None and cached <= short_context < longest


def _uncached(ids: Any, past: int, given: dict[str, Any], config: Any) -> dict[str, Any]:
    """The ids that the cache lacks, and their positions."""
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    # Ids as long as their mask are the whole text. Otherwise they are only what the cache lacks.
    if (getattr(config, "_mask_length", -1) if mask is None else mask.shape[1]) == ids.shape[1]:
        ids = ids[:, past:]
    return {"input_ids": ids, "position_ids": None if positions is None else positions[..., -ids.shape[1] :]}
