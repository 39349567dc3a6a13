"""What users would run without quantization: dense matmul by the decoded weights."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator

import numpy as np
import torch

from qbench._measure import timing
from qbench.peers.interface import Call, CopyCount, Layout, placed

_PILOT_MULTIPLICATIONS = 1 << 27
_PILOT_BATCH = 128
_PILOT_MIN_ROWS = 64


def load(weights: np.ndarray, copies: CopyCount, names: Collection[str]) -> dict[str, Layout]:
    """Those of "numpy float32", "torch float32" and "torch bfloat16" that are in `names`."""
    rows, nbytes = len(weights), weights.nbytes
    # The float32 candidates take turns on the same copies, so each always gets the coldest.
    singles = [placed(weights) for _ in range(copies(nbytes))]
    turns = itertools.cycle([(copy.T, torch.from_numpy(copy).T) for copy in singles])
    binders = {
        "numpy float32": (nbytes, functools.partial(_bind_numpy, turns, len(singles), rows)),
        "torch float32": (nbytes, functools.partial(_bind_torch, turns, len(singles), rows, torch.float32)),
    }
    if "torch bfloat16" in names:
        halves = [(None, _to_bfloat16(weights).T) for _ in range(copies(nbytes // 2))]
        bind = functools.partial(_bind_torch, itertools.cycle(halves), len(halves), rows, torch.bfloat16)
        binders["torch bfloat16"] = (nbytes // 2, bind)
    return {name: Layout("", *binders[name]) for name in names}


def estimate_seconds(weights: np.ndarray, x: np.ndarray, names: Collection[str]) -> dict[str, float]:
    """Rough times, scaled up from a corner of the problem: bfloat16 crawls on CPUs that lack it."""
    few_x = x[:_PILOT_BATCH]
    few_weights = weights[: max(_PILOT_MIN_ROWS, _PILOT_MULTIPLICATIONS // few_x.size)]
    runs = {name: layout.bind(few_x).run for name, layout in load(few_weights, lambda _: 1, names).items()}
    scale = len(weights) / len(few_weights) * len(x) / len(few_x)
    estimates = {}
    for name, run in runs.items():
        timing.wait_for_idle_threads()
        estimates[name] = min(timing.measure({name: run}, rounds=2, calls=1)[name].samples) * scale
    return estimates


def _to_bfloat16(weights: np.ndarray) -> torch.Tensor:
    bits = torch.from_numpy(weights).bfloat16().view(torch.int16).numpy()
    return torch.from_numpy(placed(bits)).view(torch.bfloat16)


def _bind_numpy(turns: Iterator[tuple], copies: int, rows: int, x: np.ndarray) -> Call:
    y = np.empty((len(x), rows), np.float32)
    return Call(lambda: np.matmul(x, next(turns)[0], out=y), y.copy, copies)


def _bind_torch(turns: Iterator[tuple], copies: int, rows: int, dtype: torch.dtype, x: np.ndarray) -> Call:
    typed_x, y = torch.from_numpy(x).to(dtype), torch.empty((len(x), rows), dtype=dtype)
    return Call(lambda: torch.mm(typed_x, next(turns)[1], out=y), lambda: y.float().numpy().copy(), copies)
