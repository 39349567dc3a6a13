"""The runtime suite: whole small models, from tensors in to tensors out, in each way that torch offers."""

from __future__ import annotations

import functools
import importlib
import os
import shutil
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import qbench
from qbench import bench

OURS, STATIC_RUNTIME = "qbench", "static runtime"
_BATCHES = [1, 8, 20]

Cases = dict[str, bench.Case | bench.Skip]
Run = Callable[..., Any]
Builder = Callable[[Any, tuple[Any, ...]], Run]


def _script(model: Any, inputs: tuple[Any, ...]) -> Any:
    import torch

    # A packed layer's Python is beyond TorchScript, but a trace records its custom operator.
    is_packed = any(isinstance(layer, qbench.nn.QLinear) for layer in model.modules())
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        return torch.jit.freeze(torch.jit.trace(model, inputs) if is_packed else torch.jit.script(model))


def _executor(model: Any, inputs: tuple[Any, ...], *, profiling: bool) -> Run:
    """A scripted function keeps the executor of its first call."""
    from qbench._torch import private

    before = private.set_jit_profiling(profiling)
    try:
        forward = _script(model, inputs).forward  # without the Python of `Module.__call__`
        for _ in range(5):  # the profiling executor optimizes after its first runs
            forward(*inputs)
    finally:
        private.set_jit_profiling(before)
    return forward


def _static_runtime(model: Any, inputs: tuple[Any, ...]) -> Run:
    from qbench._torch import private

    if not (convert := private.static_runtime()):
        raise bench.Skip("this torch has no static runtime")
    return convert(_script(model, inputs))


def _torch_compile(model: Any, inputs: tuple[Any, ...]) -> Run:
    import torch

    if not shutil.which(os.environ.get("CXX", "c++")):
        raise bench.Skip("torch.compile needs a C++ compiler")
    torch.compiler.reset()  # or the sizes of earlier cases would use up its recompilations
    return torch.compile(model, dynamic=False, fullgraph=True)


_PEERS: dict[str, Builder] = {
    "torchscript simple": functools.partial(_executor, profiling=False),
    "torchscript profiling": functools.partial(_executor, profiling=True),
    STATIC_RUNTIME: _static_runtime,
    "torch.compile": _torch_compile,
}


def _implementations(
    model: Any, inputs: tuple[Any, ...], builders: Mapping[str, Builder], tolerance: float | None = None
) -> Cases:
    model.eval().requires_grad_(False)
    cases: Cases = {}
    for name, build in {"eager": lambda *_: model, OURS: _ours(), **builders, **_PEERS}.items():
        try:
            run = build(model, inputs)
        except bench.Skip as skip:
            cases[name] = skip
        else:
            cases[name] = bench.Case(functools.partial(run, *inputs), tolerance=tolerance)
    return cases


def _ours(**options: bool) -> Builder:
    return lambda model, inputs: qbench.runtime.compile(model, inputs, **options)


def _models() -> Any:
    return importlib.import_module("qbench.suites.runtime_models")  # imports torch, which listing does not


def _deep_wide(batch: int) -> tuple[Any, tuple[Any, ...]]:
    models = _models()
    shapes = [(batch, 1, models.EMBEDDING)] * 2 + [(batch, models.FEATURES)]
    return models.DeepWide(), tuple(map(bench.random, shapes))


@bench.benchmark(bench.product(batch=_BATCHES, threads=1), tags="short")
def deep_wide(batch: int, threads: int) -> Cases:
    return _implementations(
        *_deep_wide(batch), {"by hand": lambda model, _: _models().DeepWideByHand(model, batch)}
    )


@bench.benchmark(bench.product(batch=_BATCHES, calls=8000, threads=1), tags="long")
def deep_wide_callers(batch: int, calls: int, threads: int) -> Cases:
    """The same calls of one compiled graph, from one thread and shared out among eight."""
    model, inputs = _deep_wide(batch)
    fast = qbench.runtime.compile(model, inputs)

    def work(count: int) -> Any:
        for _ in range(count - 1):
            fast(*inputs)
        return fast(*inputs)

    def from_threads(callers: int) -> Any:
        with ThreadPoolExecutor(callers) as pool:
            return list(pool.map(work, [calls // callers] * callers))[-1]

    return {
        f"{OURS} 1 caller": bench.Case(lambda: from_threads(1)),
        f"{OURS} 8 callers": bench.Case(lambda: from_threads(8)),
    }


@bench.benchmark(bench.product(slope=["constant", "argument"], batch=_BATCHES, threads=1), tags="short")
def leaky_relu(slope: str, batch: int, threads: int) -> Cases:
    models = _models()
    x = bench.random((batch, models.FEATURES))
    if slope == "constant":
        return _implementations(models.ConstantLeakyRelu(), (x,), {})
    return _implementations(models.LeakyRelu(), (x, 0.1), {})


@bench.benchmark(bench.product(size=[16, 64, 512, 4096, 32768, 65536], threads=1), tags="short")
def signed_log1p(size: int, threads: int) -> Cases:
    return _implementations(_models().SignedLog1p(), (bench.random((size,)),), {})


@bench.benchmark(bench.product(size=[2, 8, 32, 512], threads=1), tags="short")
def long(size: int, threads: int) -> Cases:
    variants = {
        f"{OURS} unplanned": _ours(optimize_memory=False),
        f"{OURS} unfused": _ours(fuse=False),
        f"{OURS} unfused unplanned": _ours(fuse=False, optimize_memory=False),
    }
    return _implementations(_models().Long(), tuple(bench.random((size, size)) for _ in range(3)), variants)


@bench.benchmark(
    bench.product(width=576, batch=[1, 8], format="q4_0", threads=1, tags="short")
    + bench.product(width=4096, batch=[1, 8], format="q4_0", threads=1, tags="long")
)
def llama_mlp(width: int, batch: int, format: str, threads: int) -> Cases:
    import torch

    # A last bit's difference in the norm can move an activation to the next int8.
    cases = _implementations(_models().LlamaMlp(width, format), (bench.random((batch, width)),), {}, 1e-4)
    # An eager QLinear is at its fastest without grad mode, so all run that way.
    return {
        name: replace(case, execute=torch.no_grad()(case.execute)) if isinstance(case, bench.Case) else case
        for name, case in cases.items()
    }


SUITES = {"runtime": (deep_wide, deep_wide_callers, leaky_relu, signed_log1p, long, llama_mlp)}
