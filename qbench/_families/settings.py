"""A model's numbers, as GGUF's metadata and as a transformers config name them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Config = dict[str, Any]  # by transformers' names
Default = float | Callable[[Config], float] | None  # perhaps from the settings before it

_LARGEST_SIZE = 1 << 24


@dataclass(frozen=True)
class Setting:
    key: str  # in GGUF, after the architecture's name
    name: str  # in transformers
    kind: type = int
    default: Default = None
    config_default: Default = None  # where config.json has a default of its own

    def read(self, keys: MetadataKeys | ConfigKeys, config: Config) -> float:
        in_file = isinstance(keys, MetadataKeys)
        default = self.default if in_file or self.config_default is None else self.config_default
        read: Callable[..., float] = keys.size if self.kind is int else keys.number
        return read(self.key if in_file else self.name, default(config) if callable(default) else default)


class MetadataKeys:
    """An architecture's own metadata, checked as it is read."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._metadata, self._prefix = metadata, f"{architecture}."

    def get(self, key: str, default: Any = None) -> Any:
        value = self._metadata.get(self._prefix + key, default)
        if value is None:
            raise ValueError(f"its metadata lacks {self._prefix}{key}")
        return value.item() if isinstance(value, np.generic) else value

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= _LARGEST_SIZE:
            raise self.refusal(key, f"an integer from {least} to {_LARGEST_SIZE}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 1e38:
            raise self.refusal(key, "a number that float32 holds, and not negative")
        return float(value)

    def refusal(self, key: str, wanted: str) -> ValueError:
        return ValueError(f"{self._prefix}{key} must be {wanted}, not {self.get(key, 'absent')!r:.40}")


class ConfigKeys:
    """An object in config.json, checked as it is read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.get = values.get

    def number(self, key: str, default: float | None = None) -> float:
        value = default if self.get(key) is None else self.get(key)
        if value is None:
            raise ValueError(f"{key} is missing")
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
            raise ValueError(f"{key} must be a positive number, not {value!r:.40}")
        return float(value)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if not value.is_integer() or value >= 1 << 31:
            raise ValueError(f"{key} must be a whole number below 2^31, not {value:g}")
        return int(value)
