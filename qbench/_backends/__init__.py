"""Where weights live, and what multiplies by them.

Each package here is a kind of device, found by its name. It has `checked_device(name)`, and
`place(storage, device)`, which gives a `Storage` of its own with the same weights.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from types import ModuleType
from typing import Any

from qbench._backends.storage import Storage


def checked_device(device: Any) -> str:
    """The full name of a device that this machine has, such as "cuda:0" for "cuda"."""
    return _backend(name := checked_name(device)).checked_device(name)


def checked_name(device: Any) -> str:
    """The name of a device that qbench knows, whether or not this machine has one."""
    found = re.fullmatch(r"([a-z]+)(:(0|[1-9][0-9]*))?", name := str(device))
    if not found or found[1] not in _kinds():
        raise ValueError(f"unknown device {name!r}; choose from {', '.join(_kinds())}, or cuda:N")
    return name


def missing_device(device: str) -> str:
    """Why nothing can run on this device; empty if it can."""
    try:
        checked_device(device)
    except ValueError as error:
        return str(error)
    return ""


def move(storage: Storage, device: Any) -> Storage:
    name = checked_name(device)
    return _backend(name).place(storage, checked_device(name))


@functools.cache
def _kinds() -> list[str]:
    return [found.name for found in pkgutil.iter_modules(__path__) if found.ispkg]


def _backend(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.partition(':')[0]}")
