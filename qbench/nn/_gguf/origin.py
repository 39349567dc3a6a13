"""What a loaded model keeps of its file, so that `export_gguf` needs only the model."""

from __future__ import annotations

import copy
import pickle
from dataclasses import dataclass, field
from typing import Any

from qbench._families.settings import Config
from qbench.gguf import GGUFFile

_ATTRIBUTE, _VERSION = "_gguf_origin", 1


@dataclass
class Origin:
    packed_metadata: bytes  # a vocabulary takes a fifth of the memory so
    config: Config  # as its family read it
    types: dict[str, str]  # of every tensor, in the file's order
    spare: dict[str, Any] = field(default_factory=dict)  # the tensors that no module holds
    unrounded: dict[str, Any] = field(default_factory=dict)  # those of which a module holds a rounding

    @classmethod
    def of(cls, file: GGUFFile, config: Config) -> Origin:
        types = {name: info.type.name for name, info in file.tensors.infos.items() if info.type}
        return cls(pickle.dumps(file.metadata), copy.deepcopy(config), types)

    @classmethod
    def kept_by(cls, model: Any) -> Origin | None:
        if not (state := dict(getattr(model, _ATTRIBUTE, {}))):
            return None
        if (version := state.pop("version")) > _VERSION:
            raise ValueError(f"the model was saved in version {version}, which needs a newer qbench")
        return cls(**state)

    def attach(self, model: Any) -> None:
        """Store this on the model as a plain dict, so that a saved model names no class."""
        setattr(model, _ATTRIBUTE, {"version": _VERSION, **vars(self)})

    def metadata(self) -> dict[str, Any]:
        return pickle.loads(self.packed_metadata)
