"""Quantizing a model's matrices in the order in which it uses them, each on the outputs of those before.

Every batch runs twice, through the float model and through the quantized one. All those forwards pause at a
matrix that is not fitted yet, and go on once it is. So one pass serves any module, and needs the floats of
only one matrix at a time.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from qbench._calibration.fitting import Inputs, Sample
from qbench._calibration.lockstep import Runner, meetings
from qbench._calibration.wiring import wiring
from qbench._errors import blaming
from qbench.ops import qmatmul, qmatmul_experts
from qbench.tensor import QTensor
from qbench_kernels.codegen.memory import trim_heap

_LARGE_INPUTS = 256 << 20  # bytes


@dataclass
class Matrix:
    """`layers` multiply by it, as `layer(x)`, or as `layer(x, ids)` if it is a stack of `experts`."""

    name: str
    format: str
    layers: list[nn.Module]
    weights: Callable[[int], torch.Tensor]  # (rows, cols), of the expert with this number
    experts: int = 0
    is_table: bool = False  # whether an embedding is tied to it


class Fitted(NamedTuple):
    packed: QTensor
    shortfalls: dict[str, list[str]]  # for each, the names of the matrix or of its experts


class Store(Protocol):
    """Where fitted matrices are kept. One that it has already is not fitted again."""

    def __contains__(self, name: str, /) -> bool: ...
    def __getitem__(self, name: str, /) -> Fitted: ...
    def __setitem__(self, name: str, fitted: Fitted, /) -> None: ...


class Batch(NamedTuple):
    forward: Callable[[], object]
    masks: Sequence[torch.Tensor] = ()  # for each kind of sequence, false where a token is padding


class _Arrival(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor | None
    residual: torch.Tensor | None


class _Forward(Runner):
    def __init__(self, batch: Batch, number: int, is_exact: bool) -> None:
        super().__init__(torch.no_grad()(batch.forward))
        self.masks, self.is_exact, self._number = batch.masks, is_exact, number
        self.residuals: dict[nn.Module, torch.Tensor] = {}

    def advance(self) -> None:
        """A batch's two forwards draw the same random numbers, or their difference would be fitted."""
        _seed(hash((self._number, -1 if self.waits_at is None else self.waits_at)))
        super().advance()


@dataclass
class Calibration:
    """Fits `matrices` into `store`. `tables` has the quantized lookup of each embedding that is not tied."""

    model: nn.Module
    matrices: Sequence[Matrix]
    store: Store
    precision: str
    tables: Mapping[Any, Callable[..., torch.Tensor]] = field(default_factory=dict)
    announce: Callable[[int, Matrix], object] = lambda done, matrix: None

    def run(self, batches: Sequence[Batch], example: Batch) -> None:
        """Fill the store. The `example` shows the model's wiring, so it may be tiny."""
        missing = {matrix.name for matrix in self.matrices if matrix.name not in self.store}
        if not missing:
            return
        self._last: tuple[list[tuple[int, float]], list[torch.Tensor], Inputs] | None = None
        self._passed: set[int] = set()
        with torch.no_grad(), contextlib.ExitStack() as undo:
            for generator in _generators():
                undo.callback(generator.set_state, generator.get_state())
            _seed(0)
            layers = [layer for matrix in self.matrices for layer in matrix.layers]
            calls, self._takers = wiring(self.model, layers, example.forward)
            turns = {module: turn for turn, module in enumerate(calls)}
            self.matrices = sorted(
                self.matrices, key=lambda matrix: min(turns.get(each, len(turns)) for each in matrix.layers)
            )
            self._waiting = {point for point, matrix in enumerate(self.matrices) if matrix.name in missing}
            self._summed = self._sum_repeated(batches, calls)
            self._intercept(undo)
            runners = [
                _Forward(batch, n, exact) for n, batch in enumerate(batches) for exact in (False, True)
            ]
            for point in undo.enter_context(contextlib.closing(meetings(runners))):
                self._meet(point, runners)
                if not self._waiting:  # what is left, such as the logits, is of no use
                    break
            for point in sorted(self._waiting):
                self._meet(point, [])

    def _sum_repeated(self, batches: Sequence[Batch], calls: Counter[nn.Module]) -> dict[str, Inputs]:
        """Inputs for matrices that run more than once, from the float model: the later ones come too late."""
        summed = {}

        def add(inputs: Inputs, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            inputs.add(_sample(_Arrival((*args, *kwargs.values())[0], None, None), None, batch.masks).actual)

        with contextlib.ExitStack() as hooks:
            for matrix in map(self.matrices.__getitem__, self._waiting):
                if not matrix.experts and sum(calls[layer] for layer in matrix.layers) > 1:
                    summed[matrix.name] = Inputs(is_table=matrix.is_table)
                    for layer in matrix.layers:
                        hook = functools.partial(add, summed[matrix.name])
                        hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            for batch in batches if summed else ():
                batch.forward()
        return summed

    def _intercept(self, undo: contextlib.ExitStack) -> None:
        for taker in set(self._takers.values()):
            undo.enter_context(taker.register_forward_pre_hook(_keep_residual))
        for point, matrix in enumerate(self.matrices):
            for layer in matrix.layers:
                undo.enter_context(
                    overriding(layer, functools.partial(self._multiply, point, layer, layer.forward))
                )
        for table, lookup in self.tables.items():
            undo.enter_context(overriding(table, functools.partial(_look_up, table.forward, lookup)))

    def _multiply(self, point: int, layer: Any, floats: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        (x, *rest), runner = (*args, *kwargs.values()), _runner()
        ids = rest[0] if rest else None
        residual = runner.residuals.pop(self._takers[layer], None) if layer in self._takers else None
        # A resumed run pauses too, so that each matrix is read once.
        if point not in self._passed:
            runner.pause(point, _Arrival(x, ids, residual))
        if runner.is_exact:
            return floats(*args, **kwargs)
        packed = self.store[self.matrices[point].name].packed
        if ids is not None:
            return qmatmul_experts(x, packed, ids, precision=self.precision)
        y = qmatmul(x, packed, precision=self.precision)
        return y if layer.bias is None else y.add_(layer.bias)

    def _meet(self, point: int, runners: list[_Forward]) -> None:
        matrix = self.matrices[point]
        self.announce(len(self._passed), matrix)
        if point in self._waiting:
            arrivals = [runner.brings if runner.waits_at == point else None for runner in runners]
            pairs = zip(arrivals[::2], arrivals[1::2], (runner.masks for runner in runners[::2]), strict=True)
            with blaming(f"cannot quantize {matrix.name}"), _trimming(arrivals):
                self.store[matrix.name] = self._fit(matrix, [pair for pair in pairs if pair[0]])
        self._waiting.discard(point)
        self._passed.add(point)

    def _fit(self, matrix: Matrix, pairs: list[tuple[Any, Any, Any]]) -> Fitted:
        samples = [_sample(*pair) for pair in pairs]
        if not matrix.experts:
            tensors = [pair[0].x for pair in pairs]
            inputs = self._summed.pop(matrix.name, None) or self._inputs(tensors, samples, matrix.is_table)
            packed, shortfall = inputs.fit(matrix.weights(0), matrix.format)
            return Fitted(packed, {shortfall: [matrix.name]} if shortfall else {})
        self._last, parts, shortfalls = None, [], defaultdict(list)
        for expert in range(matrix.experts):
            own = Inputs([sample.of_expert(expert) for sample in samples])
            packed, shortfall = own.fit(matrix.weights(expert), matrix.format)
            parts.append(packed.to_bytes())
            if shortfall:
                shortfalls[shortfall].append(f"{matrix.name}[{expert}]")
        stack = QTensor.from_bytes(b"".join(parts), matrix.format, (matrix.experts, *packed.shape))
        return Fitted(stack.to(packed.device), dict(shortfalls))

    def _inputs(self, tensors: list[torch.Tensor], samples: list[Sample], is_table: bool) -> Inputs:
        """Layers that share an input share its Hessian, unless the input was changed in between."""
        is_plain = not is_table and not any(sample.residuals for sample in samples)
        marks = [(id(x), float(x.sum(dtype=torch.float32))) for x in tensors if is_plain]
        if marks and self._last and marks == self._last[0]:
            return self._last[2]
        self._last = None  # frees the last Hessian before the next one is made
        inputs = Inputs(samples, is_table)
        self._last = (marks, tensors, inputs) if is_plain else None
        return inputs


@contextlib.contextmanager
def _trimming(arrivals: list[_Arrival | None]) -> Iterator[None]:
    """What one thread frees serves no other, and so a large model's idle pages add up to gigabytes."""
    is_large = sum(each.x.nbytes for each in arrivals if each) >= _LARGE_INPUTS
    if is_large:
        trim_heap()
    yield
    if is_large:
        trim_heap()


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def _seed(seed: int) -> None:
    for generator in _generators():
        generator.manual_seed(seed)


def _runner() -> _Forward:
    if not isinstance(runner := threading.current_thread(), _Forward):
        raise ValueError("a model cannot be calibrated while another thread calls its layers")
    return runner


def _keep_residual(taker: nn.Module, args: tuple[Any, ...]) -> None:
    if args:
        _runner().residuals[taker] = args[0]


def _look_up(floats: Callable[..., Any], packed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return floats(*args, **kwargs) if _runner().is_exact else packed(*args, *kwargs.values())


def _sample(actual: _Arrival, exact: _Arrival | None, masks: Sequence[torch.Tensor]) -> Sample:
    def flat(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(-1, tensor.shape[-1])

    sample, tokens = Sample(flat(actual.x), ids=actual.ids), actual.x.shape[:-1]
    if exact and exact.x.shape == actual.x.shape:
        sample = sample._replace(exact=flat(exact.x))
        if actual.residual is not None and exact.residual is not None and exact.residual.shape[:-1] == tokens:
            sample = sample._replace(residuals=(flat(actual.residual), flat(exact.residual)))
    kept = []
    for mask in masks:
        # Where experts have a row for each token's every choice, those follow each other.
        each, rest = divmod(len(sample.actual), mask.numel())
        if mask.shape == tokens or (len(tokens) == 1 and not rest and (each == 1 or actual.ids is not None)):
            kept.append(mask.ravel().repeat_interleave(each))
    # If an encoder's and a decoder's masks both fit, only what is padding in both is left out.
    return sample.picked(torch.stack(kept).any(0).to(actual.x.device)) if kept else sample


@contextlib.contextmanager
def overriding(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Give one module another forward for a while."""
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own:
            vars(module)["forward"] = own
