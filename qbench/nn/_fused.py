"""Models that the f2f3701 release saved whole name this function for each of their decoder layers."""

from __future__ import annotations

from typing import Any


def new_layer(base: Any) -> Any:
    return object.__new__(base)
