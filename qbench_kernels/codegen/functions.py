"""The float32 functions that kernels can apply, on scalars and vectors alike.

`a.max(b)` and `a.min(b)` give `b` if either is NaN, so a bound goes first and a NaN passes through.
"""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import os
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import F32, I32, Value

LOG2_E = math.log2(math.e)
# Adding this rounds to the nearest integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2.0**23
# The first part is short enough for its product with any exponent to be exact.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH
_GELU_REACH = 6.5  # beyond it, GELU is within 3e-10 of max(x, 0)


def _intrinsic(name: str, *arguments: Value) -> Value:
    first = arguments[0]
    return first.f.intrinsic(f"llvm.{name}.{first.type.suffix}", first.type, *arguments)


def _polynomial(isa: Isa, x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = isa.fma(total, x, x.like(coefficient))
    return total


def exponential(isa: Isa, x: Value) -> tuple[Value, Value]:
    """exp(x), and exp(x) - 1."""
    x = x.like(89).min(x.like(-104).max(x))
    rounded = isa.fma(x, x.like(LOG2_E), x.like(ROUNDER))
    whole, power = rounded - ROUNDER, rounded.view(I32) - x.like(ROUNDER).view(I32)
    rest = isa.fma(whole, x.like(-_LN2_LOW), isa.fma(whole, x.like(-_LN2_HIGH), x))
    excess = rest * _polynomial(isa, rest, [1 / math.factorial(n) for n in range(1, 8)])
    # Two factors, since 2**power alone may not fit where the result does.
    half = power.shift_right_signed(1)
    result = (excess + 1) * (half + 127 << 23).view(F32) * (power - half + 127 << 23).view(F32)
    return result, power.equals(0).select(excess, result - 1)


@functools.cache
def _power_of_two_series() -> list[float]:
    """(2**t - 1) / t in powers of t, from -0.5 to 0.5. Then 2**0 is exactly one."""
    # The nodes are off centre, so that none is zero.
    fitted = Chebyshev.interpolate(lambda t: np.expm1(t * math.log(2)) / t, 4, [-0.5, 0.501])
    return [1.0, *map(float, fitted.convert(kind=Polynomial).coef)]


def power_of_two(isa: Isa, x: Value) -> Value:
    """2**x for x < 127, for softmax: in half the operations of `exponential`, and zero below 2**-126."""
    x = x.like(-127).max(x)
    rounded = x + (ROUNDER + 127)
    rest = x - (rounded - (ROUNDER + 127))
    return _polynomial(isa, rest, _power_of_two_series()) * (rounded.view(I32) << 23).view(F32)


class LaneSums:
    """Takes a power of two of vectors, and gives one with each one's sum. Few are alive at once."""

    def __init__(self) -> None:
        self._pending: list[tuple[int, Value]] = []  # how many vectors each stands for

    def add(self, vector: Value) -> None:
        count, width = 1, vector.type.count
        while self._pending and self._pending[-1][0] == count:
            earlier = self._pending.pop()[1]
            straight = [lane + width * bool(lane & count) for lane in range(width)]
            vector = earlier.pick(straight, vector) + earlier.pick(
                [lane ^ count for lane in straight], vector
            )
            count *= 2
        self._pending.append((count, vector))

    def result(self) -> Value:
        ((count, vector),) = self._pending
        return vector.fold(operator.add, count)


def _logarithm(isa: Isa, x: Value, correction: Value) -> Value:
    is_tiny = x < 2.0**-126
    bits = is_tiny.select(x * 2.0**24, x).view(I32)
    power = (bits - x.like(math.sqrt(0.5)).view(I32)).shift_right_signed(23)
    fraction = (bits - (power << 23)).view(F32)
    ratio = (fraction - 1) / (fraction + 1)
    series = isa.fma(ratio, _polynomial(isa, ratio * ratio, [2 / n for n in range(1, 10, 2)]), correction)
    result = isa.fma(is_tiny.select(power - 24, power).to(F32), x.like(math.log(2)), series)
    special = x.equals(0).select(x.like(-math.inf), (x < 0).select(x.like(math.nan), x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def _log1p(isa: Isa, x: Value) -> Value:
    rounded = x + 1
    return _logarithm(isa, rounded, (x - (rounded - 1)) / rounded)


def _tanh(isa: Isa, x: Value) -> Value:
    _, excess = exponential(isa, x.like(10).min(_intrinsic("fabs", x)) * 2)
    return _intrinsic("copysign", excess / (excess + 2), x)


@functools.cache
def _log_erfc_series() -> list[float]:
    """log(erfc(2.5 + t)) in powers of t, for erfc's argument from 1 to 4."""
    fitted = Chebyshev.interpolate(np.vectorize(lambda t: math.log(math.erfc(2.5 + t))), 8, [-1.5, 1.5])
    return [float(coefficient) for coefficient in fitted.convert(kind=Polynomial).coef]


def _erf(isa: Isa, x: Value) -> Value:
    size = x.like(4).min(_intrinsic("fabs", x))
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(10)]
    near = size * _polynomial(isa, size * size, taylor)
    far = x.like(1) - exponential(isa, _polynomial(isa, size - 2.5, _log_erfc_series()))[0]
    return _intrinsic("copysign", (size < 1).select(near, far), x)


@functools.cache
def _normal_tail_series() -> list[float]:
    """The eighth root of the chance that a standard normal value exceeds t, in powers of t.

    The fit is weighted by GELU's error.
    """
    t = np.linspace(0, _GELU_REACH, 601)
    tail = np.array([math.erfc(each / math.sqrt(2)) / 2 for each in t])
    root = tail ** (1 / 8)
    return [*map(float, np.polynomial.polynomial.polyfit(t, root, 8, w=tail**0.8 * (t + 0.3) / root))]


def _gelu(isa: Isa, x: Value) -> Value:
    """max(x, 0), less |x| times the normal tail. Three squarings are quicker than an exponential."""
    size = x.like(_GELU_REACH).min(_intrinsic("fabs", x))
    tail = _polynomial(isa, size, _normal_tail_series())
    for _ in range(3):
        tail *= tail
    return isa.fma(size * -1, tail, x.like(0).max(x))


def _round(x: Value) -> Value:
    """To the nearest, ties to even. LLVM's own would need the C library on a CPU without SSE4.1."""
    size = _intrinsic("fabs", x)
    return _intrinsic("copysign", (size < 2.0**23).select(size + 2.0**23 - 2.0**23, size), x)


def _floor(x: Value) -> Value:
    nearest = _round(x)
    return (nearest > x).select(nearest - 1, nearest)


def from_lanes(lanes: Sequence[Value]) -> Value:
    width, vector = len(lanes), lanes[0]
    if width > 1:
        numbers, vector = vector.f.constant(I32 * width, list(range(width))), vector.splat(width)
        for number, lane in enumerate(lanes[1:], 1):
            vector = numbers.equals(number).select(lane.splat(width), vector)
    return vector


@functools.cache
def library_address(name: str) -> int:
    """Kernels get these addresses as operands, since the loader of object files links nothing."""
    library = ctypes.CDLL(None if os.name == "posix" else "ucrtbase")
    return ctypes.cast(getattr(library, f"{name}f"), ctypes.c_void_p).value or 0


def call_library(address: Value, *arguments: Value) -> Value:
    builder, width = address.f.builder, arguments[0].type.count
    callee = builder.inttoptr(
        address.raw, ir.FunctionType(F32.llvm, [F32.llvm] * len(arguments)).as_pointer()
    )
    lanes = ([(a.pick([lane]) if width > 1 else a).raw for a in arguments] for lane in range(width))
    return from_lanes([Value(address.f, builder.call(callee, lane), F32) for lane in lanes])


# The C library computes these, one element at a time.
IN_LIBRARY = ("pow", "sin", "cos")
# Each takes the instruction set, then its arguments. Truth is 1.0 or 0.0.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "copy": lambda isa, x: x,
    "add": lambda isa, a, b: a + b,
    "sub": lambda isa, a, b: a - b,
    "mul": lambda isa, a, b: a * b,
    "div": lambda isa, a, b: a / b,
    "max": lambda isa, a, b: a.equals(a).select(a.max(b), a),
    "min": lambda isa, a, b: a.equals(a).select(a.min(b), a),
    "less": lambda isa, a, b: (a < b).select(a.like(1), 0),
    "equal": lambda isa, a, b: a.equals(b).select(a.like(1), 0),
    "where": lambda isa, truth, a, b: truth.equals(0).select(b, a),
    "exp": lambda isa, x: exponential(isa, x)[0],
    "expm1": lambda isa, x: exponential(isa, x)[1],
    "log": lambda isa, x: _logarithm(isa, x, x.like(0)),
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "gelu": _gelu,
    "abs": lambda isa, x: _intrinsic("fabs", x),
    "sqrt": lambda isa, x: _intrinsic("sqrt", x),
    "rint": lambda isa, x: _round(x),
    "floor": lambda isa, x: _floor(x),
    "ceil": lambda isa, x: _floor(x * -1) * -1,
    "trunc": lambda isa, x: _intrinsic("copysign", _floor(_intrinsic("fabs", x)), x),
}
