"""The values that codes and scales can take. Formats import this, so it must not import Numba."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from qbench_kernels.planes import Levels

_TABLE_SIZE = 16
_HALF_MULTIPLES = 2048  # an fp16 number is at most so many times its spacing


class Span(NamedTuple):
    """Consecutive integers, stored as consecutive codes."""

    lowest: np.float32
    highest: np.float32
    lowest_code: np.float32 = np.float32(0)


class Table(NamedTuple):
    """Integers in rising order, as staircases over half steps above the lowest."""

    lowest: np.float32
    highest: np.float32
    edges: tuple[np.int16, ...]  # from which each is the nearest
    value_rises: tuple[np.int16, ...]
    code_rises: tuple[np.int16, ...]


Grid = Span | Table


@functools.cache
def code_grid(levels: Levels) -> Grid:
    if levels.table is None:
        return factor_span(levels)
    values = sorted(levels.table)
    values += values[-1:] * (_TABLE_SIZE - len(values))
    codes = [levels.table.index(value) for value in values]
    edges = [0, *(below + above - 2 * values[0] for below, above in itertools.pairwise(values))]
    rises = np.diff([values, codes], prepend=0)
    columns = (tuple(map(np.int16, column)) for column in (edges, *rises))
    return Table(np.float32(values[0]), np.float32(values[-1]), *columns)


def factor_span(levels: Levels | None) -> Span:
    """The integers that multiply a block's step: its groups' factors, or else fp16's significands."""
    ends = (levels.values[0], levels.values[-1]) if levels else (-_HALF_MULTIPLES, _HALF_MULTIPLES)
    return Span(*map(np.float32, ends))
