"""Sizes and strides that may depend on the batch size, B. One that does not is a plain int."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Size: TypeAlias = "int | Polynomial"
Sizes: TypeAlias = "tuple[Size, ...]"


@dataclass(frozen=True)
class Polynomial:
    coefficients: tuple[int, ...]  # of 1, B, B², ...; there are two or more, and the last is not zero

    def __add__(self, other: Size) -> Size:
        return _size(map(sum, itertools.zip_longest(self.coefficients, terms(other), fillvalue=0)))

    def __mul__(self, other: Size) -> Size:
        return _times(self.coefficients, terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __str__(self) -> str:
        parts = [
            f"{factor:+}" if not power else f"{factor:+}B{f'^{power}' * (power > 1)}"
            for power, factor in enumerate(self.coefficients)
            if factor
        ]
        return "".join(reversed(parts)).replace("+1B", "+B").replace("-1B", "-B").lstrip("+")


BATCH = Polynomial((0, 1))


def terms(size: Size) -> tuple[int, ...]:
    return size.coefficients if isinstance(size, Polynomial) else (size,)


def _size(coefficients: Iterable[int]) -> Size:
    kept = list(coefficients)
    while len(kept) > 1 and not kept[-1]:
        kept.pop()
    return Polynomial(tuple(kept)) if len(kept) > 1 else kept[0]


@functools.lru_cache(maxsize=4096)  # a model's layers ask for the same few products thousands of times
def _times(a: tuple[int, ...], b: tuple[int, ...]) -> Size:
    return sum(_size([0] * power + [factor * own for own in a]) for power, factor in enumerate(b))


def at(size: Size, batch: Any) -> Any:
    """The size for a batch, which is an int or a run-time value."""
    if type(size) is int:
        return size
    *lower, total = size.coefficients  # type: ignore[union-attr]
    for coefficient in lower[::-1]:
        total = total * batch + coefficient
    return total


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total *= size
    return total


def divide(size: Size, by: Size) -> Size | None:
    """The quotient, if it is whole for every batch."""
    quotient: Size = 0
    while size != 0 and by != 0:
        power = len(terms(size)) - len(terms(by))
        factor, rest = divmod(terms(size)[-1], terms(by)[-1])
        if power < 0 or rest:
            break
        term = _size([0] * power + [factor])
        quotient, size = quotient + term, size - term * by
    return quotient if size == 0 and by != 0 else None


def per_token(size: Size) -> int:
    """The factor by which this size is a multiple of the batch; zero if it is not one."""
    coefficients = terms(size)
    return coefficients[1] if len(coefficients) == 2 and not coefficients[0] else 0


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: Sizes) -> Sizes:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def collapse(shape: Sizes, strides: Sequence[Sizes]) -> tuple[Sizes, tuple[Sizes, ...]]:
    """The fewest axes that visit the same elements of several arrays, in the same order."""
    axes: list[tuple[Size, Sizes]] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if axes and axes[-1][1] == tuple(step * size for step in steps):
            axes[-1] = (axes[-1][0] * size, steps)
        elif size != 1:
            axes.append((size, steps))
    return tuple(size for size, _ in axes), tuple(tuple(s[i] for _, s in axes) for i in range(len(strides)))


def spell(shape: Sizes) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"
