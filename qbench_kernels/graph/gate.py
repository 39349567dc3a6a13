"""A built-in Python function that checks tensors, allocates results and runs a table, all in native code.

It reads tensors through DLPack's exchange API. It takes only calls for which it has an entry, and hands
every other to a Python function, which raises the errors and adds entries.
"""

from __future__ import annotations

import array
import ctypes
import functools
import platform
import sys
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from qbench_kernels.codegen import native, threads
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.parallel import int64_fields
from qbench_kernels.codegen.vector import F32, I32, I64, Function, Value, Variable
from qbench_kernels.graph import steps

MOST_SLOTS = 64
UNUSED_SLOT = MOST_SLOTS  # for an input that no step reads
_NUMBER = -1  # in place of a tensor's rank

# Where CPython's objects keep their contents.
_TYPE_AT, _FLOAT_AT, _ITEMS_AT, _BYTES_AT = 8, 16, tuple.__basicsize__, bytes.__basicsize__ - 1
_METH_FASTCALL = 0x80
_PYTHON_API = (
    "Py_IncRef Py_DecRef PyErr_Clear PyEval_SaveThread PyEval_RestoreThread PyDict_GetItem PyTuple_New "
    "PyLong_FromSsize_t PyLong_AsSsize_t PyObject_Call PyObject_CallNoArgs PyObject_GetAttr "
    "PyObject_Vectorcall"
)
_OBJECTS = "otherwise entries tensor_type is_negated allocate arenas arena_name thread_count float_type false"

# From dlpack.h, version 1: the exchange API's `dltensor_from_py_object_no_sync`, and a DLTensor's fields.
_DESCRIBE_AT = 40
_DEVICE_AT, _RANK_AT, _DTYPE_AT, _SHAPE_AT, _STRIDES_AT, _OFFSET_AT, _TENSOR_BYTES = 8, 16, 20, 24, 32, 40, 48
_CPU, _FLOAT32 = 1, 2 | 32 << 8 | 1 << 16


class _Setup(ctypes.Structure):
    _fields_ = int64_fields(
        f"{_PYTHON_API} {_OBJECTS} describe run inputs batched outputs output_slot is_tuple"
    )


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@functools.cache
def describer(tensor_type: type) -> int:
    """The address of the function that fills in a DLTensor, or zero where a gate cannot work."""
    capsule, name = getattr(tensor_type, "__dlpack_c_exchange_api__", None), b"dlpack_exchange_api"
    is_usual = platform.python_implementation() == "CPython" and object.__basicsize__ == _FLOAT_AT
    types = (ctypes.py_object, ctypes.c_char_p)
    if not is_usual or not _python("PyCapsule_IsValid", ctypes.c_int, *types)(capsule, name):
        return 0
    api = _python("PyCapsule_GetPointer", ctypes.c_void_p, *types)(capsule, name)
    is_version_1 = ctypes.c_uint32.from_address(api).value == 1
    return ctypes.c_size_t.from_address(api + _DESCRIBE_AT).value if is_version_1 else 0


@functools.cache
def _definition(isa: Isa) -> int:
    definition = _MethodDef(b"compiled", native.address(_enter, isa), _METH_FASTCALL, None)
    _python("Py_IncRef", None, ctypes.py_object)(definition)  # functions read it even as Python exits
    return ctypes.addressof(definition)


Entries = dict[int, tuple[Any, ...]]


def make(
    isa: Isa,
    *,
    otherwise: Callable[..., Any],
    entries: Entries,
    tensor_type: Any,
    allocate: Callable[..., Any],
    arenas: Any,
    **numbers: int,
) -> Callable[..., Any]:
    """`arenas.arena` is the thread's (size, address, ...). `numbers` are `_Setup`'s fields from `inputs` on.

    `batched` is the input whose first axis is the batch, or -1.
    """
    values = (otherwise, entries, tensor_type, tensor_type.is_neg, allocate, arenas, sys.intern("arena"))
    objects = dict(zip(_OBJECTS.split(), (*values, threads.get_num_threads, float, False), strict=True))
    functions = {name: getattr(ctypes.pythonapi, name) for name in _PYTHON_API.split()} | {
        "run": steps.driver(isa)
    }
    setup = _Setup(
        **{name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()},
        **{name: id(value) for name, value in objects.items()},
        describe=describer(tensor_type),
        **numbers,
    )
    new = _python("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new(_definition(isa), (bytes(setup), objects), None)


def add_entry(
    entries: Entries,
    key: tuple[int, int],
    table: int,
    arena_bytes: int,
    inputs: Sequence[tuple[int, Sequence[int] | None]],
    allocations: Sequence[tuple[Any, ...]],
    owner: object,
) -> None:
    """For a (batch, thread count). An input is a slot and a shape, which is None for a float."""
    words = [table, arena_bytes]
    for slot, shape in inputs:
        words += [slot, _NUMBER] if shape is None else [slot, len(shape), *reversed(shape)]
    entries[_key(*key)] = (array.array("q", words).tobytes(), owner, *allocations)


def _key(batch: Any, thread_count: Any) -> Any:
    return batch * (threads.MAX_THREADS + 1) + thread_count


def _item(sequence: Value, index: Value | int) -> Value:
    return sequence + _ITEMS_AT + index * 8


class _Call:
    def __init__(self, f: Function) -> None:
        self.f, (own, self.arguments, self.count) = f, f.arguments.values()
        self.setup = (_item(own, 0).load(I64) + _BYTES_AT).fields(_Setup)
        self.tensor = f.stack(_TENSOR_BYTES)
        self.held: list[Value] = []  # references, which every way out gives back

    def leave(self, result: Callable[[], Value]) -> None:
        for reference in self.held:
            self.setup.Py_DecRef.call(reference)
        self.f.builder.ret(result().raw)

    def hand_over_if(self, condition: Value) -> None:
        setup = self.setup
        with self.f.when(condition):
            setup.PyErr_Clear.call()
            self.leave(lambda: setup.PyObject_Vectorcall.call(setup.otherwise, self.arguments, self.count, 0))

    def fail_if(self, condition: Value) -> None:
        """With the exception that is set, such as a KeyboardInterrupt."""
        with self.f.when(condition):
            self.leave(lambda: self.count.like(0))

    def describe(self, candidate: Value) -> Value:
        """Fill in `tensor`, and give the address of its data."""
        self.hand_over_if((candidate + _TYPE_AT).load(I64).differs(self.setup.tensor_type))
        self.hand_over_if(self.setup.describe.call(candidate, self.tensor).to(I32).differs(0))
        return self.tensor.load(I64) + (self.tensor + _OFFSET_AT).load(I64)

    def find_entry(self) -> Value:
        setup, batch = self.setup, Variable(self.count.like(0))
        self.hand_over_if(self.count.differs(setup.inputs))
        with self.f.when(setup.batched > -1):
            self.describe((self.arguments + setup.batched * 8).load(I64))
            self.hand_over_if((self.tensor + _RANK_AT).load(I32) < 1)
            batch.set((self.tensor + _SHAPE_AT).load(I64).load(I64))
        thread_count = setup.PyObject_CallNoArgs.call(setup.thread_count)
        self.fail_if(thread_count.equals(0))
        key = setup.PyLong_FromSsize_t.call(_key(batch.get(), setup.PyLong_AsSsize_t.call(thread_count)))
        setup.Py_DecRef.call(thread_count)
        self.fail_if(key.equals(0))
        entry = setup.PyDict_GetItem.call(setup.entries, key)
        setup.Py_DecRef.call(key)
        self.hand_over_if(entry.equals(0))
        setup.Py_IncRef.call(entry)  # another thread may drop it while the table runs
        self.held.append(entry)
        return entry

    def take_number(self, argument: Value, slot: Value) -> None:
        self.hand_over_if((argument + _TYPE_AT).load(I64).differs(self.setup.float_type))
        double = self.f.builder.bitcast((argument + _FLOAT_AT).load(I64).raw, ir.DoubleType())
        slot.store(Value(self.f, self.f.builder.fptrunc(double, F32.llvm), F32))

    def take_tensor(self, argument_at: Value, slot: Value, rank: Value, reversed_shape: Value) -> None:
        setup, tensor = self.setup, self.tensor
        data = self.describe(argument_at.load(I64))
        shape, strides = (tensor + _SHAPE_AT).load(I64), (tensor + _STRIDES_AT).load(I64)
        self.hand_over_if(
            (tensor + _DEVICE_AT).load(I32).differs(_CPU)
            | (tensor + _DTYPE_AT).load(I32).differs(_FLOAT32)
            | (tensor + _RANK_AT).load(I32).to(I64).differs(rank)
            | tensor.load(I64).equals(0)
            | (strides.equals(0) & (rank > 0))
        )
        dense = Variable(rank.like(1))
        with self.f.range(rank) as index:
            size, axis = (reversed_shape + index * 8).load(I64), (rank - 1 - index) * 8
            is_scattered = size.differs(1) & (strides + axis).load(I64).differs(dense.get())
            self.hand_over_if((shape + axis).load(I64).differs(size) | is_scattered)
            dense.set(dense.get() * size)
        slot.store(data)
        # DLPack does not show that a view is negated lazily.
        negated = setup.PyObject_Vectorcall.call(setup.is_negated, argument_at, 1, 0)
        self.fail_if(negated.equals(0))
        setup.Py_DecRef.call(negated)
        self.hand_over_if(negated.differs(setup.false))


def _enter(f: Function, isa: Isa, *, own: Value, arguments: Value, count: Value) -> None:
    call, slots = _Call(f), f.stack(8 * (MOST_SLOTS + 1))
    setup, entry = call.setup, call.find_entry()
    words = _item(entry, 0).load(I64) + _BYTES_AT
    position = Variable(words + 16)
    with f.range(call.count) as index:
        argument_at, here = call.arguments + index * 8, position.get()
        slot, rank = slots + here.load(I64) * 8, (here + 8).load(I64)
        with f.when(rank.equals(_NUMBER)):
            call.take_number(argument_at.load(I64), slot)
        with f.when(rank.differs(_NUMBER)):
            call.take_tensor(argument_at, slot, rank, here + 16)
        position.set(here + 16 + rank.max(0) * 8)

    arena = setup.PyObject_GetAttr.call(setup.arenas, setup.arena_name)
    call.fail_if(arena.equals(0))
    call.held.append(arena)
    size, address = (setup.PyLong_AsSsize_t.call(_item(arena, place).load(I64)) for place in range(2))
    call.hand_over_if(size < (words + 8).load(I64))
    for number, value in {steps.IN_SLOTS: words.load(I64), steps.ABSOLUTE: 0, steps.ARENA: address}.items():
        (slots + 8 * number).store(slots.like(value))

    results = setup.PyTuple_New.call(setup.outputs)
    call.fail_if(results.equals(0))
    call.held.append(results)
    with f.range(setup.outputs) as index:
        result = setup.PyObject_Call.call(setup.allocate, _item(entry, index + 2).load(I64), 0)
        call.fail_if(result.equals(0))
        _item(results, index).store(result)
        (slots + (setup.output_slot + index) * 8).store(call.describe(result))

    state = setup.PyEval_SaveThread.call()
    setup.run.call(slots)
    setup.PyEval_RestoreThread.call(state)
    result = setup.is_tuple.differs(0).select(results, _item(results, 0).load(I64))
    setup.Py_IncRef.call(result)
    call.leave(lambda: result)
    f.builder.position_at_end(f.builder.append_basic_block())  # for the return that ends every function
