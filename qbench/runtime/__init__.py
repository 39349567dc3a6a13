"""A static runtime: a torch module as one native call. The names in `__all__` are public."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from qbench.runtime import _entry, _explain, _verify
from qbench.runtime._program import TorchProgram

__all__ = ["Compiled", "compile"]


class Compiled:
    """What `compile` returns. Call it as you would the module, from any number of threads."""

    # As a slot, `__call__` is each instance's own function, with no method's frame in front of it.
    __slots__ = ("__call__", "__weakref__", "_program")
    __call__: Callable[..., Any]

    def __init__(self, program: TorchProgram) -> None:
        self._program, self.__call__ = program, _entry.entry_for(program)

    def explain(self) -> str:
        """Print the plan, with the memory that the example's batch size takes, and return that text."""
        program = self._program
        text = _explain.explain(program, program.bind(program.graph.signature.guards.batch))
        print(text)
        return text

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a compiled graph cannot be pickled; save the module, and compile it after loading")


def compile(
    module: Callable[..., Any],
    example_inputs: tuple[Any, ...],
    *,
    fallback: bool = False,
    fuse: bool = True,
    optimize_memory: bool = True,
) -> Compiled:
    """Compile a module or a function, with its weights as they are now, for inference on the CPU.

    Calls take inputs like the examples, but for the batch size (the first axis) and the values of numbers.
    An operator that the runtime lacks is an error, or with `fallback` runs in torch. `fuse` joins chains
    of operators into one loop, and `optimize_memory` lets values that are not alive together share memory.
    """
    if not callable(module):
        raise TypeError(f"module must be a torch module or a function, not {type(module).__name__}")
    if not isinstance(example_inputs, tuple | list):
        raise TypeError(f"example_inputs must be a tuple, such as (x,), not {type(example_inputs).__name__}")
    graph = _verify.verified_capture(module, example_inputs, fallback=fallback)
    program = TorchProgram(graph, fuse=fuse, optimize_memory=optimize_memory)
    program.bind(graph.signature.guards.batch)  # compiles the kernels now, and not in the first call
    return Compiled(program)
