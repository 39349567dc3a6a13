"""Additions to Triton's interpreter: a check of every address, working bfloat16, and quicker calls."""

import importlib.util
import os
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from qbench._backends.cuda import trust


@pytest.fixture(autouse=True)
def blind_trust(monkeypatch):
    """A fallback would hide a wrong kernel from the tests. test_trust.py overrides this."""
    monkeypatch.setattr(trust, "verdicts", SimpleNamespace(is_trusted=lambda *_: True))


@pytest.fixture(autouse=True)
def no_kernel_fails_unseen(monkeypatch):
    monkeypatch.setattr(trust, "_failed", set())
    yield
    assert not trust._failed


@pytest.fixture(autouse=True)
def strict_interpreter(monkeypatch):
    if os.environ["TRITON_INTERPRET"] != "1" or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    _check_addresses(monkeypatch, interpreter)
    _mend_bfloat16(monkeypatch, interpreter)
    _mend_loop_bounds(monkeypatch, interpreter)
    call = interpreter.InterpretedFunction.__call__

    def call_quickly(self, *arguments, **options):
        # It would patch the whole language again at each call, which the launch has done for our modules.
        if self.fn.__module__.startswith("qbench"):
            return self.rewrite()(*arguments, **options)
        return call(self, *arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)


def _check_addresses(monkeypatch, interpreter):
    """A stray access would pass unseen on the CPU, and on a GPU kill the process."""
    builder, run, spans = interpreter.InterpreterBuilder, interpreter.InterpretedFunction.run, []

    def run_and_note(self, *arguments, **options):
        tensors = [value for value in arguments if hasattr(value, "data_ptr")]
        assert all(tensor.is_contiguous() for tensor in tensors)
        spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        assert all(0 < size < limit for size, limit in zip(options["grid"], (2**31, 2**16), strict=False))
        with np.errstate(all="ignore"):
            return run(self, *arguments, **options)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            size = pointers.get_element_ty().primitive_bitwidth // 8
            low, high = int(addresses.min()), int(addresses.max()) + size
            assert any(start <= low and high <= stop for start, stop in spans), "out of bounds"
            assert not (addresses % size).any(), "misaligned"

    load, store = builder.create_masked_load, builder.create_masked_store

    def checked_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", run_and_note)
    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)


def _mend_bfloat16(monkeypatch, interpreter):
    """It keeps bfloat16 as integers. The kernels only convert that type and pass it to `tl.dot`."""
    builder, handle, tl = interpreter.InterpreterBuilder, interpreter.TensorHandle, interpreter.tl
    cast, dot = builder.cast_impl, builder.create_dot

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def mended_cast(self, value, target):
        if target.scalar == tl.bfloat16:
            return handle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return cast(self, widened(value), target)

    monkeypatch.setattr(builder, "cast_impl", mended_cast)
    monkeypatch.setattr(
        builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )


def _mend_loop_bounds(monkeypatch, interpreter):
    """Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def mended_patch(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", mended_patch)
