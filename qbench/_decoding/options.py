"""The checks on what a caller asks an engine for. Each error names the option."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from qbench._decoding.sampling import Sampler


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def count(name: str, value: Any, least: int = 0) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r:.40}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r:.40}")
    return bool(value)


def for_each(name: str, value: Any, prompts: int) -> list[int | None]:
    """An option that is one count or None, or one of those for each prompt."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple | range):
        return [None if value is None else count(name, value)] * prompts
    if len(value) != prompts:
        raise ValueError(
            f"{name} must be one value, or one for each of the {prompts} prompts, not {len(value)}"
        )
    return [None if each is None else count(f"{name}[{at}]", each) for at, each in enumerate(value)]


def sampler(temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> Sampler:
    for name, value in {"temperature": temperature, "top_p": top_p, "min_p": min_p}.items():
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {value!r:.40}")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and not negative, unlike {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
    if not 0 <= min_p <= 1:
        raise ValueError(f"min_p must be from 0 to 1, not {min_p}")
    return Sampler(float(temperature), count("top_k", top_k), float(top_p), float(min_p))


def stops(stop: Any) -> list[str]:
    listed = [] if stop is None else list(stop) if _is_collection(stop) else [stop]
    if wrong := [each for each in listed if not isinstance(each, str)]:
        raise TypeError(f"stop must be a text or a list of texts, not {wrong[0]!r:.40}")
    if "" in listed:
        raise ValueError("a stop string cannot be empty")
    return listed


def prompts(given: Any) -> list[Any]:
    listed = list(given) if _is_collection(given) else None
    if listed is None or any(is_integer(each) or isinstance(each, Mapping) for each in listed[:1]):
        raise TypeError("generate takes a list of prompts; for a single one, call generate([prompt])")
    return listed


def prompt(given: Any) -> str | list[int] | list[Mapping[str, Any]]:
    if isinstance(given, str):
        return given
    if _is_collection(given) and not isinstance(given, Set) and getattr(given, "ndim", 1) == 1:
        items = given.tolist() if hasattr(given, "tolist") else list(given)
        if all(map(is_integer, {type(each): each for each in items}.values())):
            return list(map(int, items))
        if all(isinstance(each, Mapping) for each in items):
            return items
    raise TypeError(f"a prompt is a text, a list of token ids or a list of chat messages, not {given!r:.60}")


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)
