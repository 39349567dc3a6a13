"""A transformers model's own forward, captured as a native step."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from qbench._errors import BadIndexError, import_for_models
from qbench._torch import private
from qbench.nn._kv_cache import Buffer
from qbench.runtime import _decoder
from qbench_kernels.codegen import memory

_ATTENTION = "qbench_step"  # in transformers' registries, for the twin that is traced
_CHUNK_TOKENS = 512  # in one native call, which bounds the arena
# Code from elsewhere may count, print or record as it runs, which a graph would not.
_OWN_PACKAGES = ("torch", "qbench", "transformers", "kernels")  # the last decorates transformers' layers
_IDLE_OPTIONS = {"position_ids", "use_cache", "cache_position", "output_router_logits", "return_dict"}


class Step:
    """Raises ValueError, with the reason, for a model that has to run as transformers wrote it."""

    def __init__(self, model: Any, precision: str) -> None:
        _check_modules(model)
        twin, config = _twin(model), model.config
        precisions = {module.precision for module in model.modules() if hasattr(module, "precision")}
        is_float = "float" in (precisions or {precision})
        # With a mask, transformers does not look for sequences that are packed into one row.
        options = {"attention_mask": torch.ones(1, 1, device="cpu"), "use_cache": False, "return_dict": True}

        def forward(ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
            return twin.forward(input_ids=ids, position_ids=positions, **options).logits

        try:
            self._decoder = _decoder.Decoder(forward, "float32" if is_float else "float16")
        except MemoryError:
            raise
        except Exception as error:  # a model's code can fail on a proxy in any way
            raise ValueError(f"it cannot be captured: {error}") from error
        self.layers, self.vocabulary = self._decoder.layers, self._decoder.vocabulary
        self._embeddings = len(model.get_input_embeddings().weight)
        rope = getattr(config, "rope_parameters", None) or {}
        unscaled = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        self.context = max(config.max_position_embeddings, int(unscaled * rope.get("factor", 1)))

    def check(self, ids: np.ndarray, positions: np.ndarray) -> None:
        if (outside := ids[(ids < 0) | (ids >= self._embeddings)]).size:
            raise BadIndexError(
                f"index {outside[0]} is out of range for an embedding of {self._embeddings} rows"
            )
        self._check_position(int(positions.max()))

    def check_next(self, tokens: list[int], position: int) -> None:
        if min(tokens) < 0 or max(tokens) >= self._embeddings:
            self.check(np.array(tokens), np.array(position))
        self._check_position(position)

    def _check_position(self, position: int) -> None:
        if position >= self.context:
            raise ValueError(
                f"{position + 1:,} tokens are past the model's context length of {self.context:,}"
            )

    def run(self, ids: np.ndarray, positions: np.ndarray, buffer: Buffer, logits: np.ndarray) -> None:
        """Append checked tokens, (sequences, length), and fill `logits` for the last few of each."""
        sequences, length = ids.shape
        chunks = -(-length // max(1, _CHUNK_TOKENS // sequences))
        size, first_kept = -(-length // chunks), length - logits.shape[1]
        for start in range(0, length, size):
            stop = min(start + size, length)
            target = logits[:, max(0, start - first_kept) : max(0, stop - first_kept)]
            result = target if target.flags.c_contiguous else np.empty_like(target, order="C")
            tokens, places = (
                np.ascontiguousarray(each[:, start:stop], np.float32) for each in (ids, positions)
            )
            self.run_chunk(tokens, places, buffer, result)
            if result is not target:
                target[...] = result

    def run_chunk(self, ids: np.ndarray, positions: np.ndarray, buffer: Buffer, logits: np.ndarray) -> None:
        """As `run`, in one native call, on contiguous float32."""
        buffer.reserve(buffer.length + ids.shape[1])
        buffer.state.past = buffer.length
        self._decoder.run(ids, positions, buffer.state, logits.shape[1], memory.address(logits))
        buffer.length += ids.shape[1]


def _check_modules(model: Any) -> None:
    if (attention := model.config._attn_implementation) != "sdpa":
        raise ValueError(f"its attention is {attention}")
    for name, module in model.named_modules():
        if name and module.training:
            raise ValueError(f"{name} is in training mode")
        if name and any(map(_is_users, private.forward_hooks(module))):
            raise ValueError(f"{name} has a hook")
        if (name and "forward" in vars(module)) or not is_unpatched(type(module).forward):
            raise ValueError(
                f"{name or 'the model'} has a forward that is not from transformers, torch or qbench"
            )
        if hasattr(module, "split"):
            raise ValueError("it is sharded")
        if getattr(getattr(module, "weight", None), "device", "cpu") not in ("cpu", torch.device("cpu")):
            raise ValueError(f"{name} is not on the CPU")
    for name, parameter in model.named_parameters():
        if (
            type(parameter) is not nn.Parameter
            or parameter.dtype is not torch.float32
            or not parameter.is_contiguous()
        ):
            raise ValueError(f"{name} is no contiguous float32 parameter")


def _is_users(hook: Any) -> bool:
    """Once it has given hidden states, transformers leaves its own hooks in place, idle."""
    return getattr(hook, "__module__", "") != "transformers.utils.output_capturing"


def is_unpatched(forward: Any) -> bool:
    """A patch may borrow a function's name, but not its globals."""
    is_own = getattr(forward, "__globals__", {}).get("__name__", "").partition(".")[0] in _OWN_PACKAGES
    return is_own and (not hasattr(forward, "__wrapped__") or is_unpatched(forward.__wrapped__))


def _twin(model: Any) -> Any:
    """The same layers and weights, with our attention. Other threads may be running the model itself."""
    transformers = import_for_models("transformers")
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    transformers.AttentionMaskInterface.register(_ATTENTION, _mask)
    config = copy.copy(model.config)
    config._attn_implementation = _ATTENTION

    def clone(module: nn.Module) -> nn.Module:
        twin = private.bare_copy(module, clone)
        vars(twin).pop("forward", None)
        if vars(twin).get("config") is model.config:
            vars(twin)["config"] = config
        return twin

    return clone(model)


class _Causal(NamedTuple):
    """Stands for a mask."""

    window: int


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Causal:
    window, keys = local_size or 0, torch.arange(3 * (local_size or 8))
    for query in (keys[len(keys) // 2], keys[-2]):
        wanted = (keys <= query) & (query - keys < (window or len(keys)))
        if not torch.equal(mask_function(0, 0, query, keys).expand_as(keys), wanted):
            raise ValueError("its mask is neither causal nor a sliding window")
    return _Causal(window)


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: _Causal,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,  # which the mask has too
    softcap: float | None = None,
    s_aux: Any = None,
    **options: Any,
) -> tuple[Any, None]:
    if unknown := [
        name
        for name, given in options.items()
        if given is not None and given is not False and name not in _IDLE_OPTIONS
    ]:
        raise ValueError(f"its attention takes {unknown[0]}")
    if dropout or not getattr(module, "is_causal", True) or not isinstance(attention_mask, _Causal):
        raise ValueError("its attention is not plainly causal")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    settings = {
        "layer": module.layer_idx,
        "scale": scale,
        "window": attention_mask.window,
        "softcap": softcap or 0.0,
    }
    return _decoder.attention(query, key, value, s_aux, **settings), None
