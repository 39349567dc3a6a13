"""Turns each torch call on a proxy into nodes of our graph.

The call also runs on the example values. That has torch check the arguments, and shows the result's
dtype, and whether anything was written in place.
"""

from __future__ import annotations

import inspect
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import fx
from torch.fx.node import map_aggregate

from qbench._arrays import as_numpy, check_memory
from qbench._graph import guards, nodes
from qbench._graph.guards import RefusedError, UnsupportedError
from qbench._graph.nodes import View
from qbench._torch import operators, private
from qbench.runtime import _fallback
from qbench.runtime._fallback import leaves
from qbench.runtime._operators import MASK_OPERATORS, OPERATORS, SYNONYMS
from qbench.runtime._proxies import (
    KEEPS_STATE,
    Traced,
    TracedNumber,
    TracedSize,
    TracedTensor,
    call_site,
    python_arithmetic,
    refuse_data_dependence,
)
from qbench.tensor import QTensor
from qbench_kernels.graph import sizes

NATIVE_DTYPES = (torch.float32, torch.bool)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_RANDOM = {f"{name}{form}" for name in ("rand", "randn", "randint") for form in ("", "_like")}
_RANDOM |= {"randperm", "normal", "uniform", "bernoulli", "multinomial", "exponential", "poisson", "random"}
_IN_PLACE_OPERATORS = {f"i{name}" for name in ("add", "sub", "mul", "truediv", "pow", "and", "or")}


class Tracer(fx.proxy.GraphAppendingTracer):
    advice: ClassVar[str] = "; pass fallback=True to run it in torch"

    def __init__(self, *, fallback: bool) -> None:
        super().__init__(fx.Graph())
        self._fallback, self._calls = fallback, itertools.count()
        self._snapshots: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self.inputs: list[TracedTensor] = []
        self.weights: dict[str, Any] = {}  # by the names that the graph calls them
        self._packed: dict[int, nodes.Weight] = {}
        self.operators, self._is_over = OPERATORS, False
        self.is_recording = False  # while it runs a call on the examples
        self.is_random = False  # whether an operator that torch runs draws random numbers
        self.sizes_read_at: set[tuple[Any, int]] = set()

    def run(self, module: Callable[..., Any], arguments: list[Any]) -> Any:
        try:
            with _SizeMode(self):
                return module(*arguments)
        finally:
            self._is_over = True
            if self.sizes_read_at:
                guards.pin(frozenset([guards.BATCH_SOURCE]))

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Any:
        if self._is_over:
            raise RefusedError(KEEPS_STATE)
        function = target if kind == "call_function" else _method(target)
        operands = leaves((args, kwargs))
        is_python = getattr(function, "__module__", "") == "_operator"
        if is_python and not any(isinstance(operand, torch.Tensor) for operand in operands):
            return python_arithmetic(self, function, args)
        name = _name_of(target)
        if (kind, name) == ("call_method", "where") and len(args) > 1:  # the one method with another order
            return torch.where(args[1], args[0], *args[2:], **kwargs)
        args, kwargs = map_aggregate((tuple(args), dict(kwargs)), self.current)
        first = args[0] if args else kwargs.get("input")
        call = _fallback.Call(name, function, args, kwargs, first, operands)
        random_state = torch.get_rng_state() if self._fallback else None
        token = nodes.origin.set((next(self._calls), name))
        self.is_recording = True
        try:
            return self._record(call)
        finally:
            self.is_recording = False
            nodes.origin.reset(token)
            self.is_random |= random_state is not None and not random_state.equal(torch.get_rng_state())

    def current(self, operand: Any) -> Any:
        """An operand as it is now. A constant is copied, so that nothing changes it later."""
        if isinstance(operand, Traced):
            if operand.tracer is not self:
                raise RefusedError(KEEPS_STATE)
            if isinstance(operand, TracedNumber):
                operand.refuse_if_kept()
            elif operand.version != private.version(operand.example):
                raise RefusedError(
                    "cannot compile a use of a tensor after an in-place change to a view of it"
                )
            return operand
        if not isinstance(operand, torch.Tensor):
            return operand
        if not operand.is_cpu or operand.layout is not torch.strided:
            raise RefusedError(f"the module's tensors must be dense and on the CPU, not on {operand.device}")
        key = (id(operand), private.version(operand))
        if key not in self._snapshots:  # the original is kept, so that its id stays its own
            check_memory(operand, "a tensor of the module")
            self._snapshots[key] = (operand, operand.detach().clone())
        return self._snapshots[key][1]

    def packed(self, weight: QTensor, name: str = "") -> nodes.Weight:
        """The node for packed weights. They keep the first name that they get."""
        if id(storage := weight._storage) not in self._packed:
            self.weights[name := name or f"weight {len(self.weights)}"] = storage
            self._packed[id(storage)] = nodes.Weight(
                (storage.rows, storage.cols), (), name, dtype=weight.format
            )
        return self._packed[id(storage)]

    def is_native(self, dtype: torch.dtype, result_of: str = "") -> bool:
        """Whether a kernel can take an operand of this type, or else give it as an operator's result."""
        return dtype in NATIVE_DTYPES

    def _record(self, call: _fallback.Call) -> Any:
        tensors = [_example(leaf) for leaf in call.leaves if isinstance(leaf, torch.Tensor)]
        versions = [private.version(tensor) for tensor in tensors]
        result = call.run(_example)
        written = [
            tensor for tensor, old in zip(tensors, versions, strict=True) if private.version(tensor) != old
        ]
        if written:
            owned = isinstance(call.first, TracedTensor) and all(t is call.first.example for t in written)
            if not owned or any(given.version != private.version(given.example) for given in self.inputs):
                raise RefusedError(
                    f"cannot compile {call.name}, which writes in place to an input, a constant or an `out`; "
                    "use its out-of-place form"
                )
            call.in_place, result = True, call.first.example
        examples = _fallback.results_of(result)
        if result is None or not all(isinstance(example, torch.Tensor) for example in examples):
            refuse_data_dependence(f"calls {call.name}, which gives a Python value")
        try:
            views = _lower(self, call, examples)
        except UnsupportedError as error:
            if not self._fallback:
                missing = f"{call.name} with {error}" if error.args else call.name
                raise RefusedError(f"the runtime has no operator {missing}{self.advice}") from None
            views = _fallback.record(call, examples)
        if call.in_place:
            call.first.value, call.first.version = views[0], private.version(result)
            return call.first
        remaining = iter(views)

        def traced(example: Any) -> Any:
            return None if example is None else TracedTensor(self, next(remaining), example)

        proxies = map_aggregate(result, traced)
        is_named = type(result).__module__ == "torch.return_types"
        return type(result)(proxies) if is_named else list(proxies) if isinstance(result, list) else proxies


class _SizeMode(torch.overrides.TorchFunctionMode):
    """Hands the tracer the torch calls that have a traced size among their arguments.

    It also sees the calls on constants, whose results become constants in turn.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._tracer.is_recording:
            return function(*args, **kwargs)
        operands = leaves((args, kwargs))
        if not any(isinstance(operand, TracedSize) for operand in operands):
            is_constant = not any(isinstance(operand, Traced) for operand in operands)
            if is_constant and _name_of(function).strip("_") in _RANDOM and not kwargs.get("generator"):
                raise RefusedError("the module draws random numbers, which would be the same in every call")
            return function(*args, **kwargs)
        self._tracer.sizes_read_at.discard(call_site())
        return self._tracer.create_proxy("call_function", function, args, kwargs)


# Weak, since an operator may be a tracer's method, and a tracer holds weights.
_signatures = weakref.WeakKeyDictionary[Any, inspect.Signature]()


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return _signatures.get(function) or _signatures.setdefault(function, inspect.signature(function))


def _method(name: str) -> Callable[..., Any]:
    return lambda receiver, *args, **kwargs: getattr(receiver, name)(*args, **kwargs)


def _example(operand: Any) -> Any:
    return operand.example if isinstance(operand, Traced) else operand


def _name_of(target: Any) -> str:
    if isinstance(target, str):
        return target
    if name := private.operator_name(target):
        return name
    module, name = getattr(target, "__module__", None) or "torch", getattr(target, "__name__", repr(target))
    return name if module.partition(".")[0] in ("torch", operator.add.__module__) else f"{module}.{name}"


def _lower(tracer: Tracer, call: _fallback.Call, examples: list[torch.Tensor]) -> list[View]:
    name = call.name.strip("_")
    name = name[1:] if name in _IN_PLACE_OPERATORS else name
    name = SYNONYMS.get(name, name)
    if name not in tracer.operators:
        raise UnsupportedError
    traced = [leaf for leaf in call.leaves if isinstance(leaf, TracedTensor)]
    for tensor, result_of in (*((leaf.example, "") for leaf in traced), *((each, name) for each in examples)):
        if not tracer.is_native(tensor.dtype, result_of) or not tensor.is_cpu:
            raise UnsupportedError(f"{tensor.dtype if tensor.is_cpu else tensor.device} tensors")

    def lowered(operand: Any) -> Any:
        if isinstance(operand, Traced):
            return operand.value
        return nodes.as_view(as_numpy(operand)) if isinstance(operand, torch.Tensor) else operand

    args, kwargs = map_aggregate((call.args, call.kwargs), lowered)
    if name.startswith("qbench::"):  # whose second argument is a handle
        args = (args[0], tracer.packed(operators.weight_of(call.args[1])), *args[2:])
    kwargs = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "inplace"}
    kwargs = {key: value for key, value in kwargs.items() if (key, value) != ("out", None)}
    try:
        _signature(tracer.operators[name]).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"these arguments ({error})") from None
    views = leaves(tracer.operators[name](*args, **kwargs))

    batch = guards.current_guards.get().batch
    if [tuple(sizes.at(size, batch) for size in view.shape) for view in views] != [e.shape for e in examples]:
        raise UnsupportedError("these arguments")
    masks = {leaf.value.node for leaf in traced if leaf.example.dtype is torch.bool}
    for view, example in zip(views, examples, strict=True):
        if example.dtype is torch.bool and name not in MASK_OPERATORS and view.node not in masks:
            raise UnsupportedError("a torch.bool result")
    if call.in_place and views[0].node is not call.first.value.node:  # it cannot have grown by broadcasting
        for old, new in zip(call.first.value.shape, views[0].shape, strict=True):
            nodes.same_size(old, new)
    return views
