"""The native entry point: a built-in function that checks tensors, allocates results and runs a table.

It reads tensors through DLPack's exchange API. It takes only calls for which it has an entry, and hands
every other to a Python function, which raises the errors and adds entries. Without it, a small graph
takes twice as long. It reaches Python's objects only through the stable ABI, so it names no version.
"""

from __future__ import annotations

import array
import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from qbench_kernels.codegen import native, parallel, tables, threads
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import int64_fields
from qbench_kernels.codegen.vector import F32, I32, I64, Function, Value, Variable

MOST_SLOTS = 64
UNUSED_SLOT = MOST_SLOTS  # for an input that no step reads
_NUMBER = -1  # in place of a tensor's rank

_METH_FASTCALL = 0x80
# All in the stable ABI. PyObject_Vectorcall joined it in 3.12, with the signature that 3.11 exports.
_PYTHON_API = (
    "Py_IncRef Py_DecRef PyErr_Clear PyEval_SaveThread PyEval_RestoreThread PyTuple_New PyTuple_GetItem "
    "PyTuple_SetItem PyLong_FromSsize_t PyLong_AsSsize_t PyFloat_AsDouble PyBytes_AsString PyObject_Type "
    "PyObject_Call PyObject_Vectorcall PyObject_GetAttr PyObject_GetItem PyObject_IsTrue"
)
_OBJECTS = (
    "otherwise entries tensor_type is_negated storage_of offset_of size_of mode_probes allocate arenas "
    "arena_name thread_count float_type"
)

# From dlpack.h, version 1: the exchange API's `dltensor_from_py_object_no_sync`, and a DLTensor's fields.
_DESCRIBE_AT = 40
_DEVICE_AT, _RANK_AT, _DTYPE_AT, _SHAPE_AT, _STRIDES_AT, _OFFSET_AT, _TENSOR_BYTES = 8, 16, 20, 24, 32, 40, 48
_CPU, _FLOAT32 = 1, 2 | 32 << 8 | 1 << 16


class _Setup(ctypes.Structure):
    _fields_ = int64_fields(
        f"{_PYTHON_API} {_OBJECTS} describe run probes inputs batched outputs output_slot is_tuple"
    )


class _Own(np.ndarray):
    """The function's `self`: a `_Setup`, and the objects that it points to.

    Generated code links to nothing, so it has to find the setup before it can call CPython. NumPy's stable
    ABI allows that: an array's data pointer follows its object header.
    """

    objects: dict[str, Any]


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
    """The address of the function that fills in a DLTensor, or zero where an entry point cannot work."""
    capsule, name = getattr(tensor_type, "__dlpack_c_exchange_api__", None), b"dlpack_exchange_api"
    is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")  # which the stable ABI leaves out
    types = (ctypes.py_object, ctypes.c_char_p)
    if is_free_threaded or not _python("PyCapsule_IsValid", ctypes.c_int, *types)(capsule, name):
        return 0
    api = _python("PyCapsule_GetPointer", ctypes.c_void_p, *types)(capsule, name)
    is_version_1 = ctypes.c_uint32.from_address(api).value == 1
    return ctypes.c_size_t.from_address(api + _DESCRIBE_AT).value if is_version_1 else 0


@functools.cache
def _definition(isa: Isa) -> int:
    address = native.address(_enter, isa, object.__basicsize__)
    definition = _MethodDef(b"compiled", address, _METH_FASTCALL, None)
    _python("Py_IncRef", None, ctypes.py_object)(definition)  # functions read it even as Python exits
    return ctypes.addressof(definition)


Entries = dict[int, tuple[Any, ...]]


def make(
    isa: Isa,
    *,
    otherwise: Callable[..., Any],
    entries: Entries,
    tensor_type: Any,
    storage_type: Any,
    mode_probes: tuple[Callable[[], Any], ...],
    allocate: Callable[..., Any],
    arenas: Any,
    **numbers: int,
) -> Callable[..., Any]:
    """`arenas.arena` is the thread's (size, address, ...). `numbers` are `_Setup`'s fields from `inputs` on.

    `batched` is the input whose first axis is the batch, or -1. A call is handed on if a mode probe is true.
    """
    methods = (
        tensor_type.is_neg,
        tensor_type.untyped_storage,
        tensor_type.storage_offset,
        storage_type.nbytes,
    )
    values = (otherwise, entries, tensor_type, *methods, mode_probes, allocate, arenas, sys.intern("arena"))
    objects = dict(zip(_OBJECTS.split(), (*values, threads.get_num_threads, float), strict=True))
    functions = {name: getattr(ctypes.pythonapi, name) for name in _PYTHON_API.split()} | {
        "run": parallel.driver(isa)
    }
    setup = _Setup(
        **{name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()},
        **{name: id(value) for name, value in objects.items()},
        describe=describer(tensor_type),
        probes=len(mode_probes),
        **numbers,
    )
    own = np.frombuffer(bytes(setup), np.int64).view(_Own)
    own.objects = objects
    new = _python("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new(_definition(isa), own, None)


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


class _Call:
    def __init__(self, f: Function, setup: Value, arguments: Value, count: Value) -> None:
        self.f, self.setup, self.arguments, self.count = f, setup.fields(_Setup), arguments, count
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

    def ask(self, function: Value, convert: Value, argument_at: Value | None = None) -> Value:
        """Call a Python function of one argument or none, and convert its result with one of the C API's."""
        operands = (0, 0) if argument_at is None else (argument_at, 1)
        result = self.setup.PyObject_Vectorcall.call(function, *operands, 0)
        self.fail_if(result.equals(0))
        converted = convert.call(result)
        self.setup.Py_DecRef.call(result)
        return converted

    def require_type(self, candidate: Value, exact_type: Value) -> None:
        found = self.setup.PyObject_Type.call(candidate)
        self.setup.Py_DecRef.call(found)
        self.hand_over_if(found.differs(exact_type))

    def describe(self, candidate: Value) -> Value:
        """Fill in `tensor`, and give the address of its data."""
        self.require_type(candidate, self.setup.tensor_type)
        self.hand_over_if(self.setup.describe.call(candidate, self.tensor).to(I32).differs(0))
        return self.tensor.load(I64) + (self.tensor + _OFFSET_AT).load(I64)

    def find_entry(self) -> Value:
        setup, batch = self.setup, Variable(self.count.like(0))
        self.hand_over_if(self.count.differs(setup.inputs))
        with self.f.range(setup.probes) as index:
            probe = setup.PyTuple_GetItem.call(setup.mode_probes, index)
            self.hand_over_if(self.ask(probe, setup.PyObject_IsTrue).to(I32).differs(0))
        with self.f.when(setup.batched > -1):
            self.describe((self.arguments + setup.batched * 8).load(I64))
            self.hand_over_if((self.tensor + _RANK_AT).load(I32) < 1)
            batch.set((self.tensor + _SHAPE_AT).load(I64).load(I64))
        key = setup.PyLong_FromSsize_t.call(
            _key(batch.get(), self.ask(setup.thread_count, setup.PyLong_AsSsize_t))
        )
        self.fail_if(key.equals(0))
        entry = setup.PyObject_GetItem.call(setup.entries, key)
        setup.Py_DecRef.call(key)
        self.hand_over_if(entry.equals(0))
        self.held.append(entry)  # another thread may drop it while the table runs
        return entry

    def take_number(self, argument: Value, slot: Value) -> None:
        self.require_type(argument, self.setup.float_type)
        builder, signature = self.f.builder, ir.FunctionType(ir.DoubleType(), [I64.llvm])
        as_double = builder.inttoptr(self.setup.PyFloat_AsDouble.raw, signature.as_pointer())
        slot.store(Value(self.f, builder.fptrunc(builder.call(as_double, [argument.raw]), F32.llvm), F32))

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
        # DLPack shows neither that a view is negated lazily, nor that its storage has been cut short.
        self.hand_over_if(self.ask(setup.is_negated, setup.PyObject_IsTrue, argument_at).to(I32).differs(0))
        reach = (self.ask(setup.offset_of, setup.PyLong_AsSsize_t, argument_at) + dense.get()) * 4
        storage_at = self.f.stack(8)
        storage_at.store(storage := setup.PyObject_Vectorcall.call(setup.storage_of, argument_at, 1, 0))
        self.fail_if(storage.equals(0))
        self.held.append(storage)
        size = self.ask(setup.size_of, setup.PyLong_AsSsize_t, storage_at)
        setup.Py_DecRef.call(self.held.pop())
        self.hand_over_if(size < reach)


def _enter(f: Function, isa: Isa, header_bytes: int, *, own: Value, arguments: Value, count: Value) -> None:
    call = _Call(f, (own + header_bytes).load(I64), arguments, count)
    slots = f.stack(8 * (MOST_SLOTS + 1))
    setup, entry = call.setup, call.find_entry()
    words = setup.PyBytes_AsString.call(setup.PyTuple_GetItem.call(entry, 0))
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
    size, address = (
        setup.PyLong_AsSsize_t.call(setup.PyTuple_GetItem.call(arena, place)) for place in range(2)
    )
    call.hand_over_if(size < (words + 8).load(I64))
    for number, value in {
        tables.IN_SLOTS: words.load(I64),
        tables.ABSOLUTE: 0,
        tables.ARENA: address,
    }.items():
        (slots + 8 * number).store(slots.like(value))

    results = setup.PyTuple_New.call(setup.outputs)
    call.fail_if(results.equals(0))
    call.held.append(results)
    with f.range(setup.outputs) as index:
        result = setup.PyObject_Call.call(setup.allocate, setup.PyTuple_GetItem.call(entry, index + 2), 0)
        call.fail_if(result.equals(0))
        setup.PyTuple_SetItem.call(results, index, result)  # which takes over our reference
        (slots + (setup.output_slot + index) * 8).store(call.describe(result))

    state = setup.PyEval_SaveThread.call()
    setup.run.call(slots)
    setup.PyEval_RestoreThread.call(state)
    result = setup.is_tuple.differs(0).select(results, setup.PyTuple_GetItem.call(results, 0))
    setup.Py_IncRef.call(result)
    call.leave(lambda: result)
    f.builder.position_at_end(f.builder.append_basic_block())  # for the return that ends every function
