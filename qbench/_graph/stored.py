"""Steps' graphs in the kernel cache, so that a model which this machine has met starts without torch."""

from __future__ import annotations

import importlib.metadata
import pickle
from collections.abc import Callable
from pathlib import Path

from qbench._graph.step import StepGraph
from qbench_kernels import cache
from qbench_kernels.cpu.trust import trusted_isa

_VERSION = 1
_ROOT = Path(__file__).parents[2]
# The code that shapes a graph, or defines what its pickle holds.
_SOURCES = (
    "qbench/_graph",
    "qbench/_families",
    "qbench/_torch",
    "qbench/gguf",
    "qbench/runtime",
    "qbench/nn",
)
_KERNEL_SOURCES = ("qbench_kernels/attention", "qbench_kernels/codegen", "qbench_kernels/graph")


def graph_for(identity: object, capture: Callable[[], StepGraph]) -> StepGraph:
    """The repr of `identity` must hold all of the model that a graph depends on.

    The cache's checksum makes a damaged entry read as absent, and a stale one has another key.
    """
    sources = [cache.source_digest(_ROOT / folder) for folder in (*_SOURCES, *_KERNEL_SOURCES)]
    key = repr(
        ("graph", _VERSION, identity, sources, _version("torch"), _version("transformers"), trusted_isa())
    )
    if (entry := cache.load(key)) is not None:
        return pickle.loads(entry)
    cache.save(key, pickle.dumps(graph := capture()))
    return graph


def _version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)
