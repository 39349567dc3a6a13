"""A transformers model's own forward, captured as a native step."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn

from qbench._errors import BadIndexError, import_for_models
from qbench._torch import private
from qbench.nn._native import kv_cache as _kv_cache
from qbench.nn._native import rotary as _rotary
from qbench.nn._native.kv_cache import Buffer
from qbench.nn._native.twin import Twin, is_unpatched
from qbench.runtime._decoder import Decoder, Tokens
from qbench_kernels.codegen import memory

_CHUNK_TOKENS = 512  # in one native call, which bounds the arena
_MOST_POSITIONS = 1 << 24  # that float32 tells apart


class Step:
    """Raises ValueError, with the reason, for a model that has to run as transformers wrote it."""

    def __init__(self, model: Any, precision: str) -> None:
        _check_modules(model)
        config = model.config
        precisions = {module.precision for module in model.modules() if hasattr(module, "precision")}
        is_float = "float" in (precisions or {precision})
        try:
            self._decoder = Decoder(twin := Twin(model), "float32" if is_float else "float16")
        except MemoryError:
            raise
        except Exception as error:  # a model's code can fail on a proxy in any way
            raise ValueError(f"it cannot be captured: {error}") from error
        self.cached, self.vocabulary = self._decoder.cached, self._decoder.vocabulary
        if reason := _kv_cache.obstacle(new_cache(model), self.cached):
            raise ValueError(reason)
        self.output_class, self.short_context = twin.output_class, _rotary.short_context(config)
        self._embeddings, self._position_rows = self._decoder.limits[:2]
        self.context = self._position_rows or _context(config)

    def check(self, tokens: Tokens) -> None:
        _check_indices(tokens.ids, self._embeddings)
        self._check_position(int(tokens.positions.max()))
        if self._position_rows:
            _check_indices(tokens.positions, self._position_rows)

    def check_next(self, ids: list[int], position: int) -> None:
        if min(ids) < 0 or max(ids) >= self._embeddings:
            _check_indices(np.array(ids), self._embeddings)
        self._check_position(position)

    def _check_position(self, position: int) -> None:
        if position >= self.context:
            raise ValueError(
                f"{position + 1:,} tokens are past the model's context length of {self.context:,}"
            )

    def run(self, tokens: Tokens, buffer: Buffer, logits: np.ndarray) -> None:
        """Append checked tokens, and fill `logits` for the last few of each sequence."""
        sequences, length = tokens.ids.shape
        chunks = -(-length // max(1, _CHUNK_TOKENS // sequences))
        size, first_kept = -(-length // chunks), length - logits.shape[1]
        for start in range(0, length, size):
            stop = min(start + size, length)
            target = logits[:, max(0, start - first_kept) : max(0, stop - first_kept)]
            result = target if target.flags.c_contiguous else np.empty_like(target, order="C")
            chunk = Tokens(*(np.ascontiguousarray(each[:, start:stop], np.float32) for each in tokens))
            self.run_chunk(chunk, buffer, result)
            if result is not target:
                target[...] = result

    def run_chunk(self, tokens: Tokens, buffer: Buffer, logits: np.ndarray) -> None:
        """As `run`, in one native call, on contiguous float32."""
        buffer.begin_step(length := tokens.ids.shape[1])
        self._decoder.run(tokens, buffer.states, logits.shape[1], memory.address(logits))
        buffer.end_step(length)


def new_cache(model: Any) -> Any:
    return import_for_models("transformers").DynamicCache(config=model.config)


def _context(config: Any) -> int:
    stated = getattr(config, "max_position_embeddings", _MOST_POSITIONS)
    rope = getattr(config, "rope_parameters", None) or {}
    unscaled = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(unscaled * (rope.get("factor") or 1)))


def _check_indices(indices: np.ndarray, rows: int) -> None:
    if (outside := indices[(indices < 0) | (indices >= rows)]).size:
        raise BadIndexError(f"index {outside[0]} is out of range for an embedding of {rows} rows")


def _check_modules(model: Any) -> None:
    # A model without sdpa is eager by default. Any other is so because its user has asked for that.
    default = "eager" if model._supports_attention_backend and not model._supports_sdpa else "sdpa"
    if (attention := model.config._attn_implementation) != default:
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
