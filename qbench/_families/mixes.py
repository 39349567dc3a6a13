"""llama.cpp's mixes: which type each tensor of a model gets, under a name such as q4_k_m."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from qbench.gguf import _spec
from qbench_kernels.formats import BY_NAME


@dataclass(frozen=True)
class Mix:
    name: str
    base: str  # the type of every tensor that no rule picks out
    file_type: int  # general.file_type

    @property
    def needs_importance(self) -> bool:
        """Whether it has so few bits that llama-quantize refuses it without an importance matrix."""
        return self.name in (*_BELOW_THREE_BITS, "q2_k_s", "iq3_xxs", "iq3_xs")


_BELOW_THREE_BITS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m")
# Most mixes are named after their base type, and perhaps a size.
_BASES = {"iq2_s": "iq2_xs", "iq2_m": "iq2_s", "iq3_xs": "iq3_s", "iq3_m": "iq3_s", "mxfp4_moe": "mxfp4"}
MIXES = {
    name: Mix(name, _BASES.get(name) or re.sub(r"_k_[sml]$", "_k", name), file_type)
    for name, file_type in {
        "q1_0": 40,
        "tq1_0": 36,
        "tq2_0": 37,
        "q2_0": 41,
        "iq1_s": 24,
        "iq1_m": 31,
        "iq2_xxs": 19,
        "iq2_xs": 20,
        "iq2_s": 28,
        "iq2_m": 29,
        "q2_k_s": 21,
        "q2_k": 10,
        "iq3_xxs": 23,
        "iq3_s": 26,
        "iq3_xs": 22,
        "iq3_m": 27,
        "q3_k_s": 11,
        "q3_k_m": 12,
        "q3_k_l": 13,
        "iq4_xs": 30,
        "iq4_nl": 25,
        "mxfp4": 38,
        "mxfp4_moe": 38,
        "nvfp4": 39,
        "q4_0": 2,
        "q4_1": 3,
        "q4_k_s": 14,
        "q4_k_m": 15,
        "q5_0": 8,
        "q5_1": 9,
        "q5_k_s": 16,
        "q5_k_m": 17,
        "q6_k": 18,
        "q8_0": 7,
        "f16": 1,
        "bf16": 32,
        "f32": 0,
    }.items()
}
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
# Norms, routers, position tables, convolutions and heads: small, sensitive, or no operand of a matmul.
_KEPT = re.compile(
    r"_norm\.weight|ffn_gate_inp\.|pos(ition)?_embd|token_types|rel_pos|attn_rel_b|patch_(embd|merger)"
    r"|^(cls|dense_\d)\.|conv[12]d|conv_dw|\.conv\.|altup|laurel|per_layer_model_proj|time_mix_(first|[wvag]\d|decay_w|lerp)"
)
# By mix, the type that a tensor gets instead of the base type.
_Upgrades = dict[str, str | Literal[False]]
# For a table that is not the output layer too.
_EMBEDDINGS = {
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs"), "q2_k"),
    **dict.fromkeys(("iq2_s", "iq2_m", "iq3_xxs"), "iq3_s"),
    **dict.fromkeys(("tq1_0", "tq2_0", "q2_0"), "q4_k"),
}
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def find_mix(name: str) -> Mix:
    if not isinstance(name, str):
        raise TypeError(f"format must be a name such as 'q4_k_m', not {type(name).__name__}")
    wanted = name.strip().lower()
    if mix := MIXES.get(_ALIASES.get(wanted, wanted)):
        return mix
    raise ValueError(f"unknown --format {name!r}; choose from {', '.join(MIXES)}")


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    is_matrix = math.prod(shape[:-1]) > 1 and shape[-1] > 0
    return is_matrix and name.endswith("weight") and not _KEPT.search(name)


class Chooser:
    """Spends extra bits where they help most: the output layer, attention's values, and ffn_down."""

    def __init__(self, mix: Mix, metadata: Mapping[str, Any], names: Sequence[str], imatrix: bool) -> None:
        self._mix, self._imatrix = mix, imatrix
        family = str(metadata.get("general.architecture"))

        def count(key: str, default: int) -> int:
            values = np.ravel(metadata.get(f"{family}.{key}", default))  # some keys have a value a layer
            if values.dtype.kind not in "iu" or not values.size:
                raise ValueError(f"the metadata value {family}.{key} must be an integer")
            return int(values[0])

        heads = count("attention.head_count", 0)
        kv_heads = count("attention.head_count_kv", heads)
        self._queries_per_key = heads // kv_heads if kv_heads else 0
        self._layers = count("block_count", 1 + max(map(_layer_of, names), default=0))
        self._experts = count("expert_count", 0)
        self._eight_experts = self._experts == 8
        self._is_70b = self._layers == 80 and (family == "qwen2" or (family == "llama" and heads != kv_heads))
        self._output = "output.weight" if "output.weight" in names else "token_embd.weight"
        # Hybrid models lack attention in some layers, so these count among themselves.
        self._value_ranks = _ranks(filter(_VALUES.search, names))
        self._down_ranks = _ranks(name for name in names if "ffn_down" in name)

    def type_for(self, name: str, cols: int) -> str:
        """The type that is wanted, whose blocks may not fill rows of `cols` weights."""
        mix = self._mix
        if mix.base in _spec.PLAIN:
            return mix.base
        if mix.name == "mxfp4_moe":
            return "mxfp4" if "_exps." in name else "q8_0"
        if name in (self._output, f"per_layer_{self._output}"):
            if mix.name in (*_BELOW_THREE_BITS, "iq3_xxs"):
                return "q8_0" if cols % BY_NAME[mix.base].block_size else "q5_k"
            return "q8_0" if mix.base == "q8_0" else "q6_k"
        if name in ("token_embd.weight", "per_layer_token_embd.weight"):
            return _EMBEDDINGS.get(mix.name, mix.base)
        if mix.name in _BELOW_THREE_BITS:
            return self._below_three_bits(name) or mix.base
        if self._eight_experts and (name in self._value_ranks or "attn_k.weight" in name):
            return "q8_0"  # next to the experts, attention costs almost nothing
        if name in self._value_ranks:
            chosen = self._values(self._value_ranks[name]).get(mix.name) or mix.base
            return "q5_k" if self._is_70b and chosen in ("q3_k", "q4_k") else chosen
        if "ffn_down" in name:
            return self._down(_layer_of(name)).get(mix.name) or mix.base
        if "attn_output.weight" in name:
            return self._attention_output().get(mix.name) or mix.base
        if "attn_q.weight" in name or "attn_k.weight" in name:
            return {"iq3_xxs": "iq2_s", "iq3_xs": "iq3_xxs"}.get(mix.name, mix.base)
        if mix.name == "iq3_xs" and ("ffn_gate" in name or "ffn_up" in name):
            return "iq3_xxs" if _is_inner(_layer_of(name), self._layers) else mix.base
        return mix.base

    def _below_three_bits(self, name: str) -> str | None:
        larger = self._mix.name in ("iq2_s", "iq2_m")
        better = "iq3_s" if larger else "q2_k"
        if name in self._value_ranks:
            return "q4_k" if self._queries_per_key >= 4 or self._experts >= 4 else better
        if "attn_k.weight" in name and self._eight_experts:
            return "q4_k"
        if name in self._down_ranks and self._down_ranks[name] < self._layers // 8:
            return better
        if "attn_output.weight" in name:
            if self._eight_experts:
                return "q5_k"
            return better if larger else "iq2_xxs" if self._mix.name.startswith("iq1") else None
        return None

    def _values(self, rank: int) -> _Upgrades:
        shared = self._queries_per_key >= 4
        return {
            "q2_k_s": shared and "q4_k",
            "q2_k": "q4_k" if shared else "q3_k",
            "iq3_xxs": "q4_k" if shared else not self._imatrix and "iq3_s",
            **dict.fromkeys(("iq3_xs", "iq3_s"), shared and "q4_k"),
            "iq3_m": "q4_k",
            "q3_k_m": "q5_k" if rank < 2 else "q4_k",
            "q3_k_l": "q5_k",
            "q4_k_s": rank < 4 and "q5_k",
            **dict.fromkeys(("iq4_nl", "iq4_xs"), shared and "q5_k"),
            **dict.fromkeys(("q4_k_m", "q5_k_m"), _is_favoured(rank, len(self._value_ranks)) and "q6_k"),
        }

    def _down(self, layer: int) -> _Upgrades:
        early = layer < self._layers // 8
        return {
            "q2_k_s": early and "q4_k",
            "q2_k": "q3_k",
            "iq3_xxs": not self._imatrix and ("q4_k" if early else "q3_k"),
            "iq3_m": (early or (self._eight_experts and _is_favoured(layer, self._layers))) and "q4_k",
            "q3_k_m": "q5_k" if layer < self._layers // 16 else "q4_k",
            "q3_k_l": "q5_k",
            "q4_k_s": early and "q5_k",
            "q4_0": early and self._imatrix and "q4_1",
            "q5_0": early and self._imatrix and "q5_1",
            **dict.fromkeys(("iq4_nl", "iq4_xs"), early and not self._imatrix and "q5_k"),
            **dict.fromkeys(("q4_k_m", "q5_k_m"), _is_favoured(layer, self._layers) and "q6_k"),
        }

    def _attention_output(self) -> dict[str, str]:
        if self._eight_experts:
            codebooks = ("iq3_xxs", "iq3_xs", "iq3_s", "iq3_m", "iq4_xs", "iq4_nl")
            return dict.fromkeys(("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", *codebooks), "q5_k")
        return {"q2_k": "q3_k", "iq3_xxs": "iq3_s", "iq3_m": "q4_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}


def _is_favoured(layer: int, layers: int) -> bool:
    """The first and the last eighth, and every third layer between."""
    return not _is_inner(layer, layers) or (layer - layers // 8) % 3 == 2


def _is_inner(layer: int, layers: int) -> bool:
    return layers // 8 <= layer < 7 * layers // 8


def _ranks(names: Iterable[str]) -> dict[str, int]:
    """Each tensor's place in llama.cpp's order."""
    ordered = sorted(names, key=lambda name: (_layer_of(name), name.partition("blk.")[2]))
    return {name: rank for rank, name in enumerate(ordered)}


def _layer_of(name: str) -> int:
    found = _LAYER.search(name)
    return int(found[1]) if found else 0
