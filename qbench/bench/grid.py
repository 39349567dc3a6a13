"""Configurations of a benchmark, and the names that they give its cases."""

from __future__ import annotations

import enum
import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Tags = str | Iterable[str]


@dataclass(frozen=True)
class Config:
    parameters: Mapping[str, Any]
    tags: tuple[str, ...] = ()


def configs(*rows: Mapping[str, Any], tags: Tags = ()) -> list[Config]:
    """The configurations as listed, each a dict of parameters. Lists of them add up with `+`."""
    for row in rows:
        if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
            raise TypeError(f"a configuration is a dict of parameters by name, not {row!r:.60}")
    names = tag_names(tags)
    return [Config(dict(row), names) for row in rows]


def product(*, tags: Tags = (), **axes: Any) -> list[Config]:
    """Every combination of the parameters' values. Only lists and ranges are expanded."""
    combinations = itertools.product(*_choices(axes))
    return configs(*(dict(zip(axes, values, strict=True)) for values in combinations), tags=tags)


def sample(count: int, /, *, seed: int = 0, tags: Tags = (), **axes: Any) -> list[Config]:
    """`count` different combinations out of `product`'s, the same ones on every machine."""
    choices = _choices(axes)
    total = math.prod(map(len, choices))
    if not 1 <= count <= total:
        raise ValueError(f"cannot sample {count} configurations out of {total}")
    # Of Python's and NumPy's generators, only random() promises the same numbers in every version.
    draw = random.Random(seed).random
    picks: set[tuple[int, ...]] = set()
    while len(picks) < count:
        picks.add(tuple(int(draw() * len(values)) for values in choices))
    rows = ({key: values[i] for key, values, i in zip(axes, choices, p, strict=True)} for p in sorted(picks))
    return configs(*rows, tags=tags)


def _choices(axes: Mapping[str, Any]) -> list[Sequence[Any]]:
    # A tuple is one value, since that is how shapes are written.
    choices = [values if isinstance(values, list | range) else [values] for values in axes.values()]
    for key, values in zip(axes, choices, strict=True):
        if not values:
            raise ValueError(f"the parameter {key} has no values")
    return list(choices)


def tag_names(tags: Tags) -> tuple[str, ...]:
    names = (tags,) if isinstance(tags, str) else tuple(tags)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"tags are strings, unlike {tags!r}")
    return names


def long_name(base: str, parameters: Mapping[str, Any]) -> str:
    """As in add_M8_N2_K1_cpu."""
    parts = (("" if key == "device" else key) + spell(value) for key, value in parameters.items())
    return "_".join([base, *parts])


def short_name(base: str, parameters: Mapping[str, Any]) -> str:
    """As in add_8_2_1_cpu."""
    return "_".join([base, *map(spell, parameters.values())])


def spell(value: Any) -> str:
    """A parameter's value as a name has it, the same in every process."""
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, str):
        return value.name if isinstance(value, enum.Enum) else value
    if isinstance(value, tuple | list):
        is_nested = any(isinstance(item, tuple | list) for item in value)
        return ("-" if is_nested else "x").join(map(spell, value)) or "()"
    if isinstance(value, set | frozenset):
        return "-".join(sorted(map(spell, value)))
    if isinstance(value, Mapping):
        return "-".join(f"{key}{spell(item)}" for key, item in value.items())
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    text = str(value)
    if " at 0x" in text or "\n" in text or getattr(value, "ndim", 0) > 0:
        raise TypeError(
            f"a parameter that is a {type(value).__name__} gives no stable name; "
            "pass a string or a shape, and make the object in the benchmark's function"
        )
    return text.removeprefix("torch.")
