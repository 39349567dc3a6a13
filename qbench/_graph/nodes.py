"""The graph: nodes that each stand for a contiguous buffer of one dtype, and strided views of those buffers.

It is plain data. A node says what it computes and names its weights, and `lowering` says how.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qbench._graph import guards
from qbench._graph.guards import BATCH_SOURCE, UnsupportedError
from qbench_kernels.attention.both_ways import BothWays
from qbench_kernels.attention.convolution import Convolution
from qbench_kernels.attention.delta_rule import DeltaRule
from qbench_kernels.attention.pages import Attention
from qbench_kernels.graph import sizes
from qbench_kernels.graph.dense import Matmul
from qbench_kernels.graph.sizes import Polynomial, Size, Sizes

_serial_numbers = itertools.count()
# The number and name of the torch call that is being captured.
origin: contextvars.ContextVar[tuple[int, str]] = contextvars.ContextVar("origin", default=(-1, "copy"))


@dataclass(eq=False, repr=False)
class Node:
    shape: Sizes
    operands: tuple[View, ...]
    # Kernels compute in float32, and so write nothing else. An input or a weight can have another type.
    dtype: str = field(default="float32", kw_only=True)
    # Operands are older than their users, so this orders a graph.
    serial: float = field(init=False, default_factory=_serial_numbers.__next__)
    origin: tuple[int, str] = field(init=False, default_factory=origin.get)
    kept_tokens_only: bool = field(
        init=False, default=False
    )  # its batch is the tokens whose output is wanted

    @functools.cached_property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    def view(self) -> View:
        return View(self, self.shape, sizes.dense_strides(self.shape))


@dataclass(eq=False, repr=False)
class Input(Node):
    """A buffer that each call supplies."""

    index: int


@dataclass(eq=False, repr=False)
class Weight(Node):
    """A tensor of the model, which a program looks up by name. The dtype of a packed one is its format."""

    name: str


@dataclass(eq=False, repr=False)
class Constant(Node):
    values: np.ndarray

    @functools.cached_property
    def floats(self) -> np.ndarray:
        """What tables point into. It is made while the graph is compiled, before another thread can ask."""
        with np.errstate(over="ignore"):
            return np.asarray(self.values, np.float32, order="C")


@dataclass(eq=False, repr=False)
class Literal(Node):
    number: float


@dataclass(eq=False, repr=False)
class Scalar(Node):
    """A Python number that is worked out for each call, from its inputs and its batch size."""

    evaluate: Callable[[Sequence[Any], int], Any]
    example: Any = None
    sources: frozenset[int] = frozenset()  # the inputs that it depends on, and perhaps BATCH_SOURCE
    index: int | None = None  # the input that it is, if it is one


@dataclass(eq=False, repr=False)
class Foreign(Node):
    """An operator that the caller runs, between two tables."""


@dataclass(eq=False, repr=False)
class Map(Node):
    """An elementwise function of operands that have its shape."""

    function: str


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """Its operand, combined over the axes that follow its own."""

    function: str


@dataclass(eq=False, repr=False)
class Concatenate(Node):
    axis: int


@dataclass(eq=False, repr=False)
class Product(Node):
    kernel: Matmul


@dataclass(eq=False, repr=False)
class Operator(Node):
    """One with kernels of its own. Its operands are contiguous."""


@dataclass(eq=False, repr=False)
class PackedProduct(Operator):
    """Its operands are (tokens, columns), and perhaps a bias, or for experts their ids."""

    weight: Weight
    precision: str
    by_experts: bool = False


@dataclass(eq=False, repr=False)
class RowMajorProduct(Operator):
    """Its operands are (tokens, columns), and float weights of (rows, columns)."""


@dataclass(eq=False, repr=False)
class RowMajorExperts(Operator):
    """Its operands are (tokens, columns), float weights of (experts, rows, columns), and the experts' ids."""


@dataclass(eq=False, repr=False)
class LowRank(Operator):
    """Its operands are (tokens, columns), two factors as `low_rank.task` takes them, and their scales."""


@dataclass(eq=False, repr=False)
class PackedRows(Operator):
    """The rows that its operand names."""

    weight: Weight


@dataclass(eq=False, repr=False)
class Rows(Operator):
    """Of its first operand, a matrix, the rows that the second names."""


@dataclass(eq=False, repr=False)
class Gather(Operator):
    """Of each row of its first operand, the elements that the same row of the second names."""


@dataclass(eq=False, repr=False)
class TopK(Operator):
    """Each row has the largest values of its operand's, and then their indices."""


class Cached(NamedTuple):
    """What one operator keeps from step to step, and where."""

    layer: int
    shape: Attention | Convolution | DeltaRule
    offset: int  # in bytes, in each page or in a sequence's recurrent states
    table: int = 0  # of pages, which the attention layers of one window share

    @property
    def nbytes(self) -> int:
        return (
            self.shape.page_bytes
            if isinstance(self.shape, Attention)
            else 4 * math.prod(self.shape.state_shape)
        )


@dataclass(eq=False, repr=False)
class Mixer(Operator):
    """Where the tokens of a sequence meet. Its first operand describes the ragged step."""

    cached: Cached


@dataclass(eq=False, repr=False)
class Append(Mixer):
    """It writes keys and values to the cache. Its own buffer stays empty, and only orders its readers."""


@dataclass(eq=False, repr=False)
class Attend(Mixer):
    """Its further operands are the `Append`, the queries, and perhaps the sinks."""


@dataclass(eq=False, repr=False)
class Recur(Mixer):
    """A convolution or the delta rule. Its further operands are its kernel's."""


@dataclass(eq=False, repr=False)
class AttendBothWays(Operator):
    """An encoder's mixer, which keeps nothing. Its operands are the step, the queries, keys and values."""

    attention: BothWays


def _arithmetic(function: str, *, reflected: bool = False) -> Callable[[View, Any], View]:
    return lambda self, other: apply(function, other, self) if reflected else apply(function, self, other)


@dataclass(frozen=True)
class View:
    node: Node
    shape: Sizes
    strides: Sizes  # in elements, like the offset
    offset: Size = 0

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __lt__, __gt__ = _arithmetic("less"), _arithmetic("less", reflected=True)

    def __neg__(self) -> View:
        return self * -1

    def __bool__(self) -> bool:
        raise UnsupportedError("an option that is not a constant")

    def __index__(self) -> int:
        """A scalar argument that serves as an axis or a size has to keep its value."""
        if not isinstance(self.node, Scalar):
            raise UnsupportedError("a tensor in place of an integer")
        guards.pin(self.node.sources)
        return int(self.node.example)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return sizes.collapse(self.shape, [self.strides])[1][0] in ((), (1,))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its node's elements, in their order."""
        return self.offset == 0 and self.is_contiguous and self.numel == sizes.product(self.node.shape)

    def units_per_token(self, unit: int) -> int:
        """Of a contiguous view, how many runs of `unit` elements each token has in its own part of the node.

        Zero if the view is not laid out by tokens.
        """
        own = sizes.per_token(self.numel)
        return (
            own // unit
            if self.offset == 0 and own % unit == 0 and own == sizes.per_token(self.node.numel)
            else 0
        )

    @functools.cached_property
    def contiguous(self) -> View:
        """In float32."""
        return self if self.node.dtype == "float32" and self._is_dense else apply("copy", self)

    @property
    def dense(self) -> View:
        """Contiguous, and in its own dtype if that needs no copy."""
        return self if self._is_dense else self.contiguous

    @property
    def _is_dense(self) -> bool:
        return self.is_contiguous and not isinstance(self.node, Literal | Scalar)


def as_view(operand: Any) -> View:
    if isinstance(operand, View):
        return operand
    if isinstance(operand, Polynomial):
        return Scalar(
            (), (), lambda inputs, batch: sizes.at(operand, batch), None, frozenset([BATCH_SOURCE])
        ).view()
    if isinstance(operand, np.ndarray):
        return Constant(operand.shape, (), operand).view()
    if isinstance(operand, int | float):
        return Literal((), (), float(operand)).view()
    raise UnsupportedError(f"an operand of type {type(operand).__name__}")


def stored(view: View) -> View:
    """The same values, as the whole of a buffer that a kernel writes: a new tensor can be that buffer."""
    is_computed = isinstance(view.node, Map | Reduce | Concatenate | Product | Operator)
    return view if is_computed and view.is_whole else apply("copy", view)


def same_size(a: Size, b: Size) -> Size:
    """The size of two axes that torch has found equal in the example."""
    if a != b:
        guards.fix_batch(f"{origin.get()[1]} needs {a} == {b}")
    return a


def common_shape(shapes: Iterable[Sizes]) -> Sizes:
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(same_size, [s for s in axis if s != 1] or [1]) for axis in axes)[::-1]


def broadcast(view: View, shape: Sizes) -> View:
    added = len(shape) - view.rank
    strides: list[Size] = [0] * added
    for own, stride, size in zip(view.shape, view.strides, shape[added:], strict=True):
        if own != 1:
            same_size(own, size)
        strides.append(stride if own != 1 else 0)
    return View(view.node, shape, tuple(strides), view.offset)


def apply(function: str, *operands: Any) -> View:
    """One of the kernels' elementwise functions, with broadcasting."""
    views = [as_view(operand) for operand in operands]
    shape = common_shape(view.shape for view in views)
    return Map(shape, tuple(broadcast(view, shape) for view in views), function).view()


def ancestors(views: Iterable[View]) -> list[Node]:
    """The nodes that the views depend on, oldest first."""
    found: set[Node] = set()
    pending = [view.node for view in views]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [operand.node for operand in node.operands]
    return sorted(found, key=lambda node: node.serial)
