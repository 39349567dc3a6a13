"""Calling a user's kernel with the kind of array that it takes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from qbench.tensor import QTensor

Multiply = Callable[[Any], Any]
Converter = Callable[[np.ndarray], Any]


def input_converter(multiply: Multiply, w: QTensor) -> Converter:
    """From a float32 array to what `multiply` takes: that array, or a torch tensor on `w`'s device.

    If it takes neither, this raises the kernel's own exception.
    """
    if not callable(multiply):
        raise TypeError(f"a kernel must return a function multiply(x), not {type(multiply).__name__}")

    def as_tensor(x: np.ndarray) -> Any:
        # torch has no negative strides, and no read-only tensors.
        fits = x.flags.writeable and min(x.strides) >= 0
        return sys.modules["torch"].from_numpy(x if fits else x.copy()).to(str(w.device))

    errors = []
    for convert in (np.asarray, as_tensor) if w.is_cpu else (as_tensor,):
        if convert is as_tensor and "torch" not in sys.modules:
            break  # a kernel that uses torch has imported it by now
        try:
            multiply(convert(np.ones((1, w.shape[-1]), np.float32)))
        except Exception as error:
            errors.append(error)
        else:
            return convert
    # An error that names the array's type is about that, and the other one is the kernel's real fault.
    shown = errors[-1] if "ndarray" in str(errors[0]) else errors[0]
    for other in errors:
        if str(other) != str(shown):
            kind = "NumPy array" if other is errors[0] else "torch tensor"
            shown.add_note(f"Given a {kind}, it raised {type(other).__name__}: {other}")
    raise shown
