"""The two kinds of rotary embedding whose forward cannot be traced as it is: both write to a tensor."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

_Forward = Callable[[Any, Any], tuple[Any, ...]]  # from hidden states and positions to cos and sin
_PROBES = (0, 1, 7, 1000)  # positions


def traceable_forward(module: Any, furthest: Callable[[], Any]) -> _Forward | None:
    """None for any other module. `furthest` gives the greatest position of the call, once for each token."""
    kind = getattr(module, "rope_type", None)
    if kind == "longrope":
        return _long_rope(module, furthest)
    is_static = isinstance(kind, str) and "dynamic" not in kind
    return _text_rope(module) if is_static and hasattr(module, "mrope_section") else None


def short_context(config: Any) -> int | None:
    """The positions that LongRoPE's short factors serve, if the long ones are any different."""
    rope = getattr(config, "rope_parameters", None) or {}
    changes = rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]
    return rope["original_max_position_embeddings"] if changes else None


def _long_rope(module: Any, furthest: Callable[[], Any]) -> _Forward:
    """A call that reaches past the short context takes the long factors for all of its tokens."""
    limit = short_context(module.config)
    short = _settled(module, 0)
    if limit is None:
        return short
    long = _settled(module, limit)

    def forward(x: Any, position_ids: Any) -> tuple[Any, ...]:
        is_short = (furthest() < limit)[..., None]
        pairs = zip(short(x, position_ids), long(x, position_ids), strict=True)
        return tuple(torch.where(is_short, *pair) for pair in pairs)

    return forward


def _settled(module: Any, position: int) -> _Forward:
    """The forward of a copy that keeps the frequencies which it chose for this position."""
    own = copy.deepcopy(module)
    own.forward(torch.zeros(1, device="cpu"), torch.tensor([[position]], device="cpu"))
    return functools.partial(inspect.unwrap(type(module).forward), own)


def _text_rope(module: Any) -> _Forward:
    """M-RoPE gives each frequency one of three positions, and for text those are equal."""

    def forward(x: Any, position_ids: Any) -> tuple[Any, ...]:
        angles = position_ids[0][..., None].float() * module.inv_freq
        halves = (angles.cos() * module.attention_scaling, angles.sin() * module.attention_scaling)
        return tuple(torch.cat((half, half), -1) for half in halves)

    probe = torch.zeros(1, device="cpu"), torch.tensor(_PROBES, device="cpu").expand(3, 1, -1)
    if not all(map(torch.equal, forward(*probe), module.forward(*probe))):
        raise ValueError("its M-RoPE is no plain RoPE for text")
    return forward
