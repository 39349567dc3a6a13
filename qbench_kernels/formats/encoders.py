"""How formats name the encoders in `search`. Those import Numba, which takes longer than loading a model."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from qbench_kernels import locks
from qbench_kernels.planes import Planes

# Fills zeroed Planes from finite, contiguous float32 (rows, cols) weights and, if given, the finite,
# non-negative float32 importance of each column. A scale that overflows is stored as infinity or NaN.
Encoder = Callable[[np.ndarray, np.ndarray | None, Planes], None]

# A second thread, or a forked child, could otherwise find Numba half imported.
_importing = threading.RLock()
locks.held_across_fork(_importing)


def searching(name: str, **options: Any) -> Callable[..., None]:
    """A function in `search`, such as "symmetric.encode", which is imported when it is first called."""
    module, function = name.split(".")

    def call(*arguments: Any, **more: Any) -> None:
        with _importing:
            found = importlib.import_module(f"{__package__}.search.{module}")
        getattr(found, function)(*arguments, **options, **more)

    return call
