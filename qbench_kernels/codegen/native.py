"""From an emitter to a callable address: compile to an object file, cache it, and load it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import inspect
import sys
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

from llvmlite import binding

from qbench_kernels import cache, host, locks
from qbench_kernels.codegen import perf_map
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import Function

# Writes a function's body: emit(f, isa, *parameters, **arguments). The parameters' reprs must identify them
# fully. Its keyword-only arguments are those of the function that it writes, in their order.
Emitter = Callable[..., None]

_EMITTING_PACKAGES = ("codegen", "cpu", "attention", "graph")  # whose emitters call each other

_lock = threading.RLock()
locks.held_across_fork(_lock)
_addresses: dict[tuple[Hashable, ...], int] = {}


def address(emit: Emitter, isa: Isa, *parameters: Hashable) -> int:
    """Where the function is, for the life of the process."""
    key = (emit, isa, *parameters)
    if (found := _addresses.get(key)) is None:
        with _lock:
            if (found := _addresses.get(key)) is None:
                found = _addresses[key] = _load(emit, isa, parameters)
    return found


@functools.cache
def function(emit: Emitter, isa: Isa, *parameters: Hashable) -> Callable[..., int]:
    """The function as Python calls it: with integers, and without the GIL."""
    count = len(inspect.getfullargspec(emit).kwonlyargs)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * count)(address(emit, isa, *parameters))


def symbol(emit: Emitter, isa: Isa, *parameters: Hashable) -> str:
    """Such as qbench_int8_microkernel_q4_k_2x4_unpacked_avx2. A parameter adds its `label`, or its text."""
    module, name = emit.__module__.rpartition(".")[2], emit.__name__.lstrip("_")
    labels = [each if isinstance(each, str) else getattr(each, "label", "") for each in parameters]
    return "_".join(filter(None, ["qbench", "" if module in name else module, name, *labels, isa.name]))


def llvm_ir(emit: Emitter, isa: Isa, *parameters: Hashable) -> str:
    """The function as the instruction selector gets it."""
    return str(_module(symbol(emit, isa, *parameters), emit, isa, parameters))


def assembly(emit: Emitter, isa: Isa, *parameters: Hashable, cpu: str = "") -> str:
    """With LLVM's comments on loops and spills. This works for instruction sets that the host cannot run.

    `cpu` is LLVM's name for a core to compile for, in place of the host's.
    """
    machine = _new_machine.__wrapped__(*_target(isa, cpu))
    machine.set_asm_verbosity(True)
    return str(machine.emit_assembly(_module(symbol(emit, isa, *parameters), emit, isa, parameters)))


def object_file(name: str, emit: Emitter, isa: Isa, *parameters: Hashable) -> bytes:
    return bytes(_machine(isa).emit_object(_module(name, emit, isa, parameters)))


def _load(emit: Emitter, isa: Isa, parameters: tuple[Hashable, ...]) -> int:
    sources = [cache.source_digest(Path(__file__).parents[1] / name) for name in _EMITTING_PACKAGES]
    readable = symbol(emit, isa, *parameters)
    key = repr((readable, emit.__module__, emit.__qualname__, isa, parameters, sources))
    name = f"{readable}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    code = cache.load(key)
    if code is None:
        code = object_file(name, emit, isa, *parameters)
        cache.save(key, code)
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    start = int(engine.get_function_address(name))
    perf_map.record(readable, start, code)
    return start


def _module(name: str, emit: Emitter, isa: Isa, parameters: tuple[Hashable, ...]) -> binding.ModuleRef:
    f = Function(name, inspect.getfullargspec(emit).kwonlyargs)
    emit(f, isa, *parameters, **f.arguments)
    machine = _machine(isa)
    module = binding.parse_assembly(f.finish())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The emitters choose their own instructions, so they need little more than variables in registers.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module


def _machine(isa: Isa) -> binding.TargetMachine:
    return _new_machine(*_target(isa))


def _target(isa: Isa, cpu: str = "") -> tuple[str, str, str]:
    """LLVM's triple, CPU and features."""
    if isa.runs_here() and not cpu:
        return _host_triple(), host.cpu_name(), host.feature_flags()
    return f"{isa.architecture}-unknown-linux-gnu", cpu, ",".join(f"+{f}" for f in isa.features)


def _host_triple() -> str:
    # Under MSVC's conventions, objects share equal constants, which may then lie out of reach, 2 GB away.
    return str(binding.get_process_triple()).replace("windows-msvc", "windows-gnu")


@functools.cache
def _new_machine(triple: str, cpu: str, features: str) -> binding.TargetMachine:
    if triple == _host_triple():  # the other targets would bring 10 MB of LLVM into memory
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small", jit=True)


@functools.cache
def _engine() -> binding.ExecutionEngine:
    # The engine takes ownership of its machine, so it gets one of its own. llvmlite's memory manager
    # keeps an object's code and constants together, as the small code model needs.
    machine = _new_machine.__wrapped__(_host_triple(), host.cpu_name(), host.feature_flags())
    if sys.platform == "win32":  # GNU's name for the function that a large stack frame calls first
        binding.add_symbol(
            "___chkstk_ms", ctypes.cast(ctypes.WinDLL("ntdll")["__chkstk"], ctypes.c_void_p).value
        )
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine, use_lmm=True)
