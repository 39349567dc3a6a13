"""Parsers for option values. Each takes one text or a repeated option's texts, and drops duplicates.

A mistake raises ValueError, which the entry point prints without a traceback.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Callable, Collection, Iterable
from typing import Any

from qbench.suites.models import Shape

Texts = str | Iterable[str]

_COUNT = re.compile(r"0*[1-9][0-9]{0,17}")
_TIMES = re.compile(r"\s*[xX×]\s*")


def parse_shapes(texts: Texts) -> list[Shape]:
    """`4096x11008`, `4096X11008`, `4096×11008` or `4096,11008`; or a list, `64x256,128x256`."""
    shapes = []
    for text in _each(texts):
        items = _items(text)
        for sides in [_TIMES.split(item) for item in items] if _TIMES.search(text) else [items]:
            if len(sides) != 2 or not all(map(_COUNT.fullmatch, sides)):
                raise ValueError(
                    f"--shape takes two positive integers, outputs by inputs, as in 4096x11008; got {text!r}"
                )
            shapes.append((int(sides[0]), int(sides[1])))
    return list(dict.fromkeys(shapes))


def parse_sizes(text: str, option: str, example: str) -> tuple[int, ...]:
    """A shape of as many dimensions as `example`, written in any of `parse_shapes`' ways."""
    sizes = re.split(r"\s*[xX×,]\s*", text.strip().strip("()[]"))
    count = example.count("x") + 1
    if not all(map(_COUNT.fullmatch, sizes)) or (len(sizes) != count and "..." not in example):
        raise ValueError(f"{option} takes positive sizes, as in {example}; got {text!r}")
    return tuple(map(int, sizes))


def parse_counts(texts: Texts, option: str, *, with_zero: bool = False) -> list[int]:
    """Positive integers, such as `1,8,128`. `option` is the flag to name in an error."""
    items = _items(texts)
    for item in items:
        if not (_COUNT.fullmatch(item) or (with_zero and item == "0")):
            kind = "0 or " * with_zero + "positive integers"
            raise ValueError(f"{option} takes {kind}, separated by commas; got {item!r}")
    return list(dict.fromkeys(map(int, items)))


def parse_choices(texts: Texts, option: str, choices: Collection[str]) -> list[str]:
    """Names among the lower-case `choices`, in any letter case."""
    items = _items(texts)
    for item in items:
        if item.lower() not in choices:
            raise ValueError(f"unknown {option} {item!r}; choose from {', '.join(choices)}")
    return list(dict.fromkeys(item.lower() for item in items))


def parse_formats(texts: Texts) -> list[str]:
    """Format names, `common` for the 13 that most files are made of, or `all` for every format."""
    from qbench.suites.workload import COMMON_FORMATS
    from qbench_kernels.formats import BY_NAME

    groups = {"common": COMMON_FORMATS, "all": tuple(BY_NAME)}
    names = parse_choices(texts, "--format", [*BY_NAME, *groups])
    return list(dict.fromkeys(each for name in names for each in groups.get(name, [name])))


def parse_list(texts: Texts | None) -> list[str]:
    return list(dict.fromkeys(filter(None, _items(texts or ()))))


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of options that it shares with others, as a single parameter."""
    parameters, groups = [], {}
    for own in inspect.signature(command, eval_str=True).parameters.values():
        members = [own]
        if dataclasses.is_dataclass(own.annotation):
            hints = typing.get_type_hints(own.annotation, include_extras=True)
            members = [
                own.replace(name=field.name, default=field.default, annotation=hints[field.name])
                for field in dataclasses.fields(own.annotation)
            ]
            groups[own.name] = own.annotation, [member.name for member in members]
        parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        for name, (group, keys) in groups.items():
            values[name] = group(**{key: values.pop(key) for key in keys})  # type: ignore[operator]
        command(**values)

    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened


def _each(texts: Texts) -> Iterable[str]:
    return [texts] if isinstance(texts, str) else texts


def _items(texts: Texts) -> list[str]:
    return [item.strip() for text in _each(texts) for item in text.split(",")]
