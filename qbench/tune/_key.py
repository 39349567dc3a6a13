"""What a winner is filed under."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import NamedTuple

from qbench_kernels import host

Shape = tuple[int, ...]

_EXACT_UP_TO = 8  # among small sizes, one more can change which kernel is best


class Key(NamedTuple):
    device: str
    operation: str
    layout: str
    threads: int
    bucket: Shape  # its largest shape

    def __str__(self) -> str:
        subject = " ".join(filter(None, (self.operation, self.layout)))
        return f"{subject} at {describe(self.bucket)}, threads: {self.threads}, on {self.device}"


def checked_shape(shape: int | Iterable[int]) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(f"a shape is a sequence of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape has no negative sizes, unlike {sizes}")
    return sizes


def largest(shape: Shape) -> Shape:
    """The largest shape in the bucket of `shape`."""
    return tuple(size if size <= _EXACT_UP_TO else 1 << (size - 1).bit_length() for size in shape)


def smallest(shape: Shape) -> Shape:
    return tuple(size if size <= _EXACT_UP_TO else size // 2 + 1 for size in largest(shape))


def describe(bucket: Shape) -> str:
    sides = zip(smallest(bucket), bucket, strict=True)
    return " x ".join(str(high) if low == high else f"{low}-{high}" for low, high in sides) or "()"


def this_cpu() -> str:
    return f"{host.cpu_model()} ({host.cpu_name()})"
