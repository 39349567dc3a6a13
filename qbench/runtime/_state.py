"""What a module can keep from one call to the next, as far as that can be found from outside it."""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from qbench._torch import private

_MOST_ITEMS = 1 << 12  # a larger container is data, and no state
_ABSENT = object()


class Snapshot:
    """The attributes, closures and globals that a module reaches, and the containers in them."""

    def __init__(self, module: Callable[..., Any]) -> None:
        self._tables: list[tuple[Any, dict[Any, Any]]] = []
        self._tensors: list[tuple[torch.Tensor, int]] = []
        seen, pending = {}, [module]
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += self._visit(value)

    def has_written_tensor(self) -> bool:
        return any(private.version(tensor) != version for tensor, version in self._tensors)

    def replace_changed_numbers(self, replace: Callable[[Any], Any]) -> None:
        for table, before in self._tables:
            for key, value in _items(table).items():
                if type(value) in (int, float, bool) and key in before and before[key] is not value:
                    _assign(table, key, replace(value))

    def restore(self) -> None:
        for table, before in self._tables:
            now = _items(table)
            if now.keys() == before.keys() and all(now[key] is value for key, value in before.items()):
                continue
            if isinstance(table, list | collections.deque):
                table.clear()
                table.extend(before.values())
            else:
                for key in now.keys() | before.keys():
                    _assign(table, key, before.get(key, _ABSENT))

    def _visit(self, value: Any) -> Iterator[Any]:
        """Note what this value holds, and give the values to visit next."""
        if isinstance(value, torch.Tensor):
            if not nn.parameter.is_lazy(value):
                self._tensors.append((value, private.version(value)))
        elif isinstance(value, dict | list | collections.deque | types.CellType | _Globals):
            if len(items := _items(value)) <= _MOST_ITEMS:
                self._tables.append((value, items))
                yield from items.values()
        elif isinstance(value, tuple):
            yield from value[:_MOST_ITEMS]
        elif isinstance(value, types.MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.FunctionType):
            if not _is_library(value.__module__):
                yield from (value.__closure__, value.__defaults__, _Globals(value))
        elif isinstance(value, nn.modules.lazy.LazyModuleMixin):
            return  # its first call makes it another module, which cannot be undone
        elif isinstance(value, nn.Module) or not _is_library(type(value).__module__):
            yield from (
                getattr(value, "__dict__", None),
                getattr(type(value), "forward", type(value).__call__),
            )


class _Globals:
    """The variables of its module that a function names."""

    def __init__(self, function: types.FunctionType) -> None:
        self.variables, self.names = function.__globals__, function.__code__.co_names


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "numpy", "qbench", "qbench_kernels")


def _items(table: Any) -> dict[Any, Any]:
    if isinstance(table, _Globals):
        return {name: table.variables[name] for name in table.names if name in table.variables}
    if isinstance(table, types.CellType):
        return {0: table.cell_contents} if table != types.CellType() else {}  # an empty cell equals another
    return dict(table) if isinstance(table, dict) else dict(enumerate(table))


def _assign(table: Any, key: Any, value: Any) -> None:
    table = table.variables if isinstance(table, _Globals) else table
    if isinstance(table, types.CellType):
        if value is not _ABSENT:
            table.cell_contents = value
    elif value is _ABSENT:
        del table[key]
    else:
        table[key] = value
