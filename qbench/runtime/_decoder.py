"""Capturing a model's step: torch code in, and a graph that names its weights out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch

from qbench._arrays import as_numpy
from qbench._graph import guards, nodes, step
from qbench._graph.guards import Guards, RetraceError
from qbench._graph.program import Weights
from qbench._graph.step import StepGraph, StepInputs
from qbench.runtime import _capture, _decoder_operators
from qbench.runtime._mixers import Mixers
from qbench.runtime._operators import OPERATORS
from qbench.runtime._proxies import TracedTensor
from qbench.runtime._tracer import Tracer
from qbench.tensor import QTensor

# Only operators without arithmetic may give tensors of these types.
_CARRIED_DTYPES = (torch.int64, torch.float16, torch.bfloat16)
_RESHAPING = {"view", "reshape", "flatten", "unsqueeze", "squeeze", "expand", "contiguous"}
_CARRYING = {"topk", "embedding", "getitem", *_RESHAPING}
_EXAMPLE_TOKENS = 2


class Tokens(NamedTuple):
    """A step's inputs as the model gets them, each (sequences, length)."""

    ids: Any
    positions: Any
    furthest: Any  # the greatest position of each token's text
    types: Any


# Takes a weight's name, the weight, and the dtype in which the model is to see it. Gives what the model gets.
Naming = Callable[[str, Any, torch.dtype], Any]


class _DecoderTracer(Tracer):
    advice: ClassVar[str] = ""

    def __init__(self, inputs: StepInputs, cache_dtype: str) -> None:
        super().__init__(fallback=False)
        self.mixers = Mixers(inputs.runs.view(), cache_dtype)
        self.operators = OPERATORS | _decoder_operators.OPERATORS | self.mixers.operators
        self._named: dict[int, tuple[torch.Tensor, nodes.Weight]] = {}  # the tensor keeps its id its own

    def is_native(self, dtype: torch.dtype, result_of: str = "") -> bool:
        is_carried = dtype in _CARRIED_DTYPES and (not result_of or result_of in _CARRYING)
        return is_carried or super().is_native(dtype)

    def named(self, name: str, weight: Any, dtype: torch.dtype) -> Any:
        """A float weight is traced, so that nothing which follows from it becomes a constant."""
        if isinstance(weight, QTensor):
            self.packed(weight, name)
            return weight
        if id(weight) not in self._named:
            self.weights[name] = values = as_numpy(weight, name)
            self._named[id(weight)] = weight, nodes.Weight(values.shape, (), name, dtype=values.dtype.name)
        return TracedTensor(self, self._named[id(weight)][1].view(), _plainly(name, weight, dtype))


def _plainly(name: str, weight: Any, dtype: torch.dtype) -> Any:
    return weight if isinstance(weight, QTensor) else weight.detach().to(dtype)


def capture_step(
    model_with: Callable[[Naming], Callable[[Tokens], Any]], cache_dtype: str
) -> tuple[StepGraph, Weights]:
    """`model_with` gives the function from tokens to logits. A failed capture is a ValueError."""
    tracer = _DecoderTracer(inputs := StepInputs.new(), cache_dtype)
    with _capture.plain_torch(), torch.device("cpu"):
        numbers = torch.arange(_EXAMPLE_TOKENS)
        examples = (numbers, numbers, torch.full_like(numbers, _EXAMPLE_TOKENS - 1), numbers * 0)
        tracer.inputs = [
            TracedTensor(tracer, node.view(), example[:, None].clone())
            for node, example in zip((*inputs[:3], inputs.types), examples, strict=True)
        ]
        token = guards.current_guards.set(conditions := Guards((), _EXAMPLE_TOKENS))
        try:
            found = tracer.current(tracer.run(model_with(tracer.named), [Tokens(*tracer.inputs)]))
            logits = nodes.stored(found.value)
        except RetraceError as error:
            raise ValueError(str(error)) from None
        finally:
            guards.current_guards.reset(token)
        wanted = model_with(_plainly)(Tokens(*(each[None] for each in examples)))
    if conditions.fixed_by or any(conditions.broken_by(count) for count in (1, 1 << 20)):
        raise ValueError(f"the model depends on the number of tokens ({conditions.fixed_by})")
    writers, both_ways = tracer.mixers.writers, tracer.mixers.both_ways
    if writers and both_ways:
        raise ValueError("only some of its layers attend both ways")
    # An encoder's classification head gives a row for the first token alone.
    rows = found.example[:1] if both_ways and wanted.ndim == 2 else found.example
    if not (writers or both_ways) or not _capture.is_close(rows.flatten(), wanted.flatten(), 1e-3):
        raise ValueError("tokens meet elsewhere than in attention")
    return step.build(inputs, logits, writers or both_ways), tracer.weights
