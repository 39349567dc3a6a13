"""The table of operators, by torch's names and with torch's parameters.

An entry gets views for tensors, and builds its result from the graph's few kinds of node. It serves the
function, the method and the in-place method of its name. A call that does not fit its parameters is an
operator that we lack.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from qbench._graph.guards import UnsupportedError
from qbench._graph.nodes import View, apply, as_view, broadcast
from qbench.runtime import _reductions, _views
from qbench.runtime._reductions import extreme, matmul, mean, reduce
from qbench.runtime._views import listed

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _unary(function: str) -> Callable[[View], View]:
    return lambda input: apply(function, input)


def _where(condition: Any, input: Any, other: Any) -> View:
    return apply("where", condition, input, other)


def _scaled(x: Any, alpha: Any) -> View:
    return as_view(x) if alpha == 1 else as_view(x) * alpha


def _clamp(input: View, min: Any = None, max: Any = None) -> View:
    input = input if min is None else apply("max", min, input)
    return input if max is None else apply("min", max, input)


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> View:
    if rounding_mode is not None:
        raise UnsupportedError("a rounding mode")
    return apply("div", input, other)


def _power(input: Any, exponent: Any) -> View:
    x = as_view(input)
    shortcuts: dict[Any, Callable[[], View]] = {
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: 1 / apply("sqrt", x),
    }
    return shortcuts[exponent]() if exponent in shortcuts else apply("pow", x, exponent)


def _gelu(input: View, approximate: str = "none") -> View:
    if approximate == "tanh":
        inner = math.sqrt(2 / math.pi) * (input + 0.044715 * (input * input * input))
        return 0.5 * input * (1 + apply("tanh", inner))
    return apply("gelu", input)


def _softplus(input: View, beta: Any = 1, threshold: Any = 20) -> View:
    scaled = input * beta
    return _where(scaled > threshold, input, apply("log1p", apply("exp", scaled)) / beta)


def _elu(input: View, alpha: Any = 1) -> View:
    return _where(input > 0, input, apply("expm1", input) * alpha)


def _dropout(input: View, p: Any = 0.5, training: bool = True) -> View:
    if training and p != 0:
        raise UnsupportedError("training=True (call the module's eval() first)")
    return input


def _along(function: Callable[[View, Any], View]) -> Callable[..., View]:
    def operator(input: View, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> View:
        if dim is None:
            raise UnsupportedError("no dim")
        return function(input, dim)

    return operator


def _max_or_min(function: str) -> Callable[..., View]:
    def operator(input: View, other: Any = None) -> View:
        if other is None:
            return extreme(function, input, None, False)
        if not isinstance(other, View):
            raise UnsupportedError(f"a dim, which asks for indices too (a{function} does not)")
        return apply(function, input, other)

    return operator


def _unchanged(input: View, *_: Any, **__: Any) -> View:
    """The tracer refuses any result that is not float32 on the CPU, so these convert nothing."""
    return input


def _filled(number: float, size: Any) -> View:
    return broadcast(as_view(number), tuple(map(_views.as_size, listed(size))))


# fmt: off
OPERATORS: dict[str, Callable[..., Any]] = {
    # Arithmetic
    "add": lambda input, other, *, alpha=1: as_view(input) + _scaled(other, alpha),
    "sub": lambda input, other, *, alpha=1: as_view(input) - _scaled(other, alpha),
    "rsub": lambda input, other, *, alpha=1: as_view(other) - _scaled(input, alpha),
    "mul": lambda input, other: apply("mul", input, other),
    "div": _divide,
    "pow": _power,
    "neg": lambda input: -input,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / apply("sqrt", input),
    "sign": lambda input: (input > 0) - (input < 0),
    "round": _unary("rint"),
    **{name: _unary(name) for name in ("abs", "sqrt", "floor", "ceil", "trunc", "sin", "cos")},
    **{name: _unary(name) for name in ("exp", "expm1", "log", "log1p", "tanh", "erf")},
    "maximum": lambda input, other: apply("max", input, other),
    "minimum": lambda input, other: apply("min", input, other),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "zeros": lambda *size, dtype=None, device=None: _filled(0, size),
    "ones": lambda *size, dtype=None, device=None: _filled(1, size),
    "zeros_like": lambda input: _filled(0, input.shape),
    "ones_like": lambda input: _filled(1, input.shape),
    "new_zeros": lambda input, *size: _filled(0, size),
    "new_ones": lambda input, *size: _filled(1, size),
    # Masks, which are held as 1.0 and 0.0
    "lt": lambda input, other: apply("less", input, other),
    "gt": lambda input, other: apply("less", other, input),
    "le": lambda input, other: apply("less", input, other) + apply("equal", input, other),
    "ge": lambda input, other: apply("less", other, input) + apply("equal", input, other),
    "eq": lambda input, other: apply("equal", input, other),
    "ne": lambda input, other: 1 - apply("equal", input, other),
    "bitwise_and": lambda input, other: apply("min", input, other),
    "bitwise_or": lambda input, other: apply("max", input, other),
    "bitwise_not": lambda input: 1 - input,
    "where": _where,
    "masked_fill": lambda input, mask, value: _where(mask, value, input),
    # Activations
    "relu": lambda input: _clamp(input, 0),
    "relu6": lambda input: _clamp(input, 0, 6),
    "leaky_relu": lambda input, negative_slope=0.01: _where(input > 0, input, input * negative_slope),
    "hardtanh": lambda input, min_val=-1, max_val=1: _clamp(input, min_val, max_val),
    "hardsigmoid": lambda input: _clamp(input + 3, 0, 6) / 6,
    "hardswish": lambda input: input * _clamp(input + 3, 0, 6) / 6,
    "sigmoid": lambda input: 1 / (1 + apply("exp", -input)),
    "silu": lambda input: input / (1 + apply("exp", -input)),
    "mish": lambda input: input * apply("tanh", apply("log1p", apply("exp", input))),
    "selu": lambda input: _SELU_SCALE * _elu(input, _SELU_ALPHA),
    "elu": _elu,
    "gelu": _gelu,
    "softplus": _softplus,
    "dropout": _dropout,
    # Reductions
    "sum": lambda input, dim=None, keepdim=False, *, dtype=None: reduce("add", input, dim, keepdim),
    "mean": lambda input, dim=None, keepdim=False, *, dtype=None: mean(input, dim, keepdim),
    "amax": lambda input, dim=None, keepdim=False: extreme("max", input, dim, keepdim),
    "amin": lambda input, dim=None, keepdim=False: extreme("min", input, dim, keepdim),
    "max": _max_or_min("max"),
    "min": _max_or_min("min"),
    "softmax": _along(_reductions.softmax),
    "log_softmax": _along(_reductions.log_softmax),
    "rms_norm": _reductions.rms_norm,
    "layer_norm": _reductions.layer_norm,
    # Products
    "matmul": matmul,
    "mm": lambda input, mat2: matmul(input, mat2),
    "bmm": lambda input, mat2: matmul(input, mat2),
    "addmm": _reductions.addmm,
    "linear": _reductions.linear,
    _reductions.WIDENED_LINEAR: _reductions.linear,
    "qbench::linear": _reductions.packed_linear,
    # Views and copies
    "view": lambda input, *sizes, size=(): _views.reshape(input, listed(sizes or size)),
    "reshape": lambda input, *sizes, shape=(): _views.reshape(input, listed(sizes or shape)),
    "view_as": lambda input, other: _views.reshape(input, other.shape),
    "expand": lambda input, *sizes, size=(): _views.expand(input, listed(sizes or size)),
    "expand_as": lambda input, other: _views.expand(input, other.shape),
    "permute": lambda input, *order, dims=(): _views.permute(input, listed(order or dims)),
    "t": lambda input: _views.permute(input, range(input.rank)[::-1]),
    "transpose": _views.transpose,
    "flatten": _views.flatten,
    "unflatten": _views.unflatten,
    "squeeze": _views.squeeze,
    "unsqueeze": _views.unsqueeze,
    "getitem": _views.getitem,
    "narrow": _views.narrow,
    "select": _views.select,
    "split": _views.split,
    "tensor_split": _views.tensor_split,
    "chunk": _views.chunk,
    "unbind": _views.unbind,
    "cat": _views.cat,
    "stack": lambda tensors, dim=0: _views.cat([_views.unsqueeze(part, dim) for part in tensors], dim),
    **dict.fromkeys(("contiguous", "clone", "detach", "to", "float", "type_as", "positive"), _unchanged),
}
# fmt: on

# Only these compute a bool tensor as torch does: `add` of two masks, for one, would give 2.0.
MASK_OPERATORS = {
    "lt",
    "gt",
    "le",
    "ge",
    "eq",
    "ne",
    "bitwise_and",
    "bitwise_or",
    "bitwise_not",
    "cat",
    "stack",
    "reshape",
    "flatten",
}

SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("swapaxes", "swapdims"), "transpose"),
    **dict.fromkeys(("mv", "dot"), "matmul"),
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "pos": "positive",
    "absolute": "abs",
    "clip": "clamp",
    "reshape_as": "view_as",
    "broadcast_to": "expand",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "invert": "bitwise_not",
}
