"""A file's graph: from the kernel cache, or else captured in a process of its own.

A graph outlives the process that asks for it. So nothing of that process may get into it, such as a patch to
transformers or another default dtype. It also spares that process torch.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from pathlib import Path

from qbench._families.adapters import read_adapter
from qbench._families.adapters.factors import step_weights
from qbench._families.weights import FileWeights
from qbench._graph import stored
from qbench._graph.program import Weights
from qbench._graph.step import StepGraph
from qbench_kernels.codegen.threads import get_num_threads

# Whatever the libraries print goes to standard error. Ending at once saves their second of tidying up.
_CHILD = """
import gc, os, pickle, sys
gc.disable()
with os.fdopen(os.dup(1), "wb") as answer:
    os.dup2(2, 1)
    try:
        from qbench.nn._gguf.capture import capture_file
        result = capture_file(*sys.argv[1:], pickle.load(sys.stdin.buffer))
    except MemoryError as error:
        result = MemoryError(str(error))
    except (ValueError, ModuleNotFoundError) as error:
        result = ValueError(str(error))
    pickle.dump(result, answer)
os._exit(0)
"""


def load_graph(
    path: Path, weights: FileWeights, precision: str, adapter: str | os.PathLike[str] | None = None
) -> tuple[StepGraph, Weights]:
    """With all that it names, from the file and the adapter."""
    changes = read_adapter(adapter, weights)
    graph = _graph_of(path, weights, precision, {name: changes[name].rank for name in sorted(changes)})
    own = step_weights(changes, precision)
    return graph, {
        name: own[name] if name in own else weights.named(name, dtype)
        for name, dtype in graph.weights.items()
    }


def _graph_of(path: Path, weights: FileWeights, precision: str, ranks: dict[str, int]) -> StepGraph:
    def capture() -> StepGraph:
        identity, graph = _capture_apart(path, precision, ranks)
        if identity != weights.identity:
            raise ValueError("it changed while it was being read")
        return graph

    return stored.graph_for((weights.identity, precision, ranks), capture)


def _capture_apart(path: Path, precision: str, ranks: dict[str, int]) -> tuple[str, StepGraph]:
    settings = {
        "PYTHONPATH": os.pathsep.join(each or "." for each in sys.path),
        "OMP_NUM_THREADS": str(get_num_threads()),
    }
    done = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD, path, precision],
        input=pickle.dumps(ranks),
        capture_output=True,
        env=os.environ | settings,
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(f"the process that captures {path} ended with status {done.returncode}: {last_words}")
    if isinstance(result := pickle.loads(done.stdout), Exception):
        raise result
    return result
