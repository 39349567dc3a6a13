"""What one forward shows of a model: the order and the number of its calls, and its residuals."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_ADDITIONS = (torch.add, torch.Tensor.add, torch.Tensor.add_, torch.Tensor.__radd__)


class Wiring(NamedTuple):
    calls: Counter[nn.Module]  # in the order of their first calls
    takers: dict[nn.Module, nn.Module]  # for a layer that adds to a residual: a module whose input that is


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[nn.Module] = Counter()
        self.takers, self.makers = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.candidates: list[tuple[nn.Module, nn.Module]] = []

    def took(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.calls[module] += 1
        if args and isinstance(args[0], torch.Tensor):
            self.takers.setdefault(args[0], []).append(module)

    def made(self, module: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> None:
        self.makers[output] = module

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ADDITIONS and not kwargs and all(isinstance(each, torch.Tensor) for each in args):
            for output, residual in (args, args[::-1]):
                if output in self.makers and output.shape == residual.shape:
                    self.candidates += [(self.makers[output], each) for each in self.takers.get(residual, ())]
        return func(*args, **(kwargs or {}))


def wiring(model: nn.Module, layers: Collection[nn.Module], forward: Callable[[], object]) -> Wiring:
    with contextlib.ExitStack() as hooks, _Watch() as watch:
        for module in {*model.modules(), *layers}:
            hooks.enter_context(module.register_forward_pre_hook(watch.took))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch.made))
        forward()
    turns = {module: turn for turn, module in enumerate(watch.calls)}
    # The residual must be known by the layer's turn, and no other call may be mistaken for the one.
    takers = {
        layer: taker
        for layer, taker in watch.candidates
        if watch.calls[layer] == watch.calls[taker] == 1 and turns[taker] <= turns[layer]
    }
    return Wiring(watch.calls, takers)
