"""Seeded random tensors."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qbench.bench.suggest import unknown
from qbench.formats import FORMATS
from qbench.tensor import quantize


class _Scope(NamedTuple):
    seeds: Iterator[int]
    device: str
    backward: bool


_OUTSIDE = _Scope(itertools.count(), "cpu", False)
_scope = contextvars.ContextVar("scope", default=_OUTSIDE)


@contextlib.contextmanager
def scope(device: str, backward: bool) -> Iterator[None]:
    """While a case is made: its inputs are the same whichever cases ran before it."""
    token = _scope.set(_Scope(itertools.count(), device, backward))
    try:
        yield
    finally:
        _scope.reset(token)


def restarted() -> contextlib.AbstractContextManager[None]:
    """A scope that gives the current one's inputs again."""
    return scope(*_scope.get()[1:])


def random(
    shape: int | Sequence[int],
    dtype: Any = "float32",
    *,
    device: Any = None,
    low: float | None = None,
    high: float | None = None,
    seed: int | None = None,
    requires_grad: bool | None = None,
) -> Any:
    """A torch tensor; an array if `dtype` is NumPy's; a QTensor if it is a format such as "q4_k".

    Floats are Gaussian, or uniform if `low` or `high` is given. Integers are from `low` (0) to below
    `high` (100). The device is the case's, and in a backward case float tensors require a gradient.
    """
    current = _scope.get()
    generator = np.random.default_rng([0, next(current.seeds)] if seed is None else [1, seed])
    shape = (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)
    device = current.device if device is None else device
    if isinstance(dtype, np.dtype | type):
        dtype = np.dtype(dtype)
        return _values(generator, shape, dtype.name, low, high).astype(dtype, copy=False)
    if isinstance(dtype, str) and dtype.lower() in FORMATS:
        return quantize(_values(generator, shape, "float32", low, high), dtype).to(device)

    import torch

    dtype = torch_dtype(dtype)
    values = _values(generator, shape, str(dtype).removeprefix("torch."), low, high)
    tensor = torch.from_numpy(values).to(device=device, dtype=dtype)
    if requires_grad is None:
        requires_grad = current.backward and (tensor.is_floating_point() or tensor.is_complex())
    return tensor.requires_grad_(requires_grad)


def numpy_dtype(name: str) -> np.dtype:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and float8_*; too slow to import at every start)

    return np.dtype(name)


def torch_dtype(dtype: Any) -> Any:
    import torch

    if isinstance(dtype, torch.dtype):
        return dtype
    known = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    name = str(dtype).lower().removeprefix("torch.")
    if name not in known:
        raise ValueError(unknown("dtype", str(dtype), [*known, *FORMATS]))
    return known[name]


def _values(
    generator: np.random.Generator, shape: tuple[int, ...], dtype: str, low: float | None, high: float | None
) -> np.ndarray:
    if dtype == "bool":
        return np.asarray(generator.integers(2, size=shape, dtype=bool))
    if dtype.startswith("complex"):
        real, imaginary = (_values(generator, shape, "float64", low, high) for _ in range(2))
        return np.asarray(real + 1j * imaginary)
    if dtype.startswith(("int", "uint")):
        first, stop = int(low or 0), int(100 if high is None else high)
        exact: Any = dtype if hasattr(np, dtype) else np.int64
        return np.asarray(generator.integers(first, stop, size=shape, dtype=exact))
    precision: Any = np.float64 if dtype == "float64" else np.float32
    if low is None and high is None:
        return np.asarray(generator.standard_normal(shape, precision))
    low = low or 0
    high = low + 1 if high is None else high
    if high <= low:
        raise ValueError(f"high must be above low, but they are {high} and {low}")
    return np.asarray(generator.random(shape, precision) * (high - low) + low)
