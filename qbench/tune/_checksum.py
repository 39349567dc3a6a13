"""A checksum of functions' code, which is the same in every process and needs no source file."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, np.dtype)
# Where decorators, Numba and Triton keep the function that they were given.
_WRAPPED = ("__wrapped__", "py_func", "fn")


def checksum(value: object) -> str:
    return hashlib.sha256(ascii(list(_parts(value, {}))).encode()).hexdigest()[:16]


def _parts(value: Any, seen: dict[int, object]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, set | frozenset):  # their order changes with the process
        yield from sorted(map(checksum, value))
    elif isinstance(value, tuple):
        yield f"{len(value)} items"
        for item in value:
            yield from _parts(item, seen)
    elif id(value) not in seen:
        seen[id(value)] = value  # which also keeps its id from being used again
        yield type(value).__qualname__
        yield from _parts(_contents(value), seen)


def _contents(value: Any) -> tuple:
    if isinstance(value, list | dict):
        return tuple(value.items() if isinstance(value, dict) else value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, _constants(_used_by(value))
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__, _members(value.__self__)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.ModuleType):
        return _library(value.__name__)
    if isinstance(value, type):
        return *_library(value.__module__), value.__qualname__
    if dataclasses.is_dataclass(value) and not callable(value):
        return tuple(getattr(value, field.name, None) for field in dataclasses.fields(value))
    for name in _WRAPPED if callable(value) else ():
        if callable(inner := getattr(value, name, None)):
            return (inner,)
    if callable(value) and not isinstance(type(value).__call__, types.FunctionType):  # compiled code
        return *_library(getattr(value, "__module__", None) or ""), getattr(value, "__name__", None)
    return _members(value) if callable(value) else ()


def _members(instance: object) -> tuple:
    """Its attributes and its methods, but for those inherited from another package."""
    package = _library(type(instance).__module__)
    classes = (kind for kind in type(instance).__mro__ if _library(kind.__module__) == package)
    methods = (
        item for kind in classes for item in vars(kind).values() if isinstance(item, types.FunctionType)
    )
    return *methods, *_constants(getattr(instance, "__dict__", {}).values())


def _used_by(function: types.FunctionType) -> Iterator[object]:
    """Its closure and its globals. A function from another package counts by that package's version."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    own, names = _library(function.__module__ or "")[0], list(_names(function.__code__))

    def is_foreign(module: str) -> bool:
        package, version = _library(module)
        return package != own and bool(version)

    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, types.FunctionType) and is_foreign(value.__module__ or ""):
            yield _library(value.__module__)
        elif isinstance(value, types.ModuleType) and not is_foreign(value.__name__):
            yield from map(vars(value).get, names)  # as in `helpers.step(x)`
        else:
            yield value


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _constants(values: Any) -> tuple:
    """Containers that can change are state, such as a memo or a log, and not code."""
    return tuple(value for value in values if not isinstance(value, list | dict | set))


def _library(module: str) -> tuple[str, str]:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return package, sys.implementation.cache_tag
    return package, str(getattr(sys.modules.get(package), "__dict__", {}).get("__version__", ""))
