"""Launching a kernel again with little Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_ALIGNMENT = 16  # Triton compiles one binary for addresses that are multiples of this, and one for others


class Launch:
    """A kernel with its grid, its options and the arguments that follow its tensors, for one device.

    At every call, Triton would look for the binary by all of these. Here only the tensors can change.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int], *arguments: object, **options: object) -> None:
        self._kernel, self._grid, self._arguments = kernel, (*grid, 1), arguments
        self._options = options | {"enable_fp_fusion": True}
        self._binaries: dict[tuple[object, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        key = tuple([None if t is None else (t.dtype, t.data_ptr() % _ALIGNMENT == 0) for t in tensors])
        if run := self._binaries.get(key):
            run(*tensors, *self._arguments)
            return
        binary = self._kernel[self._grid](*tensors, *self._arguments, **self._options)
        if binary is not None:  # the interpreter has none
            self._binaries[key] = binary[self._grid]
