"""Rotary position embeddings (RoPE): their settings in both directions, and the order of their pairs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qbench._families.settings import Config, ConfigKeys, MetadataKeys

DIVISORS = "rope_freqs.weight"  # the tensor through which Llama 3 stretches its context

# llama.cpp assumes these YaRN settings.
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_YARN_UNSUPPORTED = ("attention_factor", "mscale", "mscale_all_dim")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


def from_metadata(keys: MetadataKeys, config: Config) -> dict[str, Any]:
    if (base := keys.number("rope.freq_base", 10000)) <= 1:
        raise keys.refusal("rope.freq_base", "above 1")
    kind = keys.get("rope.scaling.type", "linear")
    if not isinstance(kind, str) or kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", "none, linear or yarn")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0))
    if kind == "none" or factor in (0, 1):
        return {"rope_type": "default", "rope_theta": base}
    rope = {"rope_type": kind, "rope_theta": base, "factor": factor}
    if kind == "yarn":
        rope[_ORIGINAL_CONTEXT] = keys.size(
            "rope.scaling.original_context_length", config["max_position_embeddings"]
        )
    return rope


def attention_factor(keys: MetadataKeys) -> float:
    """What multiplies cos and sin, on top of YaRN's own factor."""
    return keys.number("rope.scaling.attn_factor", 1)


def from_checkpoint(outer: ConfigKeys, config: Config, kinds: tuple[str, ...]) -> dict[str, Any]:
    given = outer.get("rope_scaling") or outer.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ValueError(f"the rope settings must be an object, not {given!r:.40}")
    keys, kind = ConfigKeys(given), given.get("rope_type") or given.get("type") or "default"
    rope: dict[str, Any] = {
        "rope_type": kind,
        "rope_theta": keys.number("rope_theta", outer.number("rope_theta", 10000.0)),
    }
    if keys.number("partial_rotary_factor", outer.number("partial_rotary_factor", 1.0)) != 1:
        raise ValueError("a partial_rotary_factor other than 1 is not supported")
    if kind not in kinds:
        raise ValueError(f"GGUF cannot express {kind!r:.40} rope scaling for {config['model_type']}")
    if kind != "default":
        rope["factor"] = keys.number("factor")
    if kind in ("yarn", "llama3"):
        rope[_ORIGINAL_CONTEXT] = keys.size(_ORIGINAL_CONTEXT, config["max_position_embeddings"])
    for key in (*_YARN_DEFAULTS, *_YARN_UNSUPPORTED) if kind == "yarn" else ():
        if given.get(key) not in (None, _YARN_DEFAULTS.get(key)):
            raise ValueError(f"YaRN rope scaling with its own {key} is not supported")
    if kind == "llama3":
        rope |= {key: keys.number(key) for key in ("low_freq_factor", "high_freq_factor")}
        if rope["high_freq_factor"] <= rope["low_freq_factor"]:
            raise ValueError("the rope's high_freq_factor must be above its low_freq_factor")
    return rope


def to_metadata(config: Config) -> dict[str, Any]:
    rope = config["rope_parameters"]
    values = {"rope.dimension_count": config["head_dim"], "rope.freq_base": rope["rope_theta"]}
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        values["rope.scaling.original_context_length"] = rope[_ORIGINAL_CONTEXT]
    return values


def divisors(config: Config) -> np.ndarray | None:
    """For Llama 3, what divides each frequency: 1 if it is fast, `factor` if it is slow, a blend between."""
    rope, head = config["rope_parameters"], config["head_dim"]
    if rope["rope_type"] != "llama3":
        return None
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = rope["rope_theta"] ** -(np.arange(0, head, 2) / head) * rope[_ORIGINAL_CONTEXT] / math.tau
    fast = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (fast + (1 - fast) / rope["factor"])).astype(np.float32)


def neighbours_to_halves(rows: int, config: Config) -> np.ndarray:
    """The pairs that RoPE turns are neighbours in the file, and half a head apart in transformers."""
    return np.arange(rows).reshape(-1, config["head_dim"] // 2, 2).swapaxes(1, 2).reshape(rows)
