"""A model's `forward` and `generate`, which take the native step where it gives what transformers would.

Pickles name this module, so it stays importable.
"""

from __future__ import annotations

import contextvars
import inspect
import logging
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qbench._arrays import as_numpy
from qbench._errors import import_for_models
from qbench._torch import private
from qbench.nn import _kv_cache
from qbench.nn._decoding import Decoding
from qbench.nn._sampling import Sampler
from qbench.nn._step import Fingerprint, Step
from qbench_kernels.locks import lock_of

log = logging.getLogger("qbench.nn")

_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_STEP_ARGUMENTS = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    "return_dict",
    "labels",
}
# The forward that a `generate` of this thread has found current, and its step.
_checked: contextvars.ContextVar[tuple[Any, Step | str] | None] = contextvars.ContextVar(
    "checked", default=None
)


def attach(model: Any, precision: str) -> None:
    """As attributes of the instance, so that its class stays transformers' own."""
    model.forward = NativeForward(model, precision)
    model.generate = NativeGenerate(model.forward)


def forget_step(model: torch.nn.Module) -> None:
    """Let go of the weights that a step holds, without waiting for the next call."""
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), NativeForward):
            forward.captured = None


class NativeForward:
    def __init__(self, model: Any, precision: str) -> None:
        self.model, self._precision = model, precision
        self.captured: tuple[Fingerprint, Step | str] | None = None  # the step, or why there is none
        self._last_reason: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeForward, (self.model, self._precision)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """transformers reads the signature."""
        return types.MethodType(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if not torch.compiler.is_dynamo_compiling():
            names = list(inspect.signature(self.__wrapped__).parameters) if len(args) > 1 else ["input_ids"]
            given = dict(zip(names, args, strict=False))
            if (
                len(given) == len(args)
                and given.keys().isdisjoint(kwargs)
                and (step := self.step_for(given | kwargs))
            ):
                return self._run(step, given | kwargs)
        return type(model).forward(model, *args, **kwargs)

    def current_step(self) -> Step | str:
        if (checked := _checked.get()) and checked[0] is self:
            return checked[1]
        with lock_of(self):
            if self.captured is None or not self.captured[0].still_holds():
                self.captured = None  # first, so that old weights go before new ones are repacked
                fingerprint, step = Fingerprint(self.model), _step_or_reason(self.model, self._precision)
                self.captured = fingerprint, step
            return self.captured[1]

    def step_for(self, given: dict[str, Any]) -> Step | None:
        """None if this call has to run as transformers wrote it. The log says so whenever that changes."""
        found = _obstacle(self.model, given) or self.current_step()
        reason = found if isinstance(found, str) else ""
        if reason != self._last_reason:
            self._last_reason = reason
            log.info(
                "%s runs %s",
                type(self.model).__name__,
                f"in transformers, since {reason}" if reason else "natively",
            )
        if reason and self.captured and not (_checked.get() or self.captured[0].still_holds()):
            self.captured = None  # it would keep old weights alive
        return None if isinstance(found, str) else found

    def _run(self, step: Step, given: dict[str, Any]) -> Any:
        model, cache, ids = self.model, _cache_in(given), as_numpy(given["input_ids"], "input_ids")
        if cache is None and _setting(model, given, "use_cache"):
            cache = import_for_models("transformers").DynamicCache()
        buffer, positions = _prepare(step, cache, ids, given)
        step.check(ids, positions)
        kept = min(given.get("logits_to_keep") or ids.shape[1], ids.shape[1])
        logits = torch.empty((len(ids), kept, step.vocabulary), dtype=torch.float32, device="cpu")
        step.run(ids, positions, buffer, logits.numpy())
        if cache is not None:
            buffer.publish(cache)
        outputs = import_for_models("transformers.modeling_outputs")
        kind = (
            outputs.MoeCausalLMOutputWithPast
            if hasattr(model, "num_experts")
            else outputs.CausalLMOutputWithPast
        )
        loss = (
            None
            if given.get("labels") is None
            else model.loss_function(logits, given["labels"], step.vocabulary)
        )
        result = kind(loss=loss, logits=logits, **{_cache_field(kind): cache})
        return result if _setting(model, given, "return_dict") else result.to_tuple()


class NativeGenerate:
    def __init__(self, forward: NativeForward) -> None:
        self._forward = forward

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeGenerate, (self._forward,)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(type(self._forward.model).generate, self._forward.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward, generate = self._forward, self.__wrapped__
        step = forward.current_step()
        token = _checked.set((forward, step))
        try:
            if isinstance(step, Step) and len(args) < 2 and self._is_plain(kwargs):
                # transformers passes a function of ours no streamer, and checks no options that it would get.
                kwargs["custom_generate"] = lambda *given, **prepared: self._decode(
                    kwargs.get("streamer"), *given, **prepared
                )
            return generate(*args, **kwargs)
        finally:
            _checked.reset(token)

    def _is_plain(self, kwargs: dict[str, Any]) -> bool:
        """Whether the call asks for greedy or sampled decoding, of a model whose calls nobody watches."""
        model = self._forward.model
        is_watched = vars(model).get("forward") is not self._forward or private.forward_hooks(model)
        if is_watched or any(
            kwargs.get(name) for name in ("assistant_model", "custom_generate", "synced_gpus")
        ):
            return False
        configs = (kwargs.get("generation_config"), model.generation_config)

        def setting(name: str) -> Any:
            return (
                kwargs[name]
                if name in kwargs
                else next(filter(None, (getattr(each, name, None) for each in configs)), None)
            )

        other_modes = (
            "prompt_lookup_num_tokens",
            "assistant_early_exit",
            "use_mtp",
            "penalty_alpha",
            "dola_layers",
            "constraints",
            "force_words_ids",
        )
        return (setting("num_beams") or 1) == 1 and not any(map(setting, other_modes))

    def _decode(self, streamer: Any, model: Any, input_ids: Any, **prepared: Any) -> Any:
        config, given = prepared["generation_config"], dict(prepared)
        processors, criteria, _ = (
            given.pop(name) for name in ("logits_processor", "stopping_criteria", "generation_config")
        )
        given |= {name: getattr(config, name, None) for name in _EXTRA_OUTPUTS if getattr(config, name, None)}
        cache, new = _cache_in(given), input_ids
        step = None
        if config.use_cache and cache is not None and given.get("inputs_embeds") is None:
            mask, past = given.get("attention_mask"), cache.get_seq_length()
            # Ids as long as their mask are the whole text. Otherwise they are only what the cache lacks.
            if (getattr(config, "_mask_length", -1) if mask is None else mask.shape[1]) == input_ids.shape[1]:
                new = input_ids[:, past:]
            if given.get("position_ids") is not None:
                given["position_ids"] = given["position_ids"][..., -new.shape[1] :]
            step = self._forward.step_for(given | {"input_ids": new})
        if step is None:
            log.debug("decoding in transformers' loop")
            return model._sample(input_ids, streamer=streamer, **prepared)
        log.debug("decoding in qbench's loop")
        ids, is_dict = as_numpy(new, "input_ids"), config.return_dict_in_generate
        buffer, positions = _prepare(step, cache, ids, given)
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
        scores, logits = (
            each if each is None else tuple(each) for each in (decoding.scores, decoding.logits)
        )
        return kind(sequences=sequences, scores=scores, logits=logits, **{_cache_field(kind): cache})


def _step_or_reason(model: Any, precision: str) -> Step | str:
    try:
        return Step(model, precision)
    except ValueError as error:
        return str(error)


def _obstacle(model: Any, given: dict[str, Any]) -> str:
    """What it is about this call that the step cannot do; empty if there is nothing."""
    ids, mask, positions = (given.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if torch.is_grad_enabled() or private.has_dual_tensors():
        return "gradients are on"
    if (
        model.training
        or private.is_traced(ids)
        or private.is_autocast_enabled()
        or private.has_global_hooks()
    ):
        return "it is in training mode, or under a tracer, autocast or a global hook"
    for name, value in given.items():
        if (
            value is not None
            and value is not False
            and name not in (*_STEP_ARGUMENTS, *_CACHE_NAMES, "cache_position")
        ):
            return f"the call has {name}"
    if any(getattr(model.config, name, False) for name in _EXTRA_OUTPUTS):
        return "its config asks for further outputs"
    if not _are_plain(ids, (torch.int64, torch.int32)) or not ids.numel():
        return "input_ids are no matrix of integers on the CPU"
    if (
        type(
            kept := given.get("logits_to_keep") or 0
            if not torch.is_tensor(given.get("logits_to_keep"))
            else None
        )
        is not int
        or kept < 0
    ):
        return "logits_to_keep is no count"
    if (cache := _cache_in(given)) is not None and not _is_dynamic(cache):
        return "the cache is no plain DynamicCache"
    total = ids.shape[1] + (0 if cache is None else cache.get_seq_length())
    if mask is not None and not (_are_plain(mask, None) and mask.shape == (len(ids), total)):
        return "the attention mask is no matrix of one value for each position"
    if positions is not None:
        if not (
            _are_plain(positions, (torch.int64, torch.int32))
            and positions.shape in ((1, ids.shape[1]), ids.shape)
        ):
            return "position_ids do not have the shape of input_ids"
        if mask is None and cache is None and (np.diff(as_numpy(positions, "position_ids")) != 1).any():
            return "position_ids may mark sequences that are packed into one row"
    return ""


def _are_plain(value: Any, dtypes: tuple[torch.dtype, ...] | None) -> bool:
    is_matrix = (
        type(value) is torch.Tensor and value.ndim == 2 and value.is_cpu and private.has_own_storage(value)
    )
    return is_matrix and (dtypes is None or value.dtype in dtypes)


def _is_dynamic(cache: Any) -> bool:
    transformers = import_for_models("transformers")
    is_plain = type(cache) is transformers.DynamicCache and not cache.offloading
    return is_plain and all(type(layer) is transformers.DynamicLayer for layer in cache.layers)


def _cache_in(given: dict[str, Any]) -> Any:
    return next((given[name] for name in _CACHE_NAMES if given.get(name) is not None), None)


def _cache_field(output: Any) -> str:
    return next(name for name in _CACHE_NAMES if name in output.__dataclass_fields__)


def _setting(model: Any, given: dict[str, Any], name: str) -> Any:
    return getattr(model.config, name) if given.get(name) is None else given[name]


def _prepare(
    step: Step, cache: Any, ids: np.ndarray, given: dict[str, Any]
) -> tuple[_kv_cache.Buffer, np.ndarray]:
    """The cache's buffer, with its mask set, and each token's position."""
    buffer = _kv_cache.buffer_for(cache, step.layers, *ids.shape)
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    buffer.set_mask(None if mask is None else as_numpy(mask, "attention_mask") != 0)
    found = (
        buffer.length + np.arange(ids.shape[1]) if positions is None else as_numpy(positions, "position_ids")
    )
    return buffer, np.broadcast_to(found, ids.shape)
