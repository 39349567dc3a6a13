"""What a compiled graph accepts, and the errors for all else."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from qbench._arrays import check_memory
from qbench._graph.guards import Guards
from qbench._graph.nodes import Scalar
from qbench._torch.private import has_own_storage
from qbench.runtime._nodes import Given
from qbench_kernels.graph import sizes


@dataclass(frozen=True)
class Fixed:
    """An argument that shaped the graph, and so has to keep its value."""

    value: Any


Parameter: TypeAlias = Given | Scalar | Fixed


def check_dense(index: int, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"input {index} must be on the CPU, not on {tensor.device}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"input {index} must be a dense tensor, not a sparse or nested one")
    if has_own_storage(tensor):
        check_memory(tensor, f"input {index}")


@dataclass(frozen=True)
class Signature:
    parameters: list[Parameter]
    guards: Guards

    def check(self, inputs: Sequence[Any]) -> tuple[list[Any], int]:
        """The inputs, with numbers as Python's own, and their batch size."""
        if len(inputs) != (count := len(self.parameters)):
            raise TypeError(f"expected {count} input{'s' * (count != 1)}, but got {len(inputs)}")
        checked, batch = list(inputs), None
        for index, (parameter, given) in enumerate(zip(self.parameters, inputs, strict=True)):
            if isinstance(parameter, Given):
                batch = self._check_tensor(parameter, given, batch)
            elif isinstance(parameter, Scalar):
                if not isinstance(given, numbers.Real):
                    raise TypeError(f"input {index} must be a number, not {type(given).__name__}")
                checked[index] = int(given) if isinstance(given, numbers.Integral) else float(given)
                if (kind := self.guards.types.get(index)) and type(checked[index]) is not kind:
                    raise TypeError(
                        f"input {index} must be of the example's type, {kind.__name__}, "
                        "since the module depends on that"
                    )
            elif not isinstance(given, numbers.Real | str | None) or given != parameter.value:
                raise ValueError(
                    f"input {index} must be {parameter.value!r}, as in the example, since the graph depends "
                    f"on it; compile again for {given!r}"
                )
        batch = self.guards.batch if batch is None else batch
        if broken := self.guards.broken_by(batch):
            raise ValueError(f"the graph needs {broken[0]}, where B is the batch size, but B is {batch}")
        return checked, batch

    def _check_tensor(self, parameter: Given, given: Any, batch: int | None) -> int | None:
        index = parameter.index
        if not isinstance(given, torch.Tensor):
            raise TypeError(f"input {index} must be a torch tensor, not {type(given).__name__}")
        check_dense(index, given)
        if given.dtype != parameter.torch_dtype:
            raise TypeError(f"input {index} must have the dtype {parameter.torch_dtype}, not {given.dtype}")
        note = f"; the batch size is fixed because {self.guards.fixed_by}" if self.guards.fixed_by else ""
        if sizes.BATCH in parameter.shape:
            note = "" if batch is None else f", where B is {batch}"
            batch = len(given) if batch is None and given.ndim else batch
        if given.shape != tuple(sizes.at(size, batch or 0) for size in parameter.shape):
            raise ValueError(
                f"input {index} must have the shape {sizes.spell(parameter.shape)}, "
                f"not {tuple(given.shape)}{note}"
            )
        return batch
