"""Operators that move no data, and `cat`. torch has already accepted their arguments for the example."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from qbench._graph.guards import UnsupportedError, fix_batch, holds
from qbench._graph.nodes import Concatenate, Scalar, View, broadcast, same_size
from qbench_kernels.graph import sizes
from qbench_kernels.graph.sizes import Polynomial, Size, Sizes


def as_size(size: Any) -> Size:
    return size if isinstance(size, Polynomial) else operator.index(size)


def as_int(number: Any) -> int:
    if isinstance(number, Polynomial):
        fix_batch(f"the module uses {number} as an axis or a count")
    return operator.index(number)


def axis_of(dim: Any, rank: int) -> int:
    return as_int(dim) % max(rank, 1)


def listed(arguments: Any) -> list[Any]:
    """The items of one number, a sequence, or `*arguments` that hold one sequence."""
    while isinstance(arguments, Sequence) and len(arguments) == 1:
        arguments = arguments[0]
    return list(arguments) if isinstance(arguments, Sequence) else [arguments]


def permute(x: View, order: Sequence[Any]) -> View:
    """Axes that `order` leaves out have to be of size one."""
    axes = [axis_of(dim, x.rank) for dim in order]
    return View(x.node, tuple(x.shape[a] for a in axes), tuple(x.strides[a] for a in axes), x.offset)


def transpose(input: View, dim0: Any, dim1: Any) -> View:
    first, second = axis_of(dim0, input.rank), axis_of(dim1, input.rank)
    return permute(input, [{first: second, second: first}.get(axis, axis) for axis in range(input.rank)])


def reshape(x: View, wanted: Sequence[Any]) -> View:
    if not all(hasattr(size, "__index__") or isinstance(size, Polynomial) for size in wanted):
        raise UnsupportedError("a dtype")
    shape = tuple(map(as_size, wanted))
    if -1 in shape:
        rest = sizes.divide(x.numel, -sizes.product(shape))
        if rest is None:
            fix_batch(f"{sizes.spell(x.shape)} does not always reshape to {sizes.spell(shape)}")
        shape = tuple(rest if size == -1 else size for size in shape)
    same_size(x.numel, sizes.product(shape))
    if (strides := _strides_as(x, shape)) is None:
        x, strides = x.contiguous, sizes.dense_strides(shape)
    return View(x.node, shape, strides, x.offset)


def _strides_as(x: View, shape: Sizes) -> Sizes | None:
    """The strides that show the same elements in another shape, if there are any."""
    lengths, (steps,) = sizes.collapse(x.shape, [x.strides])
    runs, strides = list(zip(lengths, steps, strict=True)), []
    for size in reversed(shape):
        length, step = runs.pop() if runs else (1, 1)
        if (left := sizes.divide(length, size)) is None:
            return None
        strides.append(step)
        if left != 1:
            runs.append((left, step * size))
    return tuple(reversed(strides))


def flatten(input: View, start_dim: Any = 0, end_dim: Any = -1) -> View:
    shape, start, stop = input.shape, axis_of(start_dim, input.rank), axis_of(end_dim, input.rank) + 1
    return reshape(input, (*shape[:start], sizes.product(shape[start:stop]), *shape[stop:]))


def unflatten(input: View, dim: Any, sizes: Sequence[Any]) -> View:
    axis = axis_of(dim, input.rank)
    return reshape(input, (*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


def squeeze(input: View, dim: Any = None) -> View:
    asked = range(input.rank) if dim is None else [axis_of(one, input.rank) for one in listed(dim)]
    return permute(input, [a for a, size in enumerate(input.shape) if a not in asked or holds(size, "!=", 1)])


def unsqueeze(input: View, dim: Any) -> View:
    axis, shape, strides = axis_of(dim, input.rank + 1), input.shape, input.strides
    return View(
        input.node, (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]), input.offset
    )


def expand(x: View, wanted: Sequence[Any]) -> View:
    own = (1,) * (len(wanted) - x.rank) + x.shape
    return broadcast(
        x, tuple(old if new == -1 else new for old, new in zip(own, map(as_size, wanted), strict=True))
    )


def narrow(input: View, dim: Any, start: Any, length: Any, step: int = 1) -> View:
    axis, shape, strides = axis_of(dim, input.rank), list(input.shape), list(input.strides)
    start, length = as_size(start), as_size(length)
    start += shape[axis] if holds(start, "<", 0) else 0
    # The example is within bounds, and these keep every other batch so.
    holds(start, ">=", 0)
    holds(length, ">=", 0)
    holds(start + (length - 1) * step, "<", shape[axis])
    offset = input.offset + start * strides[axis]
    shape[axis], strides[axis] = length, strides[axis] * step
    return View(input.node, tuple(shape), tuple(strides), offset)


def select(input: View, dim: Any, index: Any) -> View:
    return squeeze(narrow(input, dim, index, 1), dim)


def _sliced(x: View, axis: int, part: slice) -> View:
    size = x.shape[axis]

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        position = as_size(given)
        if holds(position, "<", 0):
            return position + size if holds(position + size, ">=", 0) else 0
        return position if holds(position, "<=", size) else size

    start, stop, step = (
        bound(part.start, 0),
        bound(part.stop, size),
        1 if part.step is None else as_int(part.step),
    )
    span = stop - start if holds(stop, ">=", start) else 0
    length = -(-span // step) if isinstance(span, int) else sizes.divide(span, step)
    if length is None:
        fix_batch("the module slices the batch with a step")
    return narrow(x, axis, start, length, step)


def getitem(x: View, index: Any) -> View:
    parts = index if isinstance(index, tuple) else (index,)
    axis, indexed = 0, sum(part is not None and part is not Ellipsis for part in parts)
    skipped = x.rank - indexed
    for part in parts:
        if part is Ellipsis:
            axis += skipped
        elif part is None:
            x, axis = unsqueeze(x, axis), axis + 1
        elif isinstance(part, slice):
            x, axis = _sliced(x, axis, part), axis + 1
        elif type(part) in (int, Polynomial) or (isinstance(part, View) and isinstance(part.node, Scalar)):
            x = select(x, axis, part)
        else:
            raise UnsupportedError("an index that is a tensor, a list or a bool")
    return x


def split(tensor: View, split_size_or_sections: Any, dim: Any = 0) -> tuple[View, ...]:
    size = tensor.shape[axis_of(dim, tensor.rank)]
    if isinstance(split_size_or_sections, Sequence):
        lengths = [as_size(length) for length in split_size_or_sections]
        same_size(size, sum(lengths))
    else:
        whole, each = as_int(size), as_int(split_size_or_sections)
        lengths = [min(each, whole - start) for start in range(0, max(whole, 1), max(each, 1))]
    return tuple(narrow(tensor, dim, sum(lengths[:place]), length) for place, length in enumerate(lengths))


def tensor_split(input: View, indices: Any, dim: Any = 0) -> tuple[View, ...]:
    if not isinstance(indices, Sequence):
        raise UnsupportedError("a number of sections")
    parts = itertools.starmap(slice, itertools.pairwise([None, *indices, None]))
    return tuple(_sliced(input, axis_of(dim, input.rank), part) for part in parts)


def chunk(input: View, chunks: Any, dim: Any = 0) -> tuple[View, ...]:
    size, count = input.shape[axis_of(dim, input.rank)], as_int(chunks)
    each = sizes.divide(size, count)
    return split(input, -(-as_int(size) // count) if each is None else [each] * count, dim)


def unbind(input: View, dim: Any = 0) -> tuple[View, ...]:
    return tuple(select(input, dim, index) for index in range(as_int(input.shape[axis_of(dim, input.rank)])))


def cat(tensors: Sequence[View], dim: Any = 0) -> View:
    parts = tuple(part for part in tensors if part.shape != (0,)) or tuple(tensors)  # torch skips those
    if len(parts) == 1:
        return parts[0]
    axis = axis_of(dim, parts[0].rank)
    shape = tuple(
        sum(across) if place == axis else functools.reduce(same_size, across)
        for place, across in enumerate(zip(*(part.shape for part in parts), strict=True))
    )
    return Concatenate(shape, parts, axis).view()
