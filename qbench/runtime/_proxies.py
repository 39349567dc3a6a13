"""What a module gets in place of its inputs: torch.fx proxies that know their shapes and example values."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import fx

from qbench._graph import guards
from qbench._graph.guards import BATCH_SOURCE, STATE_SOURCE, RefusedError
from qbench._graph.nodes import Scalar, View, as_view
from qbench._torch import private
from qbench_kernels.graph import sizes
from qbench_kernels.graph.sizes import Polynomial, Size

# Attributes that are the same for every call.
_STATIC = {"dtype", "device", "layout", "ndim", "dim", "ndimension", "element_size", "requires_grad"}
_STATIC |= {"is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_floating_point", "is_complex"}
_STATIC |= {"is_contiguous"}  # the example's answer will do, since no result depends on strides
_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "T": lambda x: x.permute(*reversed(range(x.ndim))) if x.ndim else x,
    "mT": lambda x: x.transpose(-1, -2),
    "data": lambda x: x.detach(),
}
_OWN = {"tracer", "value", "example", "version", "shape", "size", "numel", "item", "tolist", "numpy"}

KEEPS_STATE = "cannot compile a module that keeps state between calls; pass the state in, and return it"


def refuse_data_dependence(what: str) -> NoReturn:
    raise RefusedError(
        f"cannot compile data-dependent control flow: the module {what}; "
        "use torch.where, or branch outside it"
    )


class Traced(fx.Proxy):
    tracer: Any

    def __init__(self, tracer: Any, value: Any, example: Any) -> None:
        self.tracer, self.value, self.example = tracer, value, example

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.example!r})"


def _in_place(function: Callable[..., Any]) -> Any:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


class TracedTensor(Traced, torch.Tensor):  # type: ignore[misc]
    """A tensor too, so that a module which asks takes the branch that it takes in eager torch."""

    value: View
    example: torch.Tensor

    def __new__(cls, tracer: Any, value: View, example: torch.Tensor) -> TracedTensor:
        return private.tensor_without_memory(cls, example)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RefusedError(f"cannot compile {operator}, which the module calls where no tracer can see it")

    def __init__(self, tracer: Any, value: View, example: torch.Tensor) -> None:
        super().__init__(tracer, value, example)
        # Aliases share a version counter, so this falls behind when one of them is written to.
        self.version = private.version(example)

    __iadd__, __isub__, __imul__ = map(_in_place, (operator.iadd, operator.isub, operator.imul))
    __itruediv__, __ipow__, __imod__ = map(_in_place, (operator.itruediv, operator.ipow, operator.imod))
    __ifloordiv__, __iand__, __ior__ = map(_in_place, (operator.ifloordiv, operator.iand, operator.ior))
    __ixor__ = _in_place(operator.ixor)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            return object.__getattribute__(self, name)
        if name in _STATIC:
            return getattr(self.example, name)
        if name in _PROPERTIES:
            return _PROPERTIES[name](self)
        if not callable(getattr(torch.Tensor, name, None)):
            raise AttributeError
        return lambda *args, **kwargs: self.tracer.create_proxy("call_method", name, (self, *args), kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a traced tensor has no attribute {name!r}")

    @property
    def shape(self) -> tuple[Any, ...]:  # type: ignore[override]
        if all(isinstance(size, int) for size in self.value.shape):
            return self.example.shape
        return tuple(traced_size(self.tracer, size) for size in self.value.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        return traced_size(self.tracer, self.value.numel)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    def __bool__(self) -> bool:
        refuse_data_dependence("branches on a tensor's value")

    def _as_number(self, *_: Any, **__: Any) -> NoReturn:
        refuse_data_dependence("reads a tensor's values into Python")

    __float__ = __int__ = __index__ = __array__ = __dlpack__ = item = tolist = numpy = _as_number


class TracedNumber(Traced):
    """A size that depends on the batch, or a number that depends on the scalar arguments."""

    value: Polynomial | View

    @property
    def scalar(self) -> Scalar:
        node = as_view(self.value).node
        assert isinstance(node, Scalar)
        return node

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.example, name):
            raise AttributeError(name)
        return getattr(self._pinned(), name)

    def __bool__(self) -> bool:
        if isinstance(self.value, Polynomial):
            return guards.holds(self.value, "!=", 0)
        if not self.scalar.sources & {STATE_SOURCE} and self.scalar.sources != {BATCH_SOURCE}:
            refuse_data_dependence("branches on a scalar argument")
        return bool(self._pinned())

    def __index__(self) -> int:
        return operator.index(self._pinned() if isinstance(self.example, int) else self.example)

    def __int__(self) -> int:
        return int(self._pinned())

    def __float__(self) -> float:
        return float(self._pinned())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._pinned(), digits)

    def __hash__(self) -> int:
        return hash(self._pinned())

    def _pinned(self) -> Any:
        self.refuse_if_kept()
        guards.pin(self.scalar.sources)
        return self.example

    def refuse_if_kept(self) -> None:
        if isinstance(self.value, View) and STATE_SOURCE in self.scalar.sources:
            raise RefusedError(KEEPS_STATE)


class TracedSize(TracedNumber):
    """A size that can go to torch in a list of sizes, as in `torch.zeros(batch, 3)`.

    torch's parser takes it there only without a `__torch_function__`, so the tracer's mode catches the call.
    """

    __torch_function__ = private.no_torch_function

    def __index__(self) -> int:
        # The parser asks too, just to check. If that is who asks, the mode strikes the note out again.
        self.tracer.sizes_read_at.add(call_site())
        return int(self.example)


def kept_number(number: float) -> TracedNumber:
    """Stands for a number that calls change. A module may go on counting with it, but not use it."""
    scalar = Scalar((), (), lambda inputs, batch: number, number, frozenset([STATE_SOURCE]))
    return TracedNumber(_Counting(fx.Graph()), scalar.view(), number)


class _Counting(fx.proxy.GraphAppendingTracer):
    def create_proxy(self, kind: str, target: Any, args: Any, *_: Any, **__: Any) -> Any:
        if not all(isinstance(operand, int | float | TracedNumber) for operand in args):
            raise RefusedError(KEEPS_STATE)
        return python_arithmetic(self, target, args)


def call_site() -> tuple[Any, int]:
    """The instruction that led to the function that calls this."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


def traced_size(tracer: Any, size: Size) -> int | TracedNumber:
    if isinstance(size, int):
        return size
    return TracedSize(tracer, size, sizes.at(size, guards.current_guards.get().batch))


def evaluated(operand: Any, inputs: Any, batch: int) -> Any:
    return operand.evaluate(inputs, batch) if isinstance(operand, Scalar) else operand


def python_arithmetic(tracer: Any, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """An operator on numbers alone. Sizes stay polynomials where they can, and the rest stays in Python."""
    values = [operand.value if isinstance(operand, Traced) else operand for operand in operands]
    if all(type(value) in (int, Polynomial) for value in values):
        for relation, compare in guards.RELATIONS.items():
            if function is compare:
                return guards.holds(values[0], relation, values[1])
        if function in (operator.add, operator.sub, operator.mul, operator.neg):
            return traced_size(tracer, function(*values))
        if function in (operator.floordiv, operator.mod) and (whole := sizes.divide(*values)) is not None:
            return traced_size(tracer, whole if function is operator.floordiv else 0)
    example = function(*(operand.example if isinstance(operand, Traced) else operand for operand in operands))
    parts = [operand.scalar if isinstance(operand, TracedNumber) else operand for operand in operands]
    sources = frozenset().union(*(part.sources for part in parts if isinstance(part, Scalar)))
    if not isinstance(example, int | float):  # such as a list times a count
        guards.pin(sources)
        return example

    def evaluate(inputs: Any, batch: int) -> Any:
        return function(*(evaluated(part, inputs, batch) for part in parts))

    return TracedNumber(tracer, Scalar((), (), evaluate, example, sources).view(), example)
