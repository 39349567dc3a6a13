"""The type of each matrix of a model. `quantize_model`, `export_gguf` and `quantize_module` all ask here."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qbench._families.mixes import Chooser, Mix
from qbench.formats import _fitting
from qbench.gguf import _spec


@dataclass(frozen=True)
class Override:
    pattern: re.Pattern[str]
    type: str

    @classmethod
    def parse(cls, text: str) -> Override:
        pattern, _, name = text.rpartition("=")
        if not pattern:
            raise ValueError(f"--tensor-type takes PATTERN=TYPE, as in attn_v=q8_0; got {text!r}")
        writable = [
            name
            for name, kind in _spec.TYPES_BY_NAME.items()
            if name in ("f32", "f16", "bf16") or not isinstance(kind, _spec.Plain)
        ]
        if (name := name.strip().lower()) not in writable:
            raise ValueError(f"--tensor-type cannot write {name!r}; choose from {', '.join(writable)}")
        try:
            return cls(re.compile(pattern), name)
        except re.error as error:
            raise ValueError(f"--tensor-type {pattern!r} is no regular expression: {error}") from None


class Choice(NamedTuple):
    wanted: str
    fitting: str | None  # `wanted`, or its fallback. None if the rows fit no block

    @property
    def in_file(self) -> _spec.TensorType:
        return _spec.TYPES_BY_NAME[self.fitting or "f16"]


def choose(
    mix: Mix | str,
    matrices: Sequence[tuple[str, int]],
    metadata: Mapping[str, Any],
    *,
    overrides: Sequence[Override] = (),
    has_importance: bool = False,
) -> list[Choice]:
    """For all of a model's `matrices`, each a GGUF name and its columns. A text is one type for all."""
    names = [name for name, _ in matrices]
    for override in overrides:
        if not any(map(override.pattern.search, names)):
            raise ValueError(
                f"--tensor-type {override.pattern.pattern!r} matches no tensor that can be quantized; "
                f"their names are like {names[len(names) // 2]!r}"
            )
    if isinstance(mix, str):
        usual = [mix] * len(names)
    else:
        chooser = Chooser(mix, metadata, names, has_importance)
        usual = [chooser.type_for(name, cols) for name, cols in matrices]
    choices = []
    for (name, cols), default in zip(matrices, usual, strict=True):
        wanted = next((one.type for one in overrides if one.pattern.search(name)), default)
        choices.append(Choice(wanted, wanted if wanted in _spec.PLAIN else _fitting(wanted, cols)))
    return choices
