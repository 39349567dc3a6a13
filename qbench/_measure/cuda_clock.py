"""Timing on a GPU: CUDA events around replays of a CUDA graph, since a launch can outlast its kernel."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch

from qbench._measure import timing

_CACHES_TO_FILL = 4  # the L2 cache evicts in no strict order, so its own size would not do
_GRAPH_SECONDS = 3e-4  # enough to hide the gap between two replays
_MOST_CAPTURED_CALLS = 64


def cold_bytes(device: Any) -> int:
    """How many bytes calls must rotate through for none of them to find its data in the L2 cache."""
    return _CACHES_TO_FILL * torch.cuda.get_device_properties(device).L2_cache_size


def describe(device: Any) -> str:
    found = torch.cuda.get_device_properties(device)
    has_triton = importlib.util.find_spec("triton") is not None
    triton = f"Triton {importlib.import_module('triton').__version__}" if has_triton else "no Triton"
    return (
        f"{found.name} (sm_{found.major}{found.minor}, {found.total_memory / 2**30:.0f} GiB), "
        f"CUDA {torch.version.cuda}, torch {torch.__version__}, {triton}"
    )


def sampler(run: Callable[[], object], device: Any, *, turns: int = 1, graph: bool = True) -> timing.Sampler:
    """Time `run`, which takes `turns` calls to go round its copies of the data.

    A graph holds whole rounds, and a sample whole graphs: its time is scaled to the calls asked for.
    """
    with torch.cuda.device(device):
        run()  # it may compile or tune, which cannot be captured
        replay, calls_in_one = _capture(run, turns) if graph else (run, 1)

    def seconds(calls: int) -> float:
        replays = math.ceil(calls / calls_in_one)
        with torch.cuda.device(device):
            return _seconds(replay, replays) * calls / (replays * calls_in_one) if calls else 0.0

    return timing.Sampler(seconds)


def _seconds(run: Callable[[], object], calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # keeps the GPU busy while the first timed call is launched
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _capture(run: Callable[[], object], turns: int) -> tuple[Callable[[], object], int]:
    """A function that replays some calls, and their number."""
    calls, replay = turns, _Graph(run, turns)
    rounds = math.ceil(_GRAPH_SECONDS / max(_seconds(replay, 1), 1e-9))
    if (rounds := min(rounds, _MOST_CAPTURED_CALLS // turns)) > 1:
        calls, replay = rounds * turns, _Graph(run, rounds * turns)
    return replay, calls


class _Graph:
    def __init__(self, run: Callable[[], object], calls: int) -> None:
        self._run = run  # the graph has only the addresses of the tensors that this keeps alive
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # libraries set up a workspace for each stream
        try:
            with torch.cuda.graph(self._graph, stream=stream):
                for _ in range(calls):
                    run()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(f"it cannot be captured in a CUDA graph: {error}") from None

    def __call__(self) -> None:
        self._graph.replay()
