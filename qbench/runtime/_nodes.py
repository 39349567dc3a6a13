"""The nodes at which a compiled graph meets torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qbench._graph.nodes import Foreign, Input


@dataclass(eq=False, repr=False)
class Given(Input):
    """A tensor that kernels get as float32: an input, or a result of its operand, an `InTorch`."""

    torch_dtype: torch.dtype


@dataclass(eq=False, repr=False)
class InTorch(Foreign):
    """An operator that torch runs. `run` takes (operands, inputs, batch) and gives a list of tensors."""

    torch_dtypes: tuple[torch.dtype, ...]  # of the operands
    run: Callable[[Sequence[torch.Tensor], Sequence[Any], int], list[torch.Tensor]]
