"""Every private name of transformers that qbench relies on. A new release that breaks one shows up here."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from qbench._errors import import_for_models
from qbench_kernels.locks import once

# Loading and saving


def fill_buffers(model: Any, module: Any) -> None:
    """With what follows from the config, such as RoPE's frequencies."""
    model._init_weights(module)


def is_built_from_config(module: Any) -> bool:
    return hasattr(module, "_from_config")


def was_loaded(parameter: Any) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)


def put(model: Any, name: str, tensor: torch.Tensor) -> None:
    """Make it the parameter or buffer of this name, which transformers will not initialize."""
    path, _, attribute = name.rpartition(".")
    if isinstance(getattr(module := model.get_submodule(path), attribute), torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
    vars(tensor)["_is_hf_initialized"] = True
    setattr(module, attribute, tensor)


@contextlib.contextmanager
def replacing_next_load(replacement: Callable[..., Any]) -> Iterator[None]:
    """The next `from_pretrained` of this thread has `replacement(model, files, load)` fill its model.

    `load(model, tensors)` is transformers' own way. Both return its report of missing and unexpected names.
    """
    base, waiting = import_for_models("transformers").PreTrainedModel, {threading.get_ident()}

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any) -> Any:
        if threading.get_ident() not in waiting:
            return own(model, state_dict, checkpoint_files, load_config, **options)
        waiting.clear()
        return replacement(
            model, checkpoint_files, lambda to, some: own(to, some, None, load_config)[0]
        ), None

    with _replacing_lock():
        own, base._load_pretrained_model = base._load_pretrained_model, staticmethod(load)
        try:
            yield
        finally:
            base._load_pretrained_model = staticmethod(own)


_replacing_lock = once(threading.Lock)


def ignore_unexpected_keys(model: Any, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = {*model._keys_to_ignore_on_load_unexpected, *patterns}


def set_ties(model: Any, ties: dict[str, str]) -> None:
    model._tied_weights_keys, model.all_tied_weights_keys = ties, dict(ties)


def forget_quantization(config: Any) -> None:
    vars(config).pop("_is_quantized", None)


def save_under_own_names(model: Any) -> None:
    model._weight_conversions = []


def own_gate(experts: Any) -> Any:
    """What these experts apply to their two projections, or None for the usual gate."""
    return None if experts._apply_gate.__name__ == "_default_apply_gate" else experts._apply_gate


# Tokenizers


def set_backend(tokenizer: Any, backend: Any) -> None:
    """As transformers' own classes do: one that is passed to the constructor gets copied."""
    tokenizer._tokenizer = backend


def set_framing(tokenizer: Any, *, bos: bool, eos: bool) -> None:
    """Without the new post-processor that the public attributes would make."""
    tokenizer._add_bos_token, tokenizer._add_eos_token = bos, eos


# Generation

# What qbench's loop stands for. If one is patched, transformers' loop has to run.
LOOP_METHODS = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def sample(model: Any, input_ids: Any, **prepared: Any) -> Any:
    """transformers' own loop of greedy and sampled decoding."""
    return model._sample(input_ids, **prepared)


def dropped_mask_length(generation_config: Any) -> int:
    """`generate` drops a mask of ones, and notes its length."""
    return getattr(generation_config, "_mask_length", -1)


def pad_token(generation_config: Any) -> int | None:
    return None if (pad := generation_config._pad_token_tensor) is None else int(pad)


def is_from_caller(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def logits_processors(model: Any, generation_config: Any, prompt_length: int) -> list[Any]:
    """Those that `generate` would make for one prompt. It writes to the config."""
    model._prepare_special_tokens(generation_config, device="cpu")
    return list(model._get_logits_processor(generation_config, prompt_length, device="cpu"))


# Continuous batching. `NativeManager` also overrides the manager's `_run_generation_loop`.


class BlankModel:
    """All that a manager's constructor asks of a model, with nothing in it to object to."""

    def __init__(self) -> None:
        self.config, self.device = import_for_models("transformers").LlamaConfig(), torch.device("cpu")

    def eval(self) -> BlankModel:
        return self

    def _get_logits_processor(self, _: Any) -> list[Any]:
        return []


def has_kept_manager(model: Any) -> bool:
    return hasattr(model, "_cached_continuous_batching_manager")


def wait_for_requests(manager: Any, seconds: float) -> None:
    manager._wake_up_loop.wait(seconds)
    manager._wake_up_loop.clear()


# A model's forward

# Functions that a layer looks up by name in its module.
RECURRENT_MASK = "create_recurrent_attention_mask"
CONVOLUTION = "causal_conv1d_forward"
DELTA_RULE = "torch_chunk_gated_delta_rule"


def chosen_attention(model: Any) -> str | None:
    """The implementation that its user has asked for, if that is not its default."""
    default = "eager" if model._supports_attention_backend and not model._supports_sdpa else "sdpa"
    return None if (attention := model.config._attn_implementation) == default else attention


def set_attention(config: Any, implementation: str) -> None:
    config._attn_implementation = implementation


def set_eager(config: Any) -> None:
    config._attn_implementation = config._experts_implementation = "eager"


def is_idle_hook(hook: Any) -> bool:
    """transformers leaves its own hooks in place once it has given hidden states, or checkpointed layers."""
    name = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__name__', '')}"
    return name.startswith(
        ("transformers.utils.output_capturing.", "transformers.modeling_utils.make_inputs_require_grad")
    )


def activation(name: str) -> Any:
    return import_for_models("transformers.activations").ACT2FN[name]


# The layers of a DynamicCache


def set_keys(layer: Any, keys: Any, values: Any, length: int) -> None:
    """`length` counts the positions that have slid out of a window too."""
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    if layer.is_sliding:
        layer.cumulative_length = length


def recurrent_state(layer: Any, name: str) -> Any:
    """`name` is conv_states or recurrent_states."""
    return getattr(layer, name)[0] if layer.has_previous_state[0] else None


def set_recurrent_state(layer: Any, name: str, state: Any, length: int) -> None:
    if not getattr(layer, f"is_{name}_initialized")[0]:
        layer.lazy_initialization(**{name: state[:0]})
    getattr(layer, name)[0], layer.has_previous_state[0] = state, True
    layer.cumulative_length_linear.numpy()[...] = length


def is_recording(layer: Any) -> bool:
    """Whether it keeps its past, so that it can be cropped."""
    return getattr(layer, RECORDS, False)


RECORDS = "record_past"
# The attributes of a layer that do not depend on what it holds.
LAYER_SETTINGS = (RECORDS, "sliding_window", "number_of_states")
