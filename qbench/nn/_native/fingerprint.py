"""Telling, in well under a millisecond, whether a model is still the one that was captured."""

from __future__ import annotations

from typing import Any

import torch

from qbench._graph.step import MOST_COPIED
from qbench._torch import private
from qbench.nn._native.adapter import base_modules, is_lora, step_obstacle


class Fingerprint:
    """All of a model that a step has taken for granted. It follows an adapter's factors by itself."""

    def __init__(self, model: Any) -> None:
        self._wrappers = [module for _, module in base_modules(model) if is_lora(module)]
        self._saved_wrappers = self._wrapper_states()
        self._modules = modules = [module for _, module in base_modules(model)]
        settings = [each for each in vars(model.config).values() if type(each) in (dict, list)]
        self._tables: list[Any] = [
            vars(model.config),
            *settings,
            *(vars(each) for each in modules[1:] if not is_lora(each)),
        ]
        for module in modules:
            self._tables += private.own_tables(module)
        self._classes: list[Any] = list(map(type, modules))
        self._tensors = [
            tensor for each in modules for tensor in (*each.parameters(False), *each.buffers(False))
        ]
        self._arrays: list[Any] = [
            each.detach().view(-1).view(torch.uint8).numpy() for each in filter(_is_copied, self._tensors)
        ]
        self._saved_tables = [table.copy() for table in self._tables]
        self._saved_forwards, self._saved_places = self._forwards(), self._places()
        self._saved_values = self._values()

    def still_holds(self) -> bool:
        try:
            return (
                self._wrapper_states() == self._saved_wrappers  # first, since it may unmerge a layer
                and self._tables == self._saved_tables
                and list(map(type, self._modules)) == self._classes
                and self._forwards() == self._saved_forwards
                # Before the values: once a tensor has moved, its array may look into freed memory.
                and self._places() == self._saved_places
                and self._values() == self._saved_values
            )
        except (RuntimeError, ValueError):  # a tensor or an array was replaced, and `==` has no one answer
            return False

    def _wrapper_states(self) -> list[Any]:
        return [(step_obstacle(each), vars(each).get("forward")) for each in self._wrappers]

    def _forwards(self) -> list[Any]:
        return [kind.forward for kind in dict.fromkeys(self._classes)]

    def _places(self) -> list[Any]:
        return [(tensor.data_ptr(), tensor.stride()) for tensor in self._tensors]

    def _values(self) -> bytes:
        # The bytes themselves, since a write through `.data` leaves no other trace.
        return b"".join(self._arrays)


def _is_copied(tensor: torch.Tensor) -> bool:
    is_small = tensor.is_cpu and tensor.numel() <= MOST_COPIED
    return is_small and tensor.is_contiguous() and tensor.untyped_storage().nbytes() >= tensor.nbytes
