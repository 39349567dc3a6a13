"""A small language of scalars and vectors over LLVM IR. The generated kernels use nothing else.

Addresses are plain 64-bit integers. Python numbers turn into constants of the other operand's type.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

from llvmlite import ir

Operand: TypeAlias = "Value | int | float | Sequence[float]"
CACHE_LINE = 64


@dataclass(frozen=True)
class Type:
    bits: int
    is_float: bool = False
    count: int = 1

    def __mul__(self, count: int) -> Type:
        return Type(self.bits, self.is_float, count)

    @property
    def nbytes(self) -> int:
        return self.bits * self.count // 8

    @property
    def suffix(self) -> str:
        """The type as intrinsics' names spell it."""
        return f"{f'v{self.count}' if self.count > 1 else ''}{'f' if self.is_float else 'i'}{self.bits}"

    @property
    def llvm(self) -> ir.Type:
        scalar = {16: ir.HalfType, 32: ir.FloatType}[self.bits]() if self.is_float else ir.IntType(self.bits)
        return ir.VectorType(scalar, self.count) if self.count > 1 else scalar


BOOL, I8, I16, I32, I64 = (Type(bits) for bits in (1, 8, 16, 32, 64))
F16, F32 = Type(16, True), Type(32, True)


def _binary(for_integers: str, for_floats: str = "") -> Callable[[Value, Operand], Value]:
    def operate(self: Value, other: Operand) -> Value:
        emit = getattr(self.f.builder, for_floats if self.type.is_float else for_integers)
        return Value(self.f, emit(self.raw, self.like(other).raw), self.type)

    return operate


def _comparison(relation: str) -> Callable[[Value, Operand], Value]:
    def compare(self: Value, other: Operand) -> Value:
        emit = self.f.builder.fcmp_ordered if self.type.is_float else self.f.builder.icmp_signed
        return Value(self.f, emit(relation, self.raw, self.like(other).raw), BOOL * self.type.count)

    return compare


@dataclass(frozen=True, eq=False)
class Value:
    f: Function
    raw: ir.Value
    type: Type

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__ = _binary("sub", "fsub")
    __truediv__ = _binary("", "fdiv")
    __floordiv__ = _binary("udiv")
    __mod__ = _binary("urem")
    __and__ = _binary("and_")
    __or__ = _binary("or_")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("lshr")
    shift_right_signed = _binary("ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer the generator: use Function.when")

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.f.constant(self.type, other)

    def min(self, other: Operand) -> Value:
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Value:
        return (self > other).select(self, other)

    def select(self, if_true: Value, if_false: Operand) -> Value:
        chosen = self.f.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw)
        return Value(self.f, chosen, if_true.type)

    def view(self, element: Type) -> Value:
        """The same bits, as elements of another type."""
        return self._cast("bitcast", element * (self.type.nbytes // element.nbytes))

    def to(self, element: Type, *, signed: bool = True) -> Value:
        """Each element converted: widened, narrowed, or between an integer and a float."""
        if self.type.is_float:
            how = ("fpext" if element.bits > self.type.bits else "fptrunc") if element.is_float else "fptosi"
        elif element.is_float:
            how = "sitofp"
        else:
            how = "trunc" if element.bits < self.type.bits else "sext" if signed else "zext"
        return self._cast(how, element * self.type.count)

    def _cast(self, how: str, target: Type) -> Value:
        return Value(self.f, getattr(self.f.builder, how)(self.raw, target.llvm), target)

    def splat(self, count: int) -> Value:
        if count == 1:
            return self
        vector = self.type * count
        first = self.f.builder.insert_element(ir.Constant(vector.llvm, None), self.raw, I32.llvm(0))
        return Value(self.f, first, vector).pick([0] * count)

    def pick(self, indices: Sequence[int | None], other: Operand = 0) -> Value:
        """The elements at `indices`, where those of `other` follow this vector's. None gives its first."""
        if len(indices) == 1:
            return Value(
                self.f, self.f.builder.extract_element(self.raw, I32.llvm(indices[0])), self.type * 1
            )
        mask = self.f.constant(I32 * len(indices), [self.type.count if i is None else i for i in indices])
        picked = self.f.builder.shuffle_vector(self.raw, self.like(other).raw, mask.raw)
        return Value(self.f, picked, self.type * len(indices))

    def fold(self, combine: Callable[[Value, Value], Value], count: int = 1) -> Value:
        """Combine the two halves, again and again, until `count` elements are left."""
        if self.type.count == count:
            return self
        half = self.type.count // 2
        return combine(self.pick(range(half)), self.pick(range(half, 2 * half))).fold(combine, count)

    def as_bits(self) -> Value:
        """A vector of conditions as one integer, with the first in its lowest bit."""
        return self._cast("bitcast", Type(self.type.count))

    def count_ones(self) -> Value:
        return self.f.intrinsic(f"llvm.ctpop.{self.type.suffix}", self.type, self)

    def trailing_zeros(self) -> Value:
        """Of an integer that is not zero."""
        return self.f.intrinsic(f"llvm.cttz.{self.type.suffix}", self.type, self, self.f.constant(BOOL, 1))

    def pinned(self, register_class: str) -> Value:
        """This value, computed at this point and in this order: LLVM can neither move nor regroup it."""
        signature = ir.FunctionType(self.type.llvm, [self.type.llvm])
        return Value(
            self.f, self.f.builder.asm(signature, "", f"={register_class},0", [self.raw], True), self.type
        )

    def opaque(self) -> Value:
        """This address as a base of its own, lest LLVM give each offset from it a register and a counter."""
        return self.pinned("r")

    def load(self, loaded: Type) -> Value:
        return Value(self.f, self.f.builder.load(self._pointer(loaded), align=1, typ=loaded.llvm), loaded)

    def store(self, value: Value) -> None:
        self.f.builder.store(value.raw, self._pointer(value.type), align=1)

    def stream(self, value: Value) -> None:
        """Store a whole aligned vector past the caches, so that its line need not be read first."""
        store = self.f.builder.store(value.raw, self._pointer(value.type), align=value.type.nbytes)
        store.set_metadata("nontemporal", self.f.module.add_metadata([I32.llvm(1)]))

    def fetch_and_add(self, amount: Value | int) -> Value:
        """Atomically, on a 64-bit integer. It publishes this thread's writes, and sees those published."""
        return Value(
            self.f,
            self.f.builder.atomic_rmw("add", self._pointer(I64), self.like(amount).raw, "acq_rel"),
            I64,
        )

    def load_acquire(self) -> Value:
        return Value(self.f, self.f.builder.load_atomic(self._pointer(I64), "acquire", 8), I64)

    def store_release(self, value: Value) -> None:
        self.f.builder.store_atomic(value.raw, self._pointer(I64), "release", 8)

    def prefetch(self, *, level: int = 1) -> None:
        """Start reading this address into a cache level. It never faults, so it may point anywhere."""
        arguments = [self._pointer(I8), I32.llvm(0), I32.llvm(4 - level), I32.llvm(1)]
        self.f.builder.call(self.f.declare("llvm.prefetch.p0", ir.VoidType(), arguments), arguments)

    def call(self, *arguments: Value | int) -> Value:
        """Call the function at this address. Arguments and result travel as 64-bit integers."""
        signature = ir.FunctionType(I64.llvm, [I64.llvm] * len(arguments))
        callee = self.f.builder.inttoptr(self.raw, signature.as_pointer())
        return Value(self.f, self.f.builder.call(callee, [self.like(a).raw for a in arguments]), I64)

    def fields(self, structure: builtins.type[ctypes.Structure]) -> SimpleNamespace:
        """The 64-bit fields of the structure at this address."""
        names = [field[0] for field in structure._fields_]
        return SimpleNamespace(**{name: (self + getattr(structure, name).offset).load(I64) for name in names})

    def store_fields(self, structure: builtins.type[ctypes.Structure], **fields: Value | int) -> None:
        for name, value in fields.items():
            (self + getattr(structure, name).offset).store(self.like(value))

    def _pointer(self, target: Type) -> ir.Value:
        return self.f.builder.inttoptr(self.raw, target.llvm.as_pointer())


class Variable:
    """A value that changes across loop iterations, held in a register."""

    def __init__(self, first: Value) -> None:
        self._f, self._type = first.f, first.type
        self._slot = first.f.allocate(first.type.llvm)
        self.set(first)

    def get(self) -> Value:
        return Value(self._f, self._f.builder.load(self._slot), self._type)

    def set(self, value: Value) -> None:
        self._f.builder.store(value.raw, self._slot)


class Function:
    """A function of 64-bit integers that is being written."""

    def __init__(self, name: str, arguments: Sequence[str], module: ir.Module | None = None) -> None:
        self._constants: dict[tuple[Type, str], ir.Constant] = {}
        self.module = module or ir.Module(name)
        function = ir.Function(self.module, ir.FunctionType(I64.llvm, [I64.llvm] * len(arguments)), name)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = {
            name: Value(self, raw, I64) for name, raw in zip(arguments, function.args, strict=True)
        }

    def finish(self) -> str:
        self.builder.ret(I64.llvm(0))
        return str(self.module)

    def inner(self, emit: Callable[..., None], *arguments: str) -> Value:
        """The address of another function in this module, which `emit(f, *arguments)` writes."""
        other = Function(self.module.get_unique_name("inner"), arguments, self.module)
        other.builder.function.linkage = "internal"
        emit(other, *other.arguments.values())
        other.builder.ret(I64.llvm(0))
        return Value(self, self.builder.ptrtoint(other.builder.function, I64.llvm), I64)

    def hint(self, intrinsic: str, *numbers: int) -> None:
        """Call an intrinsic that takes 32-bit constants and gives nothing."""
        arguments = list(map(I32.llvm, numbers))
        self.builder.call(self.declare(intrinsic, ir.VoidType(), arguments), arguments)

    def constant(self, of: Type, value: float | Sequence[float]) -> Value:
        # Made once, since llvmlite is slow to build and print a vector. Only a repr tells 0.0 from -0.0.
        if (key := (of, repr(value))) not in self._constants:
            elements = value if isinstance(value, Sequence) or of.count == 1 else [value] * of.count
            self._constants[key] = ir.Constant(of.llvm, elements)
        return Value(self, self._constants[key], of)

    def declare(self, name: str, result: ir.Type, arguments: Sequence[Any]) -> ir.Function:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.module.globals.get(name) or ir.Function(self.module, signature, name)

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        raw = [argument.raw for argument in arguments]
        return Value(self, self.builder.call(self.declare(name, result.llvm, raw), raw), result)

    def allocate(self, of: ir.Type) -> ir.Value:
        with self.builder.goto_entry_block():
            return self.builder.alloca(of)

    def stack(self, nbytes: int) -> Value:
        """The address of scratch memory that lives as long as the call."""
        slot = self.allocate(ir.ArrayType(I8.llvm, nbytes))
        slot.align = CACHE_LINE
        return Value(self, self.builder.ptrtoint(slot, I64.llvm), I64)

    def record(self, structure: type[ctypes.Structure], **fields: Value | int) -> Value:
        """The address of a structure on the stack, with these 64-bit fields set."""
        address = self.stack(ctypes.sizeof(structure))
        address.store_fields(structure, **fields)
        return address

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def range(self, stop: Value | int, *, start: Value | int = 0, step: Value | int = 1) -> Iterator[Value]:
        zero = self.constant(I64, 0)
        if isinstance(stop, int) and (stop, start, step) == (1, 0, 1):
            yield zero
            return
        index = Variable(zero.like(start))
        with self.repeat_while(lambda: index.get() < stop):
            yield index.get()
            index.set(index.get() + step)
