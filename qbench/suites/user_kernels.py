"""A user's kernel in the qmatmul suite: a function that takes a QTensor, and returns `multiply(x)`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from qbench import _arrays, _parity
from qbench._hub import expanded
from qbench._measure.comparison import Mismatch
from qbench.bench import sources
from qbench.bench.lineup import Kept
from qbench.bench.suggest import unknown
from qbench.peers.interface import Call, Layout, Weights
from qbench.suites.qmatmul_spec import Contender, Kernel, MatmulSpec


def find(specifications: Iterable[str]) -> dict[str, Kernel]:
    """Each FILE:NAME, under the name that it has in tables and records."""
    found: dict[str, Kernel] = {}
    execute = functools.cache(sources.execute)
    for text in specifications:
        file, _, name = text.rpartition(":")
        if not file or not name.isidentifier():
            raise ValueError(f"--kernel takes FILE:NAME, as in mine.py:kernel; got {text!r}")
        if not (path := expanded(file)).is_file():
            raise ValueError(f"there is no file {file}")
        names = vars(execute(path.resolve()))
        if name not in names:
            own = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
            raise ValueError(f"{file}: {unknown('kernel', name, own)}")
        if not callable(kernel := names[name]):
            raise ValueError(f"{text} must be a function that takes a QTensor, not a {type(kernel).__name__}")
        if found.setdefault(label := f"{path.stem}:{name}", kernel) is not kernel:
            raise ValueError(f"two kernels are named {label}; rename one of them, or its file")
    return found


def contenders(spec: MatmulSpec) -> list[Contender]:
    """They may quantize their activations, unless only precision="float" is timed."""
    precision, peak = ("int8", "int8") if "int8" in spec.precisions else ("float", "float32")
    return [
        Contender(name, "user", functools.partial(_load, spec, name, precision), peak)
        for name in spec.kernels
    ]


def _load(
    spec: MatmulSpec, name: str, precision: str, weights: Weights, _: np.ndarray, kept: Kept
) -> list[Layout]:
    count = spec.copies(weights.shape, weights.raw.nbytes)
    w = kept("checked weights", lambda _: weights.tensor())

    def prepare() -> Callable[[Any], Any]:
        if not callable(multiply := spec.kernels[name](weights.tensor().to(spec.device))):
            raise Mismatch(f"it must return a function, multiply(x), and not a {type(multiply).__name__}")
        return multiply

    copies = kept(name, lambda _: [prepare() for _ in range(count)])
    converted = kept((name, "inputs"), lambda _: _parity.input_converter(copies[0], w.to(spec.device)))
    turns = itertools.cycle(copies)
    ready_batches: set[int] = set()

    def check_and_warm_up(x: np.ndarray) -> None:
        # Any quantizer of activations holds exact ones as they are, so that even one wrong element shows.
        checked = _parity.exact_activations(*x.shape) if precision == "int8" else x
        y = copies[0](converted(checked.copy()))
        try:
            _parity.assert_matmul_close(y, checked, w, precision=precision)
        except AssertionError as error:
            raise Mismatch(f"wrong output: {error}") from None
        own = converted(x.copy())
        for multiply in copies:  # each may compile or repack in its first call
            multiply(own)

    def bind(x: np.ndarray) -> Call:
        if len(x) not in ready_batches:  # the loud input comes second, and its error is only reported
            check_and_warm_up(x)
            ready_batches.add(len(x))
        own = converted(x.copy())
        return Call(
            lambda: next(turns)(own), lambda: _arrays.as_numpy(copies[0](own)).astype(np.float32), count
        )

    return [Layout("", weights.raw.nbytes, bind)]
