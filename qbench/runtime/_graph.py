"""The graph: nodes that each fill a contiguous float32 buffer, and strided views of those buffers."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from qbench.runtime import _guards
from qbench.runtime._guards import BATCH_SOURCE, UnsupportedError
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.graph import sizes
from qbench_kernels.graph.dense import Matmul
from qbench_kernels.graph.sizes import Polynomial, Size, Sizes

_serial_numbers = itertools.count()
# The number and name of the torch call that is being lowered.
origin: contextvars.ContextVar[tuple[int, str]] = contextvars.ContextVar("origin", default=(-1, "copy"))


@dataclass(eq=False, repr=False)
class Node:
    shape: Sizes
    operands: tuple[View, ...]
    # Operands are older than their users, so this orders a graph.
    serial: float = field(init=False, default_factory=_serial_numbers.__next__)
    origin: tuple[int, str] = field(init=False, default_factory=origin.get)
    is_late: bool = field(init=False, default=False)  # computed only for the tokens that are kept

    @functools.cached_property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    def view(self) -> View:
        return View(self, self.shape, sizes.dense_strides(self.shape))


@dataclass(eq=False, repr=False)
class Given(Node):
    """A tensor that comes from torch in each call: an input, or a result of its operand, an `InTorch`."""

    dtype: torch.dtype
    index: int


@dataclass(eq=False, repr=False)
class Constant(Node):
    tensor: torch.Tensor

    @functools.cached_property
    def floats(self) -> torch.Tensor:
        """What tables point into. It is made while the graph is compiled, before another thread can ask."""
        return self.tensor.float().contiguous()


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
class PackedProduct(Node):
    """Its operands are contiguous: (tokens, columns), and perhaps a bias, or for experts their ids."""

    panels: Panels  # which tables point into
    format: str
    precision: str
    by_experts: bool = False


@dataclass(eq=False, repr=False)
class Operator(Node):
    """One with kernels of its own. Its operands are contiguous."""

    def pieces(self, binding: Any, rows: int, *addresses: Any) -> Iterator[Any]:
        """Its tasks for a batch of `rows`, given the addresses of its result and its operands."""
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class InTorch(Node):
    """An operator that torch runs. `run` takes (operands, inputs, batch) and gives a list of tensors."""

    dtypes: tuple[torch.dtype, ...]  # of the operands
    run: Callable[[Sequence[torch.Tensor], Sequence[Any], int], list[torch.Tensor]]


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
        _guards.pin(self.node.sources)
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
        in_memory = not isinstance(self.node, Literal | Scalar)
        return self if self.is_contiguous and in_memory else apply("copy", self)


def as_view(operand: Any) -> View:
    if isinstance(operand, View):
        return operand
    if isinstance(operand, Polynomial):
        return Scalar(
            (), (), lambda inputs, batch: sizes.at(operand, batch), None, frozenset([BATCH_SOURCE])
        ).view()
    if isinstance(operand, torch.Tensor):
        return Constant(tuple(operand.shape), (), operand).view()
    if isinstance(operand, int | float):
        return Literal((), (), float(operand)).view()
    raise UnsupportedError(f"an operand of type {type(operand).__name__}")


def stored(view: View) -> View:
    """The same values, as the whole of a buffer that a kernel writes: a new tensor can be that buffer."""
    is_computed = isinstance(view.node, Map | Reduce | Concatenate | Product | PackedProduct | Operator)
    return view if is_computed and view.is_whole else apply("copy", view)


def same_size(a: Size, b: Size) -> Size:
    """The size of two axes that torch has found equal in the example."""
    if a != b:
        _guards.fix_batch(f"{origin.get()[1]} needs {a} == {b}")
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
