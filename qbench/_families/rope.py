"""Rotary position embeddings (RoPE): their settings in both directions, and the order of their pairs.

All of it goes into the config, so that transformers builds the same model from that alone.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from qbench._families.settings import Config, ConfigKeys, MetadataKeys

# Tensors that divide the frequencies: always, or else up to the original context and beyond it.
DIVISORS = "rope_freqs.weight"
_LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
TABLES = (DIVISORS, *_LONGROPE.values())

ORIGINAL_CONTEXT = "original_max_position_embeddings"
YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
_LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL_CONTEXT: 8192}


class Traits(Protocol):
    """What of a family matters here."""

    @property
    def rope_types(self) -> tuple[str, ...]: ...
    @property
    def has_partial_rope(self) -> bool: ...
    @property
    def yarn(self) -> Mapping[str, Any]: ...


def from_file(keys: MetadataKeys, config: Config, tensors: Mapping[str, Any], family: Traits) -> Config:
    rope = {"rope_type": "default", "rope_theta": base(keys, "rope.freq_base")}
    head, turned = config["head_dim"], keys.size("rope.dimension_count", config["head_dim"])
    if turned > head or (turned < head and not family.has_partial_rope):
        raise keys.refusal("rope.dimension_count", f"the head size, {head}")
    _check_even(turned)
    if family.has_partial_rope:  # transformers rounds its product down
        share = turned / head
        rope["partial_rotary_factor"] = share if int(head * share) == turned else math.nextafter(share, 1)
    kinds = ("none", "linear", *(kind for kind in ("yarn", "longrope") if kind in family.rope_types))
    if (kind := keys.get("rope.scaling.type", "linear")) not in kinds:
        raise keys.refusal("rope.scaling.type", " or ".join(kinds))
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0))
    factor = 1.0 if kind == "none" else factor or 1.0
    original = keys.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    magnitude = keys.number("rope.scaling.attn_factor", 1)
    found = {name: table(tensors, name, turned) for name in TABLES if name in tensors}
    if kind == "yarn":
        yarn = _yarn(keys, family.yarn, factor, magnitude)
        if found:
            raise ValueError(f"qbench cannot apply YaRN together with the tensor {next(iter(found))!r}")
        if factor != 1:
            return rope | yarn | {ORIGINAL_CONTEXT: original}
    if not found and magnitude == 1:
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    if list(found) == [DIVISORS] and factor == magnitude == 1 and "llama3" in family.rope_types:
        usual = rope | _LLAMA_3 | {"factor": float(found[DIVISORS].max())}
        if np.allclose(found[DIVISORS], _llama_3_divisors(usual, turned), rtol=1e-5):
            return usual
    # LongRoPE can express any divisors and any magnitude.
    if DIVISORS in found or not found:
        original = config["max_position_embeddings"]
        found = dict.fromkeys(_LONGROPE.values(), found.get(DIVISORS, np.ones(turned // 2)))
    lists = {key: (table(found, name, turned) * factor).tolist() for key, name in _LONGROPE.items()}
    stretch = factor * config["max_position_embeddings"] / original
    scaling = {"factor": stretch, "attention_factor": magnitude, ORIGINAL_CONTEXT: original}
    return rope | {"rope_type": "longrope"} | lists | scaling


def longest_text(config: Mapping[str, Any]) -> int:
    """In tokens. A config may state the context that the model had before its RoPE was stretched."""
    stated, rope = config["max_position_embeddings"], config.get("rope_parameters") or {}
    return max(stated, int((rope.get(ORIGINAL_CONTEXT) or stated) * (rope.get("factor") or 1)))


def base(keys: MetadataKeys, key: str, default: float = 10000) -> float:
    if (value := keys.number(key, default)) <= 1:
        raise keys.refusal(key, "above 1")
    return value


def table(tensors: Mapping[str, Any], name: str, turned: int) -> np.ndarray:
    if name not in tensors:
        raise ValueError(f"it lacks the tensor {name!r}")
    values = tensors[name]
    if not isinstance(values, np.ndarray) or values.shape != (turned // 2,):
        raise ValueError(f"tensor {name!r} must be {turned // 2} floats, but has the shape {values.shape}")
    if not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"tensor {name!r} must hold positive numbers")
    return values.astype(np.float64)


def _yarn(keys: MetadataKeys, defaults: Mapping[str, Any], factor: float, magnitude: float) -> Config:
    if keys.get("rope.scaling.yarn_ext_factor", 1) not in (1, -1):  # which leaves it to llama.cpp
        raise keys.refusal("rope.scaling.yarn_ext_factor", "1")
    if "mscale_all_dim" not in defaults:
        keys.expect("rope.scaling.yarn_log_multiplier", 0)
    yarn: Config = {"rope_type": "yarn", "factor": factor}
    yarn |= {
        key: keys.number(f"rope.scaling.yarn_{key}", defaults[key]) for key in ("beta_fast", "beta_slow")
    }
    yarn["truncate"] = bool(keys.get("rope.scaling.yarn_truncate", defaults["truncate"]))
    if "mscale_all_dim" in defaults and (everywhere := keys.number("rope.scaling.yarn_log_multiplier", 0)):
        yarn |= {"mscale": 1.0, "mscale_all_dim": everywhere}
    # yarn_attn_factor is not read. llama.cpp ignores it too, and its converter also fills it from a
    # config's attn_factor, which transformers ignores.
    if magnitude != 1:
        usual = _yarn_magnitude(factor, 1) / _yarn_magnitude(factor, yarn.get("mscale_all_dim", 0))
        yarn["attention_factor"] = magnitude * usual
    return yarn


def _yarn_magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def from_checkpoint(given: Mapping[str, Any], outer: ConfigKeys, config: Config, family: Traits) -> Config:
    keys, kind = ConfigKeys(given), given.get("rope_type") or given.get("type") or "default"
    kind = "longrope" if kind in ("su", "yarn") and "long_factor" in given else kind  # Phi-3's older names
    if kind not in family.rope_types:
        raise ValueError(f"GGUF cannot express {kind!r:.40} rope scaling for {config['model_type']}")
    theta = keys.number("rope_theta", outer.number("rope_theta", 10000.0))
    rope: Config = {"rope_type": kind, "rope_theta": theta}
    share = keys.number("partial_rotary_factor", outer.number("partial_rotary_factor", 1.0))
    if share > 1 or (share < 1 and not family.has_partial_rope):
        raise ValueError(f"a partial_rotary_factor of {share:g} is not supported for {config['model_type']}")
    rope["partial_rotary_factor"] = share
    _check_even(turned := int(config["head_dim"] * share))
    context = config["max_position_embeddings"]
    if kind in ("linear", "yarn", "llama3"):
        rope["factor"] = keys.number("factor")
    if kind in ("yarn", "llama3", "longrope"):
        rope[ORIGINAL_CONTEXT] = outer.size(ORIGINAL_CONTEXT, keys.size(ORIGINAL_CONTEXT, context))
    if kind == "yarn":
        return rope | _yarn_in_checkpoint(keys, family.yarn)
    if kind == "llama3":
        rope |= {key: keys.number(key) for key in ("low_freq_factor", "high_freq_factor")}
        if rope["high_freq_factor"] <= rope["low_freq_factor"]:
            raise ValueError("the rope's high_freq_factor must be above its low_freq_factor")
    if kind == "longrope":
        for key in _LONGROPE:
            if not isinstance(values := given.get(key), list) or len(values) != turned // 2:
                raise ValueError(f"the rope's {key} must be a list of {turned // 2} numbers")
            rope[key] = [ConfigKeys({key: value}).number(key) for value in values]
        stretch = max(1.0, keys.number("factor", context / rope[ORIGINAL_CONTEXT]))
        usual = math.sqrt(1 + math.log(stretch, max(2, rope[ORIGINAL_CONTEXT])))
        rope["attention_factor"] = keys.number("attention_factor", usual)
    return rope


def _yarn_in_checkpoint(keys: ConfigKeys, defaults: Mapping[str, Any]) -> Config:
    """llama.cpp reads further settings only for the families that have `mscale_all_dim`."""
    free = ("beta_fast", "beta_slow", "mscale_all_dim") if "mscale_all_dim" in defaults else ()
    for key in ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim"):
        if key not in free and keys.get(key) not in (None, defaults.get(key)):
            raise ValueError(f"YaRN rope scaling with its own {key} is not supported")
    yarn: Config = {key: keys.number(key) for key in free if keys.get(key)}
    if not keys.get("mscale"):  # transformers then ignores its partner too
        yarn.pop("mscale_all_dim", None)
    if not (truncates := keys.get("truncate", True)) and defaults["truncate"]:
        raise ValueError("YaRN rope scaling with its own truncate is not supported")
    return yarn | ({} if defaults["truncate"] else {"truncate": bool(truncates)})


def to_file(config: Config) -> dict[str, Any]:
    rope = config["rope_parameters"]
    values = {"rope.dimension_count": _turned(config), "rope.freq_base": rope["rope_theta"]}
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        values["rope.scaling.original_context_length"] = rope[ORIGINAL_CONTEXT]
    values |= {f"rope.scaling.yarn_{key}": rope.get(key) for key in YARN_DEFAULTS}
    return values | {
        "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
        "rope.scaling.attn_factor": rope.get("attention_factor"),
    }


def tables(config: Config) -> dict[str, np.ndarray]:
    rope = config["rope_parameters"]
    if rope.get("rope_type") == "llama3":
        return {DIVISORS: _llama_3_divisors(rope, _turned(config))}
    return {name: np.array(rope[key], np.float32) for key, name in _LONGROPE.items() if key in rope}


def _turned(config: Config) -> int:
    return int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"])


def _check_even(turned: int) -> None:
    if turned % 2 or not turned:
        raise ValueError(f"RoPE needs heads of an even width, not {turned}")


def _llama_3_divisors(rope: Config, turned: int) -> np.ndarray:
    """What divides each frequency: 1 if it is fast, `factor` if it is slow, and a blend between."""
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = rope["rope_theta"] ** -(np.arange(0, turned, 2) / turned) * rope[ORIGINAL_CONTEXT] / math.tau
    fast = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (fast + (1 - fast) / rope["factor"])).astype(np.float32)


def neighbours_to_halves(rows: int, config: Config) -> np.ndarray:
    """The pairs that RoPE turns are neighbours in the file, and half a head apart in transformers."""
    return np.arange(rows).reshape(-1, config["head_dim"] // 2, 2).swapaxes(1, 2).reshape(rows)
