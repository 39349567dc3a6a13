"""A model's numbers, as GGUF's metadata and as a transformers config name them."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Config = dict[str, Any]  # by transformers' names
Default = float | Callable[[Config], float | None] | None  # perhaps from the settings before it

_LARGEST_SIZE = 1 << 24
# Of the keys that a family has not read: those that leave its logits alone, and those that would not.
_IDLE = re.compile(
    r"vocab_size|classifier\..*|tensor_data_layout|(expert_)?feed_forward_length"
    r"|rope\.(scaling\.(finetuned|original_context_length|yarn_.*)|scale_linear)"
    r"|attention\.layer_norm_(rms_)?epsilon"
    r"|(mm|vision|audio)\..*"  # of the encoders for images and sound, whose tensors are in another file
)
_ARITHMETIC = re.compile(
    r"attention|rope|expert|ssm|conv|norm|scal|softcap|clamp|activation|residual|block|layer|length|count"
)
# The values with which such a key changes nothing. For any other key, that is zero.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("attention.causal", "expert_weights_norm", "norm_top_k_prob"), (1,)),
    **dict.fromkeys(("expert_weights_scale", "expert_group_count", "expert_group_used_count"), (0, 1)),
    "expert_gating_func": (0, 1),  # softmax
}


@dataclass(frozen=True)
class Setting:
    key: str  # in GGUF, after the architecture's name
    name: str  # in transformers
    kind: type = int
    default: Default = None
    config_default: Default = None  # where config.json has a default of its own
    is_optional: bool = False  # then it is None where it is absent or zero

    def read(self, keys: MetadataKeys | ConfigKeys, config: Config) -> float | None:
        in_file = isinstance(keys, MetadataKeys)
        key = self.key if in_file else self.name
        if self.is_optional and keys.get(key, 0) in (0, None):
            return None
        default = self.default if in_file or self.config_default is None else self.config_default
        read: Callable[..., float] = keys.size if self.kind is int else keys.number
        return read(key, default(config) if callable(default) else default)


class MetadataKeys:
    """An architecture's own metadata, checked as it is read."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.metadata, self._prefix = metadata, f"{architecture}."
        self._asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self.metadata

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        value = self.metadata.get(self._prefix + key, default)
        if value is None:
            raise ValueError(f"its metadata lacks {self._prefix}{key}")
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """A file may give it for each layer, with zero for the layers that have no such part."""
        value = self.get(key, default)
        if isinstance(value, list) and all(type(each) is int for each in value):
            value = max(value, default=0) if len({*value} - {0}) < 2 else value
        if type(value) is not int or not least <= value <= _LARGEST_SIZE:
            raise self.refusal(key, f"an integer from {least} to {_LARGEST_SIZE}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 1e38:
            raise self.refusal(key, "a number that float32 holds, and not negative")
        return float(value)

    def by_layer(self, key: str, layers: int, default: Any = None) -> list[int]:
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * layers
        if len(values) != layers or not all(isinstance(n, int) and 0 <= n <= _LARGEST_SIZE for n in values):
            raise self.refusal(key, f"an integer for each of the {layers} layers")
        return values

    def expect(self, key: str, value: Any, meaning: str = "") -> None:
        """Raise if the key is there with another value."""
        if self.get(key, value) != value:
            raise self.refusal(key, f"{meaning}, {value}" if meaning else str(value))

    def refusal(self, key: str, wanted: str) -> ValueError:
        return ValueError(f"{self._prefix}{key} must be {wanted}, not {self.get(key, 'absent')!r:.40}")

    def check_all_applied(self, idle: str, implied: Mapping[str, float]) -> None:
        """`idle` is a pattern of further keys that mean nothing to this family."""
        for name in self.metadata:
            key = name.removeprefix(self._prefix)
            if key == name or key in self._asked or _IDLE.fullmatch(key) or re.fullmatch(idle, key):
                continue
            values = value if isinstance(value := self.get(key), list) else [value]
            if all(each in _NEUTRAL.get(key, (0,)) for each in values):
                continue
            if (
                key in implied
                and isinstance(value, int | float)
                and math.isclose(value, implied[key], rel_tol=1e-6)
            ):
                continue
            if _ARITHMETIC.search(key):
                raise ValueError(f"qbench cannot apply {name!r:.80}, which is {value!r:.40}")
            warnings.warn(f"not using the unknown metadata key {name!r:.80}", stacklevel=5)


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

    def object(self, key: str) -> dict[str, Any]:
        """Empty if it is absent."""
        if not isinstance(value := self.get(key) or {}, dict):
            raise ValueError(f"{key} must be an object, not {value!r:.40}")
        return value

    def layer_types(self, default: list[str], *kinds: str) -> list[str]:
        found = self.get("layer_types") or default
        if not isinstance(found, list) or len(found) != len(default) or any(k not in kinds for k in found):
            raise ValueError(f"layer_types must be {' or '.join(kinds)} for each of {len(default)} layers")
        return found
