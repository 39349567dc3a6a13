"""The objects of a JSON file, whose faults are named by their place in it."""

from __future__ import annotations

from typing import Any

_KINDS = {str: "text", dict: "an object", list: "a list", float: "a number that is not negative"}
_REQUIRED: Any = object()
_LARGEST = 1e30  # beyond any measurement, and small enough to square


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST


class Fields:
    def __init__(self, value: Any, place: str) -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{place or 'the top level'} must be an object, not {value!r:.40}")
        self.values, self.prefix = value, f"{place}." if place else ""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise ValueError(f"the field {self.prefix}{key} is missing")
            return default
        if not (is_number(value) and value >= 0 if kind is float else isinstance(value, kind)):
            raise ValueError(f"{self.prefix}{key} must be {_KINDS[kind]}, not {value!r:.40}")
        return value.encode(errors="replace").decode() if kind is str else value

    def objects(self, key: str, default: Any = _REQUIRED) -> list[Fields]:
        return [Fields(item, f"{key}[{index}]") for index, item in enumerate(self.get(key, list, default))]
