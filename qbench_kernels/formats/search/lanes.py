"""A vector of float32 for Numba kernels, in LLVM's portable vector operations.

An encoder gives each block a lane, so that it reads like scalar code for one block, with `where`
for `if`. Lanes never mix. A plain number stands for the same value in every lane.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

# For annotations: a vector, and a pointer to consecutive vectors.
Lanes = Any
Tile = Any

_INDEX = ir.IntType(32)
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INDEX, LANES)
_EXPONENT_BITS = 0x7F800000
_TAG_BITS = 0x7F


class _VectorType(types.Type):
    def __init__(self, element: ir.Type) -> None:
        super().__init__(f"EncoderLanes({element})")
        self.element = element


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(kind.element, LANES))


_LANES, _MASK = _VectorType(ir.FloatType()), _VectorType(ir.IntType(1))


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, _INTEGERS(order))


def _broadcast(builder: Any, number: Any) -> Any:
    single = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, _INDEX(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _vectors(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    vectors = []
    for value, kind in zip(arguments, signature.args, strict=True):
        if not isinstance(kind, _VectorType):
            value = _broadcast(builder, context.cast(builder, value, kind, types.float32))
        vectors.append(value)
    return vectors


def _operator(function: Any, emit: Callable[..., Any], result: _VectorType = _LANES) -> None:
    @type_callable(function)
    def _type(context: Any) -> Any:
        return lambda left, right: result if _LANES in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *_vectors(context, builder, signature, arguments))

    for operands in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(function, *operands)(lower)


_operator(operator.add, ir.IRBuilder.fadd)
_operator(operator.iadd, ir.IRBuilder.fadd)
_operator(operator.sub, ir.IRBuilder.fsub)
_operator(operator.mul, ir.IRBuilder.fmul)
_operator(operator.truediv, ir.IRBuilder.fdiv)
_operator(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), _MASK)
_operator(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), _MASK)


def _lanewise(emit: Callable[..., Any]) -> Any:
    """A function for kernels, from one that builds its instructions out of vector operands."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *_vectors(context, builder, signature, arguments))

    typers: list[Callable[..., Any]] = [
        lambda _, a: (_LANES(a), lower),
        lambda _, a, b: (_LANES(a, b), lower),
        lambda _, a, b, c: (_LANES(a, b, c), lower),
    ]
    typer = typers[emit.__code__.co_argcount - 2]
    typer.__name__ = emit.__name__
    return intrinsic(typer)


def _call(builder: Any, name: str, *operands: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, operands)


splat = _lanewise(lambda builder, x: x)
where = _lanewise(lambda builder, mask, a, b: builder.select(mask, a, b))
magnitude = _lanewise(lambda builder, x: _call(builder, "fabs", x))
sqrt = _lanewise(lambda builder, x: _call(builder, "sqrt", x))
rint = _lanewise(lambda builder, x: _call(builder, "rint", x))
floor = _lanewise(lambda builder, x: _call(builder, "floor", x))
ceil = _lanewise(lambda builder, x: _call(builder, "ceil", x))
copysign = _lanewise(lambda builder, x, sign: _call(builder, "copysign", x, sign))
fma = _lanewise(lambda builder, a, b, c: _call(builder, "fmuladd", a, b, c))
# Both give `b` where `a` is NaN.
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@_lanewise
def binade(builder: Any, x: Any) -> Any:
    """The largest power of two up to |x|; zero for subnormals."""
    bits = builder.and_(builder.bitcast(x, _INTEGERS), _INTEGERS([_EXPONENT_BITS] * LANES))
    return builder.bitcast(bits, _FLOATS)


@intrinsic
def tagged(_: Any, x: Any, tag: Any) -> Any:
    """x with a number below 128 in place of its lowest bits, so that a minimum tells where it came from."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kept = builder.and_(builder.bitcast(arguments[0], _INTEGERS), _INTEGERS([~_TAG_BITS] * LANES))
        return builder.bitcast(builder.or_(kept, _broadcast(builder, arguments[1])), _FLOATS)

    return _LANES(x, types.int32), lower


@_lanewise
def tag_of(builder: Any, x: Any) -> Any:
    bits = builder.and_(builder.bitcast(x, _INTEGERS), _INTEGERS([_TAG_BITS] * LANES))
    return builder.sitofp(bits, _FLOATS)


@intrinsic
def staircase(_: Any, x: Any, edges: Any, rises: Any) -> Any:
    """The sum of the rises whose edge x has reached. Both are tuples of int16; x is not negative.

    Narrow integers halve the work of comparing.
    """

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shorts = ir.VectorType(ir.IntType(16), LANES)
        position = builder.trunc(builder.fptosi(arguments[0], _INTEGERS), shorts)
        total = shorts(None)
        for pair in zip(*(cgutils.unpack_tuple(builder, column) for column in arguments[1:]), strict=True):
            edge, rise = (_broadcast(builder, number) for number in pair)
            ahead = builder.sext(builder.icmp_signed(">", edge, position), shorts)
            total = builder.add(total, builder.and_(builder.not_(ahead), rise))
        return builder.sitofp(total, _FLOATS)

    return _LANES(x, edges, rises), lower


@intrinsic(prefer_literal=True)
def new_tile(_: Any, count: Any) -> Any:
    """Room for a constant number of vectors, on the stack of the function that asks."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            builder.position_at_start(builder.block)
            return builder.alloca(_FLOATS, _INDEX(count.literal_value))

    return types.CPointer(_LANES)(count), lower


@intrinsic
def advance(_: Any, tile: Any, start: Any) -> Any:
    """The part of a tile from vector `start` on."""
    return tile(tile, types.intp), lambda context, builder, signature, args: builder.gep(args[0], args[1:])


def _address(context: Any, builder: Any, signature: Any, arguments: Any, vector: ir.VectorType) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """The vector at flat index `start` of a contiguous float32 array."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, _FLOATS), align=1)

    return _LANES(array, types.intp), lower


@intrinsic
def store(_: Any, array: Any, start: Any, values: Any) -> Any:
    """Write at flat index `start` of a contiguous float32 array, or a uint8 one, truncating."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = arguments[2]
        if array.dtype == types.uint8:
            vector = builder.trunc(builder.fptosi(vector, _INTEGERS), ir.VectorType(ir.IntType(8), LANES))
        builder.store(vector, _address(context, builder, signature, arguments, vector.type), align=1)

    return types.void(array, types.intp, values), lower


@intrinsic
def transpose(_: Any, tile: Any) -> Any:
    """Transpose the first LANES vectors in place, by swapping each bit of the row with the lane's."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        places = [builder.gep(arguments[0], [_INDEX(row)]) for row in range(LANES)]
        rows = [builder.load(place) for place in places]
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            upper = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            orders = (upper, [lane + bit for lane in upper])
            rows = [
                _shuffle(builder, rows[row & ~bit], rows[row | bit], orders[bool(row & bit)])
                for row in range(LANES)
            ]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place)

    return types.void(tile), lower
