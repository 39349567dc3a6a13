"""Who takes part in the qmatmul suite on the CPU: our kernels, their peers and dense matmul."""

from __future__ import annotations

import functools
import importlib
import itertools
import os
from collections.abc import Callable

import numpy as np

import qbench
from qbench import tune
from qbench._measure import machine
from qbench.bench.lineup import Kept
from qbench.peers import ggml, ik_llama, onednn, onnx_runtime, torch_int4
from qbench.peers.interface import Call, Layout, Unavailable, Weights
from qbench.suites import workload
from qbench.suites.qmatmul_spec import CONTRACT, OTHERS_NMSE, Contender, MatmulSpec
from qbench_kernels import host

_PEAKS = {"int8": "int8", "float": "float32"}  # by precision
# One scale for a whole row costs a trained matrix, with its outliers, far more than a Gaussian one.
_PEER_NMSE = {"onednn": 1e-2}
_STALL_SECONDS = 0.25
_HOPELESS_FACTOR = 4  # for a rough estimate


def contenders(spec: MatmulSpec, threads: int) -> list[Contender]:
    if spec.dense or {"torch int4", "onednn"} & set(spec.peers):
        importlib.import_module("torch")  # now, so that the runner sets its thread count
    found = [
        Contender(
            f"qbench {name}", "ours", functools.partial(_ours, spec, name), _PEAKS[name], CONTRACT[name]
        )
        for name in spec.precisions
    ]
    for name in spec.peers:
        load = functools.partial(_peer, spec, name, threads)
        found.append(Contender(name, "peer", load, _peak(name), _PEER_NMSE.get(name, OTHERS_NMSE)))
    return found + [
        Contender(name, "dense", functools.partial(_dense, spec, name), _peak(name)) for name in spec.dense
    ]


def _peak(name: str) -> str | None:
    """The roofline's peak that bounds a peer's kernel, or None if it may use units that we do not measure."""
    features = host.cpu_features()
    if os.environ.get("QBENCH_ISA"):  # the probes obey it, and only our own kernels do
        return None
    if name in ("torch bfloat16", "torch int4"):
        return None if machine.has_bfloat16() else "float32"
    if "float" in name:
        return "float32"
    return None if features & {"amx-int8", "i8mm"} else "int8"


def _ours(spec: MatmulSpec, precision: str, weights: Weights, _: np.ndarray, kept: Kept) -> list[Layout]:
    (rows, cols), count = weights.shape, workload.copies(weights.shape, weights.raw.nbytes)
    tensors, qmatmul = kept("ours", lambda _: [weights.tensor() for _ in range(count)]), qbench.qmatmul
    for tensor in tensors:
        qmatmul(np.zeros(cols, np.float32), tensor, precision=precision)  # the first call repacks
    turns = kept("our turns", lambda _: itertools.cycle(tensors))

    def bind(x: np.ndarray) -> Call:
        out = np.empty((len(x), rows), np.float32)  # reused, as by every peer that is not in torch

        def multiply() -> np.ndarray:
            return qmatmul(x, next(turns), out=out, precision=precision)

        if spec.tune:
            with tune.enabled():
                multiply()
        return Call(multiply, lambda: multiply().copy(), count)

    return [Layout("", weights.raw.nbytes, bind)]


def _peer(
    spec: MatmulSpec, name: str, threads: int, weights: Weights, _: np.ndarray, kept: Kept
) -> list[Layout]:
    loaders: dict[str, Callable[..., list[Layout]]] = {
        "ggml": ggml.load,
        "ik_llama.cpp": functools.partial(ik_llama.load, path=spec.ik_library),
        "onnxruntime": onnx_runtime.load,
        "torch int4": torch_int4.load,
        "onednn": onednn.load,
    }
    copies = functools.partial(workload.copies, weights.shape)
    return kept(name, lambda stack: loaders[name](weights, threads, copies, stack))


def _dense(spec: MatmulSpec, name: str, weights: Weights, x: np.ndarray, kept: Kept) -> list[Layout]:
    """Unavailable if it would stall the run with no chance of being the fastest."""
    from qbench.peers import dense

    floats = kept("floats", lambda _: workload.decode(weights))
    if floats.size * len(x) >= 1 << 28:  # below that, the estimate would take as long as the real thing
        estimates = kept(("estimates", len(x)), lambda _: dense.estimate_seconds(floats, x, spec.dense))
        if estimates[name] > max(_STALL_SECONDS, _HOPELESS_FACTOR * min(estimates.values())):
            raise Unavailable(f"not timed: about {estimates[name]:.1f} s a call")
    copies = functools.partial(workload.copies, weights.shape)
    return [kept("dense", lambda _: dense.load(floats, copies, spec.dense))[name]]
